"""Tracker: how far a task has come at each checkpoint, and whether to cut losses."""

from collections.abc import Sequence

from turnward.actors.grader.batch import Batch, does_not_fit
from turnward.actors.grader.prompts import PROGRESS
from turnward.actors.kernel.actor import Ref
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Assess, Assessment, Judge, Judgement
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import Failure
from turnward.protocol.events import Progress
from turnward.protocol.results import Advice, Curve
from turnward.protocol.settings import VERIFIED, TrackSettings

Accepts = Assess


def advise(scores: Sequence[float | None], settings: TrackSettings) -> Advice:
    """What to do after the last score.

    A failed one is no evidence: it neither counts as low nor advises anything.
    """
    known = [score for score in scores if score is not None]
    if not scores or scores[-1] is None:
        return "continue"
    if known[-1] >= VERIFIED:
        return "done"
    if stalled(scores, settings) or all(score <= max(known) - settings.fall for score in known[-2:]):
        return "stop"
    return "continue"


def stalled(scores: Sequence[float | None], settings: TrackSettings) -> bool:
    recent = [score for score in scores if score is not None][-settings.patience :]
    return len(recent) == settings.patience and scores[-1] is not None and max(recent) < settings.low


class Tracker:
    """It keeps nothing between messages: each one brings the earlier scores."""

    def __init__(self, grader: Ref[ModelTurn]) -> None:
        self._grader = grader

    async def handle(self, call: Assess, turn: ModelTurn) -> Assessment:
        batch = Batch(self._grader, turn, call.case.value)
        grades = await _grades_by_step(call, batch)
        summary = batch.summary()
        scores = list(call.earlier)
        for step in call.checkpoints:
            values = [judgement.scores[0] or 0.0 for judgement in grades[step]]
            scores.append(sum(values) / len(values) if values else None)
            progress = Progress(
                step=step,
                candidate=call.candidate,
                score=scores[-1],
                advice=advise(scores, call.settings),
                reason=grades[step][0].reasons[0] if values else "",
                error=None if values else summary.error,
            )
            turn.emit(progress)
        advice = advise(scores, call.settings)
        curve = Curve(
            checkpoint_steps=call.checkpoints,
            scores=scores[len(call.earlier) :],
            done=advice == "done",
            advice=advice,
            **summary.grading_fields(),
        )
        return Assessment(curve, _reason_to_give_up(scores, call.settings))


async def _grades_by_step(call: Assess, batch: Batch) -> dict[int, list[Judgement]]:
    grades: dict[int, list[Judgement]] = {step: [] for step in call.checkpoints}

    def ask(item: tuple[int, int]) -> Judge:
        step, repeat = item
        so_far = "\n\n".join(f"Step {n}:\n{text}" for n, text in enumerate(call.steps.value[:step], 1))
        return Judge(
            case=call.case, mode="progress", slots=ByRef([so_far]), criteria=[PROGRESS], repeat=repeat
        )

    await batch.buy(
        wanted=[(step, repeat) for step in grades for repeat in range(call.n_evaluations)],
        call=ask,
        done=lambda item, judgement: grades[item[0]].append(judgement),
        too_long=lambda item: does_not_fit(f"The prompt with steps 1 to {item[0]}"),
    )
    return grades


def _reason_to_give_up(scores: Sequence[float | None], settings: TrackSettings) -> Failure | None:
    """A fall only advises stopping. Work is cut only when it has stalled."""
    if not stalled(scores, settings):
        return None
    return Failure(
        "no_progress", f"Progress stayed under {settings.low:g} for {settings.patience} checkpoints."
    )
