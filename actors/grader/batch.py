"""Buying many judgements at once, and keeping honest count of how that went."""

from collections.abc import Callable, Iterable
from statistics import fmean
from typing import TypeVar

import trio
from msgspec.structs import replace

from turnward.actors.kernel.actor import Ref
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Case, Judge, Judgement
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.results import Graded, grading_of

T = TypeVar("T")

_SAMPLED = Failure("no_logprobs", "The verifier sent no logprobs, so its sampled letters were used.")
_BLIND = Failure("unseen_input", "The question has an image or a file that the verifier did not see.")


def does_not_fit(prompt: str, candidate: int | None = None) -> Failure:
    return Failure("context_overflow", f"{prompt} does not fit the verifier's context.", candidate=candidate)


class Batch:
    """The judgements of one operation, and the count of how they went."""

    def __init__(self, grader: Ref[ModelTurn], turn: ModelTurn, case: Case) -> None:
        self._grader = grader
        self._turn = turn
        self._case = case
        self.succeeded = 0
        self.failed = 0
        self.cached = 0
        self._one_hot = 0
        self.error: Failure | None = None
        self.given_up = False
        """The budget is spent or the verifier is down, so nothing more will be asked."""
        self.blind = False
        self._over_budget = False
        self._masses: list[float] = []

    async def buy(
        self,
        wanted: Iterable[T],
        call: Callable[[T], Judge],
        done: Callable[[T, Judgement], None],
        too_long: Callable[[T], Failure],
    ) -> None:
        """Ask for each of `wanted`, a few at a time, so that one large operation leaves room for other turns.

        `call` makes an item's message, and `done` is given its judgement. `too_long` gives the failure of an
        item whose prompt does not fit.
        """
        queue = list(wanted)[::-1]

        async def work() -> None:
            while queue and not self.given_up:
                item = queue.pop()
                try:
                    judgement = await self._grader.ask(call(item), self._turn)
                except TurnwardError as error:
                    if error.code == "context_overflow":
                        ours = too_long(item)
                        raise TurnwardError.of(replace(ours, message=f"{ours.message} {error}")) from None
                    self._fail(error.failure)
                else:
                    self._count(judgement)
                    done(item, judgement)

        async with trio.open_nursery() as nursery:
            for _ in range(min(len(queue), self._case.verifier.concurrency)):
                nursery.start_soon(work)

    def summary(self) -> Graded:
        stopped = self._turn.stopped
        error = self.error
        if stopped:
            error = stopped.error.brief() if stopped.error else Failure("cancelled", "The turn was stopped.")
        return Graded(
            grading=grading_of(error, any_succeeded=self.succeeded > 0),
            calls=self.succeeded + self.failed - self.cached,
            failed_calls=self.failed,
            cached_calls=self.cached,
            error=error,
            over_budget=self._over_budget,
            dry_run=self._turn.upstream.is_dry_run,
            letter_mass=fmean(self._masses) if self._masses else None,
            one_hot=self._one_hot,
        )

    def _count(self, judgement: Judgement) -> None:
        self.succeeded += 1
        if judgement.cached:
            self.cached += 1
        self._one_hot += judgement.one_hot
        self._masses += judgement.masses
        if judgement.blind:
            self.blind = True
            self.error = _BLIND
        elif judgement.sampled:
            self.error = self.error or _SAMPLED

    def _fail(self, failure: Failure) -> None:
        spent = failure.code == "over_budget"
        if spent:
            self._over_budget = True
        else:
            self.failed += 1
        if spent or failure.consequences.retry == "later":
            self.given_up = True
        if spent or self.error in (None, _SAMPLED):
            self.error = failure.brief()
