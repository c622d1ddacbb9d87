"""The turn in which attempts are drawn and settled, as replies are in best-of-N."""

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Decision
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.results import Verdict
from turnward.runtime.flows import Conclusion
from turnward.runtime.flows.drawing import Drawing
from turnward.runtime.flows.verification import Selection, Verification
from turnward.runtime.runs.attempts.attempt import RunAttempt
from turnward.runtime.runs.attempts.context import AttemptContext
from turnward.runtime.runs.attempts.hazards import hazards_of
from turnward.runtime.runs.attempts.prompts import briefing_on, problem_of
from turnward.runtime.runs.attempts.trial import try_unchanged

NO_SANDBOX = (
    "Each has its own copy of the work tree, without ignored files. A copy is not a sandbox: what the "
    "command does outside it happens once for each attempt."
)
NO_VERIFIER = (
    "--judge needs a verifier, and none is set. Set TURNWARD_VERIFIER_BASE_URL and TURNWARD_VERIFIER_MODEL, "
    "and TURNWARD_VERIFIER_API_KEY if its server needs one."
)


class AttemptsFlow(Drawing):
    """Making it refuses a missing verifier or a bad rubric, before anything is spent."""

    def __init__(self, context: AttemptContext, verification: Verification) -> None:
        super().__init__(_selection_for(context, verification))
        self.attempts: list[RunAttempt] = []
        self.verdict: Verdict | None = None
        """None if no attempt could win, or the turn was stopped first."""
        self._context = context

    async def run(self, turn: ModelTurn) -> Conclusion:
        await self._say_what_to_expect()
        async with background() as nursery:
            nursery.start_soon(self._context.input.read_as_wanted)
            if self._context.order.checks:
                await nursery.start(try_unchanged, self._context)
            async with self.drawing():
                await self.draw(turn)
                if any(entrant.sound for entrant in self._entrants):
                    # Within the block, so that what the losers are then billed cannot undo it.
                    self.verdict = await self._choose(turn)
        self._note_grades()
        return Conclusion()

    async def grade(self, turn: ModelTurn) -> Decision:
        decision = await super().grade(turn)
        self._note_grades()
        return decision

    def so_far(self, stop: Stop) -> Conclusion:
        self._note_grades()
        return Conclusion()

    async def _say_what_to_expect(self) -> None:
        context = self._context
        context.say(f"Attempts: up to {context.attempts.count}, {context.at_once} at a time. {NO_SANDBOX}")
        for hazard in await trio.to_thread.run_sync(list, hazards_of(context)):
            context.remark(hazard)

    def _enter(self, parent: ModelTurn, index: int) -> ModelTurn:
        turn = parent.for_candidate(index, is_subagent=False)
        attempt = RunAttempt(self._context, index, turn, self._briefing())
        self.attempts.append(attempt)
        self._context.recorder.record.attempts.append(attempt.record)
        return turn

    def _briefing(self) -> str:
        best = self._best_reviewed() if self._context.attempts.refine else None
        pairs = zip(self._entrants, self.attempts, strict=True)
        return next((briefing_on(entrant.review, one.diff) for entrant, one in pairs if entrant is best), "")

    async def _see_through(self, parent: ModelTurn, index: int) -> None:
        attempt = self.attempts[index]
        async with self._context.snapshot.place_for_a_copy() as place:
            self._arrive(index, await attempt.make(place))  # Nobody waits for its copy to be removed.

    def _note_grades(self) -> None:
        compared = self.verdict or self._selection.so_far
        scores = compared.scores if compared and compared.scores else [one.score for one in self._entrants]
        for attempt, score in zip(self.attempts, scores, strict=True):
            attempt.record.score = score
        self._context.recorder.note_a_change()


def _selection_for(context: AttemptContext, verification: Verification) -> Selection:
    order = context.attempts
    options = order.options(verification.settings.verify)
    rubric = verification.rubric_for_runs(None) if order.judge else None
    problem = problem_of([*map(context.recorder.safe, context.command.words)])
    try:
        case = verification.case(problem, rubric, options.context, judged=order.judge)
    except TurnwardError as error:
        is_unset = error.code == "no_model" and not verification.settings.verifier.base_url
        raise TurnwardError("no_model", NO_VERIFIER if is_unset else str(error)) from None
    return Selection(verification, case, options, context.at_once)
