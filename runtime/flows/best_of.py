"""The candidates of one answer. Each is a turn of its own, and the Selector says how many to draw."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.selector.decisions import eligible, with_its_stop
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Case, Entrant
from turnward.protocol.conversation import Aside, Completion
from turnward.protocol.draft import CandidateOptions, Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import CandidateEnded
from turnward.protocol.results import Verdict
from turnward.protocol.settings import VerifySettings
from turnward.runtime.flows import Conclusion
from turnward.runtime.flows.drawing import Drawing
from turnward.runtime.flows.verification import Selection, Verification
from turnward.runtime.settings.routing import DEFAULT

Source = Callable[[ModelTurn, Draft], Awaitable[Completion]]
"""Writes one answer into the draft, in the turn that it is given."""

REFINE = "That answer was reviewed. {}\nWrite a better answer to the original request, complete in itself."
LATE = 3
"""A sample is late at this many times what the slowest finished one took, and a second more."""
_STRAGGLER = Stop.of(Failure("straggler", "Not finished within straggler_grace."))


@dataclass
class _Candidate:
    turn: ModelTurn
    draft: Draft
    began: float
    reply: Completion | None = None


class BestOf(Drawing):
    """Best-of-N, in the steps that `Answer.run` takes: `draw`, and then `select`."""

    def __init__(
        self,
        verification: Verification,
        case: Case,
        options: VerifySettings,
        source: Source,
        first_source: Source | None,
        step: int,
    ) -> None:
        """`source` writes each candidate, but for candidate 0 if there is a `first_source`."""
        super().__init__(Selection(verification, case, options))
        self._options = options
        self._source = source
        self._first_source = first_source
        self._step = step
        self._examiner = verification.examiners.of_answers(options)
        self._candidates: list[_Candidate] = []
        self._slowest: float | None = None

    @asynccontextmanager
    async def drawing(self) -> AsyncIterator[Self]:
        async with background() as self._timers, super().drawing():
            yield self

    async def select(self, turn: ModelTurn) -> Verdict:
        if not any(eligible(self._entrants)):
            stop = self._loss_to_report().turn.stopped
            cause = stop and stop.error
            raise TurnwardError.of(cause or Failure("guarded", "No candidate survived the guard."))
        return await self._choose(turn)

    def conclude(self, verdict: Verdict) -> Conclusion:
        verdict = with_its_stop(verdict, self._stopped)
        if self._options.models:
            verdict.models = [_author(candidate) for candidate in self._candidates]
        return Conclusion(text=verdict.best, reply=self._candidates[verdict.index].reply, result=verdict)

    def so_far(self, stop: Stop) -> Conclusion:
        if not self._candidates or stop.outcome == "cancelled":
            return Conclusion()
        for entrant in self._entrants:
            if entrant.text is None and not entrant.stop:
                entrant.stop = stop
        if stop.error and any(eligible(self._entrants)):
            return self.conclude(self._selection.salvaged(stop.error))
        lost = self._loss_to_report()
        return Conclusion() if lost.turn.stopped is stop else Conclusion.of(lost.draft)

    def _enter(self, parent: ModelTurn, index: int) -> ModelTurn:
        options = self._options
        turn = parent.for_candidate(index, is_subagent=options.generation == "subagent")
        own = CandidateOptions(options.model_for(index), self._feedback() if options.refine else ())
        self._candidates.append(_Candidate(turn, Draft(index, self._step, own), trio.current_time()))
        return turn

    def _feedback(self) -> list[Aside]:
        best = self._best_reviewed()
        return [Aside(REFINE.format(best.review), after=best.text or "")] if best else []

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

    async def _see_through(self, parent: ModelTurn, index: int) -> None:
        candidate = self._candidates[index]
        first_source = self._first_source if index == 0 else None
        source = first_source or self._source
        entrant = Entrant()

        async def work() -> None:
            nonlocal entrant
            reply = await source(candidate.turn, candidate.draft)
            _require_an_answer(reply)
            entrant = await self._examiner.examine(reply.text, candidate.turn.timeline, reply.whole)
            candidate.reply = reply
            if not first_source:  # That one may have been written beforehand.
                self._slowest = max(self._slowest or 0, trio.current_time() - candidate.began)

        stop = await candidate.turn.run(work)
        error = stop.error and stop.error.brief()
        candidate.turn.timeline.close(None if candidate.reply else stop.code)
        if not candidate.reply:
            entrant.stop = Stop(stop.outcome, error)
        self._arrive(index, entrant)
        if not parent.stopped:
            ended = CandidateEnded(
                candidate=index,
                outcome=stop.outcome,
                error=error,
                model=_author(candidate),
                passed=entrant.passed,
                fault=entrant.fault,
                truncated=not entrant.whole,
            )
            parent.emit(ended)
        answered = [other for other in self._candidates if other.reply]
        if 2 * len(answered) >= len(self._candidates) and self._options.straggler_grace is not None:
            self._timers.start_soon(self._stop_stragglers, self._options.straggler_grace)

    async def _stop_stragglers(self, grace: float) -> None:
        drawn = list(self._candidates)
        await trio.sleep(grace)
        for candidate in drawn:
            candidate.turn.stop(_STRAGGLER)

    def _loss_to_report(self) -> _Candidate:
        """A loop is the most useful thing to report, if there was one."""
        return next((candidate for candidate in self._candidates if candidate.draft.hit), self._candidates[0])


def _require_an_answer(reply: Completion) -> None:
    reply.checked()
    if not reply.text.strip():
        why = ": the output limit went on thinking" if reply.finish == "length" else ""
        raise TurnwardError("empty_candidate", f"The candidate returned no text{why}.")


def _author(candidate: _Candidate) -> str | None:
    """The route that answered, which may be a fallback."""
    route = candidate.reply.route if candidate.reply else None
    return route if route not in (None, DEFAULT) else candidate.draft.options.model
