"""Best-of-N: generate, guard, grade, select."""

from collections.abc import Awaitable, Callable, Sequence

import trio

from turnward.actors.kernel.turn import COMPLETED
from turnward.actors.model_turn import ModelTurn
from turnward.actors.selector.actor import strategy_name
from turnward.actors.selector.verdict import ungraded
from turnward.actors.upstream.assembler import GOOD_FINISH
from turnward.protocol.calls import Case, Choose
from turnward.protocol.chat import Completion
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import CandidateEnded
from turnward.protocol.results import Dropped, Verdict
from turnward.protocol.settings import VerifySettings
from turnward.runtime.job import Job

Source = Callable[[ModelTurn], Awaitable[Completion]]
"""Makes one candidate, in the child turn that it is given."""

_STRAGGLER = Stop("cancelled", Failure("straggler", "Not finished within straggler_grace."))


class NoSurvivor(TurnwardError):
    """Every candidate was dropped."""

    lost: ModelTurn
    unfit: tuple[int, Completion] | None
    """The reply of `lost`, and its place, if it came whole but was no answer."""


async def best_of(
    job: Job, turn: ModelTurn, sources: Sequence[Source], case: Case, options: VerifySettings
) -> tuple[Verdict, Completion]:
    children = [turn.child(candidate) for candidate in range(len(sources))]
    replies = await _generate(turn, children, sources, options.straggler_grace)
    made = {i: reply for i, reply in replies.items() if children[i].stopped == COMPLETED}
    stops = {i: child.stopped for i, child in enumerate(children) if i not in made and child.stopped}
    dropped = [Dropped(i, stop.outcome, stop.error and stop.error.brief()) for i, stop in stops.items()]
    if not made:
        raise _no_survivor(children, replies)
    texts = [made[i].text if i in made else None for i in range(len(sources))]
    try:
        verdict = await job.crew.selector.ask(Choose(case, texts, options), turn)
    except TurnwardError as error:  # The candidates are paid for, so one of them is still the answer.
        verdict = ungraded(texts, strategy_name(options, len(texts)), error.failure.brief())
    verdict.dropped = dropped
    verdict.over_budget |= any(loss.outcome == "over_budget" for loss in dropped)
    return verdict, made[verdict.index]


async def _generate(
    parent: ModelTurn, children: list[ModelTurn], sources: Sequence[Source], grace: float | None
) -> dict[int, Completion]:
    replies: dict[int, Completion] = {}
    running = len(children)

    async def candidate(index: int) -> None:
        nonlocal running
        child = children[index]

        async def work() -> None:
            reply = replies[index] = await sources[index](child)
            if reply.finish_reason not in GOOD_FINISH:  # Only a relayed reply gets this far.
                raise TurnwardError("bad_finish", f"Candidate {index} ended with {reply.finish_reason!r}.")
            if not reply.text.strip():
                why = " before the output limit" * (reply.finish_reason == "length")
                raise TurnwardError("empty_candidate", f"Candidate {index} returned no text{why}.")

        stop = await child.run(work)
        if not parent.stopped:
            error = stop.error and stop.error.brief()
            parent.emit(CandidateEnded(candidate=index, outcome=stop.outcome, error=error))
        running -= 1
        if not running:
            nursery.cancel_scope.cancel()  # Ends the wait for stragglers.
        elif grace is not None and stop == COMPLETED and _half_done(children):
            await trio.sleep(grace)
            for straggler in children:
                straggler.stop(_STRAGGLER)

    async with trio.open_nursery() as nursery:
        for index in range(len(children)):
            nursery.start_soon(candidate, index)
    return replies


def _half_done(children: list[ModelTurn]) -> bool:
    return 2 * sum(child.stopped == COMPLETED for child in children) >= len(children)


def _no_survivor(children: list[ModelTurn], replies: dict[int, Completion]) -> NoSurvivor:
    """A loop is the most useful thing to report, if there was one."""
    lost = next((child for child in children if child.hit), children[0])
    assert lost.stopped
    cause = lost.stopped.error or Failure("guarded", "No candidate survived the guard.")
    error = NoSurvivor.of(cause)
    index = children.index(lost)
    error.lost, error.unfit = lost, (index, replies[index]) if index in replies else None
    return error
