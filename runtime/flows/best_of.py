"""Best-of-N: draw, guard, check and grade, until the Selector has enough."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.selector.drawing import eligible
from turnward.actors.selector.settling import salvaged
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.calls import Case, Entrant
from turnward.protocol.conversation import Completion, Entry
from turnward.protocol.draft import Brief, Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import CandidateEnded
from turnward.protocol.results import StopReason, Verdict
from turnward.protocol.settings import VerifySettings
from turnward.runtime.flows.base import Conclusion
from turnward.runtime.flows.verification import Selection, Verification
from turnward.runtime.settings.routing import DEFAULT

Source = Callable[[ModelTurn, Draft], Awaitable[Completion]]
"""Writes one answer into the draft, in the turn that it is given."""

REFINE = "That answer was reviewed. {}\nWrite a better answer to the original request, complete in itself."
LATE = 3
"""A sample is late at this many times what the slowest finished one took, and a second more."""
_STRAGGLER = Stop.of(Failure("straggler", "Not finished within straggler_grace."))
_SETTLED = Stop.of(Failure("settled", "The result was settled without it."))


@dataclass
class _Candidate:
    turn: ModelTurn
    draft: Draft
    began: float
    reply: Completion | None = None


class BestOf:
    def __init__(
        self,
        verification: Verification,
        first: Source,
        rival: Source,
        case: Case,
        options: VerifySettings,
        step: int = 0,
    ) -> None:
        self._options, self._step = options, step
        self._first, self._rival, self._examiner = first, rival, verification.examiners.of_answers(options)
        self._candidates: list[_Candidate] = []
        self._selection = Selection(verification, case, options)
        self._entrants = self._selection.entrants
        self._stopped: StopReason = "interrupted"
        self._arrival = trio.Event()
        self._slowest: float | None = None

    async def run(self, turn: ModelTurn) -> Conclusion:
        async with background() as timers, trio.open_nursery() as nursery:
            while True:
                self._arrival = trio.Event()
                decision = await self._selection.consider(turn)
                if decision.stopped == "accepted" or (decision.stopped and not self._arrival.is_set()):
                    break
                if not self._arrival.is_set():  # Otherwise the decision is already out of date.
                    for _ in range(decision.draw):
                        nursery.start_soon(self._write, turn, self._enter(turn), timers)
                    await self._next_change()
            self._stopped = decision.stopped
            for candidate in self._candidates:
                candidate.turn.stop(_SETTLED)
        if not any(eligible(self._entrants)):
            stop = self._most_telling().turn.stopped
            raise TurnwardError.of(
                (stop and stop.error) or Failure("guarded", "No candidate survived the guard.")
            )
        try:
            verdict = await self._selection.choose(turn)
        except TurnwardError as error:  # The candidates are paid for, so one of them is still the answer.
            verdict = self._salvaged(error.failure)
        return self._conclude(verdict)

    def so_far(self, stop: Stop) -> Conclusion:
        if not self._candidates or stop.outcome == "cancelled":
            return Conclusion()
        for entrant in self._entrants:
            entrant.stop = entrant.stop or (stop if entrant.text is None else None)
        if stop.error and any(eligible(self._entrants)):
            return self._conclude(self._salvaged(stop.error))
        lost = self._most_telling()
        return Conclusion() if lost.turn.stopped is stop else Conclusion.of(lost.draft)

    def _enter(self, parent: ModelTurn) -> int:
        index, options = len(self._candidates), self._options
        turn = parent.for_candidate(index, deeper=int(options.generation == "subagent"))
        brief = Brief(options.model_for(index), self._feedback() if options.refine else ())
        self._candidates.append(_Candidate(turn, Draft(index, self._step, brief), trio.current_time()))
        self._entrants.append(Entrant(state="running"))
        return index

    def _feedback(self) -> list[Entry]:
        reviewed = [entrant for entrant in self._entrants[::-1] if entrant.fault or entrant.score is not None]
        if not reviewed:
            return []
        best = max(reviewed, key=lambda entrant: (entrant.standing, entrant.score or 0))
        review = f"It scored {best.score:.2f} of 1. {best.grade.reason}" if best.grade else best.fault
        return [Entry.of("assistant", best.text or ""), Entry.of("user", REFINE.format(review))]

    async def _next_change(self) -> None:
        """An arrival, or a vote's sample becoming late."""
        running = [place for place, entrant in enumerate(self._entrants) if entrant.state == "running"]
        due = math.inf
        if running and self._slowest is not None and self._options.strategy == "vote":
            due = self._candidates[running[0]].began + LATE * self._slowest + 1
        with trio.move_on_at(due):
            await self._arrival.wait()
        if not self._arrival.is_set():
            self._entrants[running[0]].state = "late"

    async def _write(self, parent: ModelTurn, index: int, timers: trio.Nursery) -> None:
        candidate, entrant = self._candidates[index], Entrant()

        async def work() -> None:
            nonlocal entrant
            reply = (await (self._rival if index else self._first)(candidate.turn, candidate.draft)).checked()
            if not reply.text.strip():
                why = ": the output limit went on thinking" if reply.finish == "length" else ""
                raise TurnwardError("empty_candidate", f"The candidate returned no text{why}.")
            entrant = await self._examiner.examine(reply.text, candidate.turn.timeline, reply.whole)
            candidate.reply = reply
            if index or self._first is self._rival:  # A draft may have been written beforehand.
                self._slowest = max(self._slowest or 0, trio.current_time() - candidate.began)

        stop = await candidate.turn.run(work)
        candidate.turn.timeline.close(None if candidate.reply else stop.code)
        if not candidate.reply:
            entrant.stop = Stop(stop.outcome, stop.error and stop.error.brief())
        self._entrants[index] = entrant
        self._arrival.set()
        if not parent.stopped:
            parent.emit(
                CandidateEnded(
                    candidate=index,
                    outcome=stop.outcome,
                    error=stop.error and stop.error.brief(),
                    model=_author(candidate),
                    passed=entrant.passed,
                    fault=entrant.fault,
                    truncated=not entrant.whole,
                )
            )
        half_done = 2 * sum(bool(other.reply) for other in self._candidates) >= len(self._candidates)
        if half_done and self._options.straggler_grace is not None:
            timers.start_soon(self._stop_stragglers, self._options.straggler_grace)

    async def _stop_stragglers(self, grace: float) -> None:
        drawn = list(self._candidates)
        await trio.sleep(grace)
        for candidate in drawn:
            candidate.turn.stop(_STRAGGLER)

    def _salvaged(self, cause: Failure) -> Verdict:
        return salvaged(self._entrants, self._options, self._selection.so_far, cause)

    def _conclude(self, verdict: Verdict) -> Conclusion:
        verdict.stopped = self._stopped
        if self._options.models:
            verdict.models = [_author(candidate) for candidate in self._candidates]
        return Conclusion(text=verdict.best, reply=self._candidates[verdict.index].reply, result=verdict)

    def _most_telling(self) -> _Candidate:
        """A loop is the most useful thing to report, if there was one."""
        return next((candidate for candidate in self._candidates if candidate.draft.hit), self._candidates[0])


def _author(candidate: _Candidate) -> str | None:
    """The route that answered, which may be a fallback."""
    route = candidate.reply.route if candidate.reply else None
    return route if route not in (None, DEFAULT) else candidate.draft.brief.model
