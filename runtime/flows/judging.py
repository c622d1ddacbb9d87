"""The verifier's operations on text that the caller already has."""

import trio
from msgspec.structs import replace

from turnward.actors.selector.decisions import annotated, with_texts
from turnward.actors.turn.model_turn import ModelTurn
from turnward.criteria import library
from turnward.criteria.library import parse_markdown
from turnward.protocol.actor_messages import Assess, Case, Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.commands import Compare, Criteria, Select, Track
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Verdict, grading_of, winner_of
from turnward.protocol.settings import MAX_STEPS, VerifySettings
from turnward.runtime.flows import Conclusion, official
from turnward.runtime.flows.checks import Examiner
from turnward.runtime.flows.live import Inbox
from turnward.runtime.flows.verification import Selection, Verification
from turnward.runtime.settings.overrides import options_of


class JudgingFlow:
    """The flow of `select`, `compare` and `track`."""

    def __init__(self, verification: Verification, command: Select | Compare | Track, inbox: Inbox) -> None:
        self._verification = verification
        self._command = command
        self._inbox = inbox
        self._settings = verification.settings
        self._options = options_of(self._settings, command)
        self._rubric = None if isinstance(command, Track) else verification.rubric(command.criteria)
        self._official = command.engine == "official"
        self._selection: Selection | None = None
        self._curve: Curve | None = None
        self._examiner: Examiner | None = None
        if isinstance(command, Select):
            self._examiner = verification.examiners.of_given_texts(self._options)
        if self._official and self._examiner and (self._examiner.checks or not self._options.judged):
            raise TurnwardError("bad_message", "`engine: official` takes neither checks nor `vote`.")

    async def run(self, turn: ModelTurn) -> Conclusion:
        match command := self._command:
            case Select():
                verdict = await self._select(turn, command)
                return Conclusion(text=verdict.best, result=verdict)
            case Compare():
                return Conclusion(result=await self._compare(turn, command))
        return Conclusion(result=await self._track(turn, command))

    def so_far(self, stop: Stop) -> Conclusion:
        selection = self._selection
        verdict = selection and selection.so_far
        if not (stop.outcome == "timed_out" and selection and verdict and verdict.grading != "none"):
            return Conclusion(result=self._curve)
        if isinstance(self._command, Compare):
            return Conclusion(result=_comparison(verdict))
        verdict = with_texts(annotated(verdict, selection.entrants), selection.entrants)
        return Conclusion(text=verdict.best, result=verdict)

    async def _select(self, turn: ModelTurn, command: Select) -> Verdict:
        options = self._options
        case = self._verification.case(command.problem, self._rubric, options.context, judged=options.judged)
        if self._official:
            return await official.select(turn, case, command)
        examined: dict[str, Entrant] = {}

        async def examine(text: str) -> None:
            assert self._examiner
            examined[text] = await self._examiner.examine(text, turn.timeline)

        async with trio.open_nursery() as nursery:
            for text in set(command.candidates):
                nursery.start_soon(examine, text)
        return await self._choose(turn, case, [examined[text] for text in command.candidates], options)

    async def _compare(self, turn: ModelTurn, command: Compare) -> Comparison:
        """A round robin of two, with each evaluation made in both orders."""
        case = self._verification.case(command.problem, self._rubric, self._options.context)
        if self._official:
            return await official.compare(turn, case, command)
        pair = [command.trajectory_a, command.trajectory_b]
        orders = 2 if case.verifier.form == "pair" and pair[0] != pair[1] else 1
        options = replace(
            self._options, strategy="round_robin", n_evaluations=(command.n_evaluations or 1) * orders
        )
        entrants = [Entrant(body=ByRef(text)) for text in pair]
        return _comparison(await self._choose(turn, case, entrants, options))

    async def _choose(
        self, turn: ModelTurn, case: Case, entrants: list[Entrant], options: VerifySettings
    ) -> Verdict:
        self._selection = Selection(self._verification, case, options)
        self._selection.entrants += entrants
        return await self._selection.choose(turn)

    async def _track(self, turn: ModelTurn, command: Track) -> Curve:
        case = self._verification.case(command.problem, None, command.context or "")
        steps = list(command.steps)
        checkpoints = command.checkpoint_steps or list(range(1, len(steps) + 1))
        if self._official:
            return await official.track(turn, case, command, checkpoints, self._settings.track)

        async def assess(checkpoints: list[int], earlier: list[float | None]) -> Curve:
            call = Assess(
                ByRef(case),
                ByRef(steps),
                checkpoints,
                earlier,
                self._settings.track,
                command.n_evaluations or 1,
            )
            assessment = await self._verification.tracker.ask(call, turn)
            return assessment.curve

        curve = await assess(checkpoints, [])
        self._curve = curve
        while command.online and not curve.over_budget:
            step = await self._inbox.next_step()
            if step.text is None:
                break
            steps.append(step.text)
            if len(steps) > MAX_STEPS or sum(map(len, steps)) > self._settings.limits.message_bytes:
                raise TurnwardError(
                    "too_large", f"A track takes {MAX_STEPS} steps, of limits.message_bytes in all."
                )
            curve = _joined(curve, await assess([len(steps)], curve.scores))
            self._curve = curve
        return curve


def _comparison(verdict: Verdict) -> Comparison:
    a, b = verdict.scores or (None, None)
    return Comparison(
        reward_a=a,
        reward_b=b,
        winner=winner_of(a, b),
        reason=verdict.reason,
        breakdown=verdict.breakdown,
        **verdict.grading_fields(),
    )


def _joined(before: Curve, latest: Curve) -> Curve:
    scores = before.scores + latest.scores
    error = latest.error or before.error
    counts = ("calls", "failed_calls", "cached_calls", "one_hot")
    return replace(
        latest,
        checkpoint_steps=before.checkpoint_steps + latest.checkpoint_steps,
        scores=scores,
        error=error,
        grading=grading_of(error, any_succeeded=any(score is not None for score in scores)),
        **{name: getattr(before, name) + getattr(latest, name) for name in counts},
    )


class ListingFlow:
    """The flow of `criteria`."""

    def __init__(self, command: Criteria, trusted: bool) -> None:
        self._name = "TEMPLATE" if command.template else command.name
        self._trusted = trusted

    async def run(self, turn: ModelTurn) -> Conclusion:
        listing = CriteriaListing(list(library.shipped()), self._name)
        if self._name is not None:
            listing.text = library.source(self._name, paths=self._trusted)
            listing.rubric = parse_markdown(listing.text)
        return Conclusion(result=listing)

    def so_far(self, stop: Stop) -> Conclusion:
        return Conclusion()
