"""The verifier's operations on texts and recorded runs that the caller already has."""

import trio
from msgspec.structs import replace

from turnward.actors.grader.digest import Digest, RunText, digest_of, shortening_of
from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import one_per_run
from turnward.actors.selector.decisions import annotated, with_texts
from turnward.actors.turn.model_turn import ModelTurn
from turnward.criteria import library
from turnward.criteria.library import parse_markdown
from turnward.protocol.actor_messages import Assess, Case, Entrant
from turnward.protocol.codec import ByRef, validated
from turnward.protocol.commands import Candidate, Compare, Criteria, Select, Track
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.formats.recordings import recorded
from turnward.protocol.results import (
    Comparison,
    CriteriaListing,
    Curve,
    Rubric,
    Verdict,
    grading_of,
    winner_of,
)
from turnward.protocol.settings import MAX_STEPS, VerifySettings
from turnward.runtime.flows import Conclusion, official
from turnward.runtime.flows.checks import Examiner
from turnward.runtime.flows.inbox import Inbox
from turnward.runtime.flows.verification import Selection, Verification
from turnward.runtime.settings.overrides import options_of

_readers = one_per_run("readers of runs", lambda: FairLimiter(1))


class JudgingFlow:
    """The flow of `select`, `compare` and `track`."""

    def __init__(self, verification: Verification, command: Select | Compare | Track, inbox: Inbox) -> None:
        self._verification = verification
        self._command = command
        self._inbox = inbox
        self._settings = verification.settings
        self._options = options_of(self._settings, command)
        self._rubric = _rubric_of(command, verification)
        self._texts: list[str] = []
        self._shortened: list[int] = []
        self._official = command.engine == "official"
        self._selection: Selection | None = None
        self._curve: Curve | None = None
        self._examiner: Examiner | None = None
        if isinstance(command, Select):
            self._examiner = verification.examiners.of_given_texts(self._options)
        if self._official and self._examiner and (self._examiner.checks or not self._options.judged):
            raise TurnwardError("bad_message", "`engine: official` takes neither checks nor `vote`.")

    async def run(self, turn: ModelTurn) -> Conclusion:
        await self._read_the_candidates(turn.context.grant.tenant)
        match command := self._command:
            case Select():
                return self._concluded(await self._select(turn, command))
            case Compare():
                return self._concluded(await self._compare(turn, command))
        return Conclusion(result=await self._track(turn, command))

    def so_far(self, stop: Stop) -> Conclusion:
        selection = self._selection
        verdict = selection and selection.so_far
        if not (stop.outcome == "timed_out" and selection and verdict and verdict.grading != "none"):
            return Conclusion(result=self._curve)
        if isinstance(self._command, Compare):
            return self._concluded(_comparison(verdict))
        verdict = annotated(verdict, selection.entrants, self._options)
        return self._concluded(with_texts(verdict, selection.entrants))

    async def _read_the_candidates(self, tenant: str | None) -> None:
        for place, candidate in enumerate(_candidates_of(self._command)):
            digest = await _digest(candidate, place, self._settings.verifier.run_chars, tenant)
            self._texts.append(digest.text)
            if digest.is_shortened:
                self._shortened.append(place)

    def _concluded(self, result: Verdict | Comparison) -> Conclusion:
        result.shortened = self._shortened
        if self._shortened:
            result.reason += f" {shortening_of(len(self._shortened), self._settings.verifier.run_chars)}"
        return Conclusion(text=result.best if isinstance(result, Verdict) else "", result=result)

    async def _select(self, turn: ModelTurn, command: Select) -> Verdict:
        options = self._options
        case = self._verification.case(command.problem, self._rubric, options.context, judged=options.judged)
        if self._official:
            return await official.select(turn, case, command, self._texts)
        examined: dict[str, Entrant] = {}

        async def examine(text: str) -> None:
            assert self._examiner
            examined[text] = await self._examiner.examine(text, turn.timeline)

        async with trio.open_nursery() as nursery:
            for text in dict.fromkeys(self._texts):
                nursery.start_soon(examine, text)
        return await self._choose(turn, case, [examined[text] for text in self._texts], options)

    async def _compare(self, turn: ModelTurn, command: Compare) -> Comparison:
        """A round robin of two, with each evaluation made in both orders."""
        case = self._verification.case(command.problem, self._rubric, self._options.context)
        pair = self._texts
        if self._official:
            return await official.compare(turn, case, command, pair)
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


def _candidates_of(command: Select | Compare | Track) -> list[Candidate]:
    if isinstance(command, Compare):
        return [command.trajectory_a, command.trajectory_b]
    return command.candidates if isinstance(command, Select) else []


def _rubric_of(command: Select | Compare | Track, verification: Verification) -> Rubric | None:
    if isinstance(command, Track):
        return None
    if all(isinstance(candidate, str) for candidate in _candidates_of(command)):
        return verification.rubric(command.criteria)
    return verification.rubric_for_runs(command.criteria)


async def _digest(candidate: Candidate, place: int, run_chars: int, tenant: str | None) -> Digest:
    """A text is judged as it is, however long. A long run takes a while to read, so tenants take turns."""
    if isinstance(candidate, str):
        return Digest(candidate)
    async with _readers().place_for(tenant):
        return await trio.to_thread.run_sync(lambda: digest_of(run_in(candidate, place), run_chars))


def run_in(document: object, place: int) -> RunText:
    try:
        recording = recorded(validated(document, object))
    except TurnwardError as error:
        raise TurnwardError("bad_message", f"Candidate {place} cannot be read. {error}") from None
    if not recording:
        kinds = "a text, a list of messages, an object with `messages` or `input`, or an ATIF trajectory"
        raise TurnwardError("bad_message", f"Candidate {place} should be {kinds}.")
    run = RunText.of(recording.entries)
    if not run.steps:
        raise TurnwardError("bad_message", f"Candidate {place} has no step by the assistant.")
    return run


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
