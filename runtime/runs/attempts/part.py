"""An attempt as its requests see it."""

from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.budget import UsageCounter
from turnward.protocol.conversation import Completion, ModelRequest
from turnward.protocol.errors import Failure, Stop
from turnward.protocol.formats import add_briefing
from turnward.protocol.records import TurnSummary
from turnward.protocol.runs import AttemptRecord
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.flows.live_run import LiveRun, RunPart, is_a_step
from turnward.runtime.runs.attempts.steps import StepLog

STUCK = Stop.of(Failure("guarded", "The guard stopped it, since it was repeating itself."))


class AttemptPart(RunPart):
    """It counts against the run's limits and on its own record, and is dropped when the guard stops it."""

    def __init__(
        self,
        run: LiveRun,
        attempt: Turn,
        index: int,
        record: AttemptRecord,
        briefing: str,
        steps: StepLog | None,
    ) -> None:
        super().__init__(run, Turn(attempt))
        self.budgets.append(UsageCounter(record.usage))
        self._attempt = attempt
        self._index = index
        self._record = record
        self._briefing = briefing
        self._steps = steps

    def session_for(self, named: SessionKey) -> SessionKey:
        """All attempts open with the same words, and the guard must not take one's steps for another's."""
        return named._replace(name=f"{named.name[:180]}-attempt-{self._index}")

    def take_in(self, key: TurnKey, request: ModelRequest) -> ModelRequest:
        self._record.turns += 1
        if self._steps and is_a_step(request):
            self._steps.note_request(key, request)
        if self._briefing and request.original:
            add_briefing(request.original, self._briefing)
        return super().take_in(key, request)

    def note_reply(self, key: TurnKey, reply: Completion) -> None:
        if self._steps:
            self._steps.note_reply(key, reply)

    def note_ending(self, turn: TurnSummary) -> None:
        super().note_ending(turn)
        if turn.outcome == "guarded" and not self.is_a_side_job(turn.key):
            self._attempt.stop(STUCK)
