"""Best-of-N: generate, guard, grade, select."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.selector.actor import strategy_name
from turnward.actors.selector.verdict import not_graded, ungraded
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.calls import Case, Standings
from turnward.protocol.conversation import Completion
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import CandidateEnded
from turnward.protocol.results import Dropped, Verdict
from turnward.protocol.settings import VerifySettings
from turnward.runtime.flows.base import Conclusion
from turnward.runtime.flows.verification import Verification

Source = Callable[[ModelTurn, Draft], Awaitable[Completion]]
"""Writes one answer into the draft, in the turn that it is given."""

_STRAGGLER = Stop.of(Failure("straggler", "Not finished within straggler_grace."))


@dataclass
class _Candidate:
    turn: ModelTurn
    draft: Draft
    reply: Completion | None = None
    """Only of one that survived."""


class BestOf:
    def __init__(
        self,
        verification: Verification,
        sources: Sequence[Source],
        case: Case,
        options: VerifySettings,
        step: int = 0,
    ) -> None:
        self._verification, self._sources, self._case, self._options = verification, sources, case, options
        self._step = step
        self._candidates: list[_Candidate] = []
        self._standings = Standings()

    async def run(self, turn: ModelTurn) -> Conclusion:
        await self._generate(turn)
        if not any(candidate.reply for candidate in self._candidates):
            stop = self._most_telling().turn.stopped
            raise TurnwardError.of(
                (stop and stop.error) or Failure("guarded", "No candidate survived the guard.")
            )
        try:
            verdict = await self._verification.choose(
                turn, self._case, self._eligible(), self._options, self._standings
            )
        except TurnwardError as error:  # The candidates are paid for, so one of them is still the answer.
            verdict = self._ungraded(error.failure)
        return self._conclude(verdict)

    def so_far(self, stop: Stop) -> Conclusion:
        if not self._candidates or stop.outcome == "cancelled":
            return Conclusion()
        if stop.error and any(candidate.reply for candidate in self._candidates):
            return self._conclude(self._standings.verdict or self._ungraded(stop.error))
        lost = self._most_telling()
        return Conclusion() if lost.turn.stopped is stop else Conclusion.of(lost.draft)

    async def _generate(self, parent: ModelTurn) -> None:
        deeper = int(self._options.generation == "subagent")
        for index in range(len(self._sources)):
            self._candidates.append(
                _Candidate(parent.for_candidate(index, deeper=deeper), Draft(index, self._step))
            )
        async with background() as timers, trio.open_nursery() as nursery:
            for index in range(len(self._sources)):
                nursery.start_soon(self._write, parent, index, timers)

    async def _write(self, parent: ModelTurn, index: int, timers: trio.Nursery) -> None:
        candidate = self._candidates[index]

        async def work() -> None:
            reply = (await self._sources[index](candidate.turn, candidate.draft)).checked()
            if not reply.text.strip():
                why = ": the output limit went on thinking" if reply.finish == "length" else ""
                raise TurnwardError("empty_candidate", f"Candidate {index} returned no text{why}.")
            candidate.reply = reply

        stop = await candidate.turn.run(work)
        if not parent.stopped:
            parent.emit(
                CandidateEnded(candidate=index, outcome=stop.outcome, error=stop.error and stop.error.brief())
            )
        half_done = 2 * sum(bool(other.reply) for other in self._candidates) >= len(self._candidates)
        if half_done and self._options.straggler_grace is not None:
            timers.start_soon(self._stop_stragglers, self._options.straggler_grace)

    async def _stop_stragglers(self, grace: float) -> None:
        await trio.sleep(grace)
        for candidate in self._candidates:
            candidate.turn.stop(_STRAGGLER)

    def _eligible(self) -> list[str | None]:
        """One that was cut by the output limit competes only if none is whole."""
        replies = [candidate.reply for candidate in self._candidates]
        any_whole = any(reply and reply.whole for reply in replies)
        return [reply.text if reply and reply.whole == any_whole else None for reply in replies]

    def _ungraded(self, cause: Failure) -> Verdict:
        return ungraded(self._eligible(), strategy_name(self._options, len(self._sources)), not_graded(cause))

    def _conclude(self, verdict: Verdict) -> Conclusion:
        for index, candidate in enumerate(self._candidates):
            if candidate.reply and not candidate.reply.whole:
                verdict.truncated.append(index)
                verdict.candidates[index] = candidate.reply.text
            elif not candidate.reply and (stop := candidate.turn.stopped):
                verdict.dropped.append(Dropped(index, stop.outcome, stop.error and stop.error.brief()))
        verdict.verified &= verdict.index not in verdict.truncated
        verdict.over_budget |= any(loss.outcome == "over_budget" for loss in verdict.dropped)
        return Conclusion(text=verdict.best, reply=self._candidates[verdict.index].reply, result=verdict)

    def _most_telling(self) -> _Candidate:
        """A loop is the most useful thing to report, if there was one."""
        return next((candidate for candidate in self._candidates if candidate.draft.hit), self._candidates[0])
