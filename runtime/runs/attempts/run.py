"""A run of several attempts: it takes the snapshot, has them drawn, and applies the winner's change."""

import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from turnward.protocol.commands import Attempts
from turnward.protocol.errors import Stop, TurnwardError, encodable
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.copies import patches
from turnward.runtime.copies.protection import Glob
from turnward.runtime.copies.snapshot import TreeSnapshot, open_snapshot
from turnward.runtime.core.services import Admin, Turns
from turnward.runtime.flows.live import Caller
from turnward.runtime.flows.verification import Verification
from turnward.runtime.runs.agents import PROJECT_FILES
from turnward.runtime.runs.attempts.context import AgentCommand, AttemptContext
from turnward.runtime.runs.attempts.flow import AttemptsFlow
from turnward.runtime.runs.attempts.order import AttemptsOrder
from turnward.runtime.runs.attempts.output import KeptOutput
from turnward.runtime.runs.attempts.settlement import settlement_of
from turnward.runtime.runs.attempts.streams import SharedInput
from turnward.runtime.runs.attempts.trial import NOT_COPIED
from turnward.runtime.runs.outcome import TOO_MANY_STOPS, Ending, failing, stopped, too_many_stops
from turnward.runtime.runs.run import FOR_THE_COMMAND_ALONE, REFUSED, Run, RunOrder

_SPARE_COPIES = 2
"""One that is being removed or in which the checks are tried, and the snapshot."""


class AttemptsRun(Run):
    """The user's folder is written only at the very end, and only if nothing has stopped the run."""

    def __init__(self, order: RunOrder, attempts: AttemptsOrder, turns: Turns, admin: Admin) -> None:
        super().__init__(order, turns, admin)
        self._attempts = attempts
        self._flow: AttemptsFlow | None = None
        self._why_none = ""
        self._does_not_fit = False

    async def carry_out(
        self, command: AgentCommand, announced: Sequence[str], say: Callable[[str], None]
    ) -> None:
        if not self.recorder.is_stored:
            message = f"Attempts' patches cannot be kept in {self.recorder.folder.parent}. Set TURNWARD_HOME."
            raise TurnwardError("store_failed", message)
        await self._see_through(partial(self._work, command, announced, say))

    @property
    def winners_output(self) -> KeptOutput | None:
        if self._flow is None or self.record.winner is None:
            return None
        return self._flow.attempts[self.record.winner].output

    def pass_on(self, number: int) -> None:
        """One that we ignore, as under nohup, is not meant for commands that have no terminal."""
        if self._flow and number in FOR_THE_COMMAND_ALONE:
            for attempt in self._flow.attempts:
                attempt.send_signal(number)

    async def _work(
        self, command: AgentCommand, announced: Sequence[str], say: Callable[[str], None]
    ) -> None:
        async with self._snapshot() as snapshot:
            root = snapshot.repository.root
            self.record.repository = encodable(str(root))
            context = AttemptContext(
                command=command,
                order=self._order,
                attempts=self._attempts,
                settings=self._admin.settings(),
                snapshot=snapshot,
                protected=[
                    Glob.of(glob, root, snapshot.repository.subfolder) for glob in self._attempts.protect
                ],
                input=SharedInput(),
                live=self.live,
                turns=self._turns,
                recorder=self.recorder,
                on_a_start=self.has_started.set,
                say=say,
                announced=announced,
            )
            self.recorder.note_the_keys_in(root)
            try:
                await self.live.work.run(partial(self._draw, context))
            finally:
                self._settle()
        if self.record.winner is not None and self._attempts.apply and not self.live.whole.stopped:
            await self._apply(self.record.winner, root)

    def _snapshot(self) -> AbstractAsyncContextManager[TreeSnapshot]:
        """Our own files may be in the work tree, and they change as the run goes on."""
        home = self.recorder.folder.parent.parent
        ours = [path.resolve() for path in (home, self._order.report) if path]
        copies = self._attempts.at_once(has_checks=bool(self._order.checks)) + _SPARE_COPIES
        return open_snapshot(Path.cwd(), copies=copies, but_for=ours, even_if_ignored=PROJECT_FILES)

    def _is_settled(self) -> bool:
        return bool(self._flow and self._flow.verdict)

    async def _draw(self, context: AttemptContext) -> None:
        def make_the_flow(verification: Verification) -> AttemptsFlow:
            self._flow = AttemptsFlow(context, verification)
            return self._flow

        command = Attempts(turn=self.live.name_on_the_page)  # So that Stop on the page ends the whole run.
        session = SessionKey(None, self.live.name_on_the_page)
        caller = Caller(trusted=True, run_part=self.live.own_part, flow=make_the_flow)
        live = self._turns.launch(command, session, caller, self._turns.outlet_for(command, session))
        try:
            await live.life.wait_for_the_end()
        finally:
            await live.stop_and_wait()
        assert live.turn.stopped
        self.live.work.stop(live.turn.stopped)

    def _settle(self) -> None:
        record = self.record
        verdict = self._flow and self._flow.verdict
        if not verdict:
            return
        if verdict.error:
            self.recorder.warn(f"The verifier's grading is `{verdict.grading}`. {verdict.error.message}")
        settlement = settlement_of(verdict, record, self._attempts, self._admin.settings().verifier.run_chars)
        if settlement.winner is None:
            self._why_none = settlement.why
            return
        record.winner = settlement.winner
        record.verdict = self.recorder.safe(settlement.why)
        record.verified = verdict.verified and not record.attempts[record.winner].stashed
        record.command_status = record.attempts[record.winner].command_status
        record.checks = record.attempts[record.winner].checks

    async def _apply(self, winner: int, root: Path) -> None:
        patch = self.record.attempts[winner].patch
        assert patch
        try:
            await patches.apply(Path(patch), root)
        except TurnwardError as error:
            self._does_not_fit = True
            self.recorder.warn(str(error))
        else:
            self.record.applied = True

    def _ending(self) -> Ending:
        record = self.record
        won = f"Attempt {record.winner} won"
        winner = None if record.winner is None else record.attempts[record.winner]
        if winner and record.applied:
            what = "and its change is in the folder" if winner.diffstat else "but it changed nothing"
            return Ending("finished", f"{won}, {what}.", 0)
        if winner and self._does_not_fit:
            return failing("not_applied", f"{won}, but {winner.patch} no longer fits the folder.")
        if stop := self._cut_short_by():
            return self._after(stop)
        if winner:
            return Ending("finished", f"{won}. Its change was not applied, as --no-apply says.", 0)
        return self._without_a_winner()

    def _cut_short_by(self) -> Stop | None:
        """A limit that is passed once there is a winner, by what the losers are billed, changes nothing."""
        stops = [self.live.whole.stopped]
        if self.record.winner is None:
            stops.append(self.live.work.stopped)
        return next((stop for stop in stops if stop and stop.outcome != "completed"), None)

    def _after(self, stop: Stop) -> Ending:
        if stop is TOO_MANY_STOPS:
            return too_many_stops(self.record)
        if stop.outcome != "failed":
            return stopped(stop, 128 + (self._signal or signal.SIGTERM))
        assert stop.error
        if not self.record.attempts:
            raise TurnwardError.of(stop.error)
        return Ending("cancelled", stop.error.message, REFUSED)

    def _without_a_winner(self) -> Ending:
        attempts = self._flow.attempts if self._flow else []
        not_started = [attempt.could_not_start for attempt in attempts if attempt.could_not_start]
        if len(not_started) == len(attempts):
            return not_started[0]._replace(reason=f"{not_started[0].reason} {NOT_COPIED}")
        if all(attempt.record.outcome == "unguarded" for attempt in attempts):
            return failing("unguarded", "No request came through.")
        return failing("checks_failed", self._why_none or "No attempt passed.")
