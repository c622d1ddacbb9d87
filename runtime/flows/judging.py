"""The verifier's operations on text that the caller already has."""

from msgspec.structs import replace

from turnward.actors.model_turn import ModelTurn
from turnward.criteria import library
from turnward.criteria.parser import parse_markdown
from turnward.protocol.calls import Assess, Choose
from turnward.protocol.commands import Compare, Criteria, Select, Track
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Graded, Verdict
from turnward.protocol.settings import MAX_STEPS
from turnward.runtime.flows import official
from turnward.runtime.job import Job
from turnward.runtime.options import options_of


def conclude(job: Job, key: str, result: Graded) -> None:
    """Put the result in `ended`. A budget that cut it short is the turn's outcome."""
    result.usage = job.turn.meter.usage
    job.result[key] = result
    if isinstance(result, Verdict):
        job.turn.text = result.best
    if result.over_budget:
        job.turn.stop(Stop("over_budget", result.error))


async def select(job: Job, turn: ModelTurn, command: Select) -> Verdict:
    options = options_of(job.settings, command)
    case = job.case(command.problem, job.rubric(command.criteria), options.context)
    if command.engine == "official" and not case.dry_run:
        return await official.select(turn, case, command)
    return await job.crew.selector.ask(Choose(case, list(command.candidates), options), turn)


async def compare(job: Job, turn: ModelTurn, command: Compare) -> Comparison:
    """A round robin of two, with each evaluation made in both orders."""
    options = options_of(job.settings, command)
    case = job.case(command.problem, job.rubric(command.criteria), options.context)
    if command.engine == "official" and not case.dry_run:
        return await official.compare(turn, case, command)
    paired = case.verifier.form == "pair" and command.trajectory_a != command.trajectory_b
    options = replace(
        options, strategy="round_robin", n_evaluations=(command.n_evaluations or 1) * (1 + paired)
    )
    verdict = await job.crew.selector.ask(
        Choose(case, [command.trajectory_a, command.trajectory_b], options), turn
    )
    a, b = verdict.scores or (None, None)
    return Comparison(
        reward_a=a,
        reward_b=b,
        winner=None if a is None or b is None or abs(a - b) < 1e-9 else "a" if a > b else "b",
        reason=verdict.reason,
        breakdown=verdict.breakdown,
        **{name: getattr(verdict, name) for name in Graded.__struct_fields__},
    )


async def track(job: Job, turn: ModelTurn, command: Track) -> Curve:
    case, steps = job.case(command.problem, None, command.context or ""), list(command.steps)
    checkpoints = command.checkpoint_steps or list(range(1, len(steps) + 1))
    if command.engine == "official" and not case.dry_run:
        return await official.track(turn, case, command, checkpoints, job.settings.track)

    async def assess(checkpoints: list[int], earlier: list[float | None]) -> Curve:
        call = Assess(case, steps, checkpoints, earlier, job.settings.track, command.n_evaluations or 1)
        return await job.crew.tracker.ask(call, turn)

    curve = await assess(checkpoints, [])
    while command.online and not curve.over_budget:
        job.result["curve"] = curve  # A cancel still gets the curve so far.
        step = await job.next_step()
        if step.text is None:
            break
        steps.append(step.text)
        if len(steps) > MAX_STEPS or sum(map(len, steps)) > job.settings.limits.message_bytes:
            raise TurnwardError(
                "too_large", f"A track takes {MAX_STEPS} steps, of limits.message_bytes in all."
            )
        curve = _joined(curve, await assess([len(steps)], curve.scores))
    return curve


def _joined(before: Curve, latest: Curve) -> Curve:
    scores, error = before.scores + latest.scores, latest.error or before.error
    counts = ("calls", "failed_calls", "cached_calls", "one_hot")
    return replace(
        latest,
        checkpoint_steps=before.checkpoint_steps + latest.checkpoint_steps,
        scores=scores,
        error=error,
        grading="none" if all(score is None for score in scores) else "partial" if error else "full",
        **{name: getattr(before, name) + getattr(latest, name) for name in counts},
    )


def criteria(command: Criteria, *, paths: bool) -> CriteriaListing:
    name = "TEMPLATE" if command.template else command.name
    if name is None:
        return CriteriaListing(list(library.shipped()))
    text = library.source(name, paths=paths)
    return CriteriaListing(list(library.shipped()), name, text, parse_markdown(text))
