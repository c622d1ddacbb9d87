"""Carries out a run: the command, then its checks, then its one outcome.

A run is to an agent what a turn is to a reply. When it stops, its turns stop at once, and then its processes.
"""

import os
import secrets
import shutil
import signal
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.records import Notice, TurnSummary
from turnward.protocol.runs import RunLimits, RunRecord
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.core.services import Admin, Turns
from turnward.runtime.flows.live_run import LiveRun
from turnward.runtime.processes import terminal
from turnward.runtime.processes.foreground import ForegroundCommand, open_in_foreground
from turnward.runtime.runs.checks import run_check
from turnward.runtime.runs.outcome import (
    COMMAND_ENDED,
    TOO_MANY_STOPS,
    Ending,
    Facts,
    by_a_signal,
    cannot_start,
    ending_of,
    out_of_time,
)
from turnward.runtime.runs.recorder import Recorder, ReportFile
from turnward.runtime.settings.sources import default_home
from turnward.runtime.state.runs import RunRecords

REFUSED = 2
_FOR_THE_COMMAND_ALONE = (signal.SIGUSR1, signal.SIGUSR2)
_ON_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


@dataclass(frozen=True)
class RunOrder:
    """What is asked of a run."""

    program: str
    """The first word of its command."""
    name: str | None = None
    limits: RunLimits = field(default_factory=RunLimits)
    strict: bool = False
    checks: Sequence[str] = ()
    check_timeout_ms: int | None = None
    report: Path | None = None


class Run:
    """Its door gives it a command whose requests come back, as turns that belong to `live`."""

    def __init__(self, order: RunOrder, turns: Turns, admin: Admin) -> None:
        settings = admin.settings()
        self._order = order
        self._turns = turns
        self._admin = admin
        self._grace = settings.limits.grace_ms / 1000
        self.recorder = Recorder(
            _new_record(order, settings.currency, guarded=settings.guard.enabled),
            RunRecords(settings.home or str(default_home())),
            ReportFile(order.report) if order.report else None,
            admin.secrets,
            settings.records_ttl_s,
        )
        self.record = self.recorder.record
        self.live = LiveRun(self.record.id, order.limits, self.recorder.note_bill)
        self.has_started = trio.Event()
        """Set when the command is running."""
        self._command: ForegroundCommand | None = None
        self._could_not_start: Ending | None = None
        self._signal: int | None = None
        self._interrupted_by: int | None = None
        """A signal that the command was left to deal with. It counts until the command asks for more."""

    @asynccontextmanager
    async def on_record(self) -> AsyncIterator[None]:
        """The block in which it is carried out. However that ends, the record and `notify` are told."""
        await self.recorder.begin()
        self._admin.observers.add(self._note)
        self._turns.runs.add(self.live)
        try:
            async with background() as nursery:
                nursery.start_soon(self.recorder.keep_writing)
                nursery.start_soon(self.recorder.sweep)
                yield
        except TurnwardError as error:
            self._note_the_end(Ending("cancelled", str(error), REFUSED))
            raise
        finally:
            self._turns.runs.discard(self.live)
            self._note_the_end(Ending("cancelled", "turnward could not carry it out.", 1))
            with trio.CancelScope(shield=True):  # Its writes are bounded.
                await self.recorder.finish()
            if self.record.outcome != "finished":
                self._admin.notifier.tell_of_a_run(self.record)

    async def carry_out(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """When this returns, none of the run's turns or processes is left, and its record has an outcome."""
        async with background() as nursery:
            nursery.start_soon(self._stop_at_the_deadline)
            await self.live.whole.run(partial(self._work_and_check, command, environment))
        if unpriced := self.live.budget.left_unpriced():
            self.recorder.warn(unpriced.message)
        self._note_the_end(self._could_not_start or ending_of(self._facts()))

    def _note_the_end(self, ending: Ending) -> None:
        """The first ending stands."""
        if self.record.outcome:
            return
        self.record.outcome = ending.outcome
        self.record.reason = self.recorder.safe(ending.reason)
        self.record.exit_status = ending.status
        self.record.ended = time.time()

    def take_signal(self, number: int) -> None:
        """SIGTERM ends the run. What any other signal does is the command's choice, while there is one."""
        is_running = self._command is not None and self._command.status is None
        if number in _FOR_THE_COMMAND_ALONE:
            self.pass_on(number)
        elif is_running and number != signal.SIGTERM:
            self._interrupted_by = number
            self.pass_on(number)
        else:
            self._signal = self._signal or number
            self.live.whole.stop(by_a_signal(number))

    def pass_on(self, number: int) -> None:
        has_it_already = number in _ON_THE_KEYBOARD and terminal.is_ours()
        if self._command and not has_it_already:
            self._command.send_signal(number)

    def _note(self, notice: Notice, turn: TurnSummary | None) -> None:
        """As an observer."""
        key = TurnKey(SessionKey(notice.tenant, notice.session or ""), notice.turn or "")
        if notice.kind == "started" and self.live.has_taken_in(key):
            self._interrupted_by = None
            self.recorder.note_a_start()
        if not turn or turn.run != self.record.id or turn.dry_run:
            return
        self.live.note_ending(turn)
        self.record.told_to_finish = self.live.was_told_to_finish
        self.recorder.note_turn(turn)
        if self.record.stops == self._order.limits.stops:
            self.live.work.stop(TOO_MANY_STOPS)

    async def _work_and_check(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        await self.live.work.run(partial(self._attend, command, environment))
        with trio.CancelScope(shield=True):  # They are stopped, and their endings are bounded.
            await self._turns.wait_for_those_of(self.live)
        if self._could_not_start or not self._facts().is_for_checks_to_decide:
            return
        for check in self._order.checks:
            await run_check(check, self._order.check_timeout_ms, self.recorder.note_check)

    async def _attend(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            with terminal.restored_if(self._was_ended):
                async with open_in_foreground(command, environment, self._grace) as self._command:
                    self.has_started.set()
                    await self._command.wait()
                    self.live.work.stop(COMMAND_ENDED)
        except OSError as error:
            self._could_not_start = cannot_start(self.record.program, error)
        finally:
            self._note_the_processes()

    def _was_ended(self) -> bool:
        """By us, or by a signal. A wrapper gives that as a status."""
        status = self._command.status if self._command else None
        return self.live.work.stopped is not COMMAND_ENDED or (status or 0) > 128

    def _note_the_processes(self) -> None:
        if not (command := self._command):
            return
        self.record.command_status = command.status
        if command.left_behind:
            self.recorder.warn(f"Processes that the command left running were ended: {command.left_behind}.")
        if command.outlives_us:
            self.recorder.warn("Some of the command's processes could not be killed, and may be running.")

    async def _stop_at_the_deadline(self) -> None:
        await trio.sleep_until(self.live.deadline)
        self.live.whole.stop(out_of_time(self._order.limits.seconds or 0))

    def _facts(self) -> Facts:
        return Facts(
            record=self.record,
            strict=self._order.strict,
            checks_wanted=len(self._order.checks),
            of_the_work=self.live.work.stopped or self.live.whole.stopped or COMMAND_ENDED,
            of_the_whole=self.live.whole.stopped,
            last_reply_stopped=self.live.is_stuck,
            signal=self._signal,
            killed_by=self._command.killed_by if self._command else None,
            interrupted_by=self._interrupted_by,
        )


def _new_record(order: RunOrder, currency: str, *, guarded: bool) -> RunRecord:
    # A whole command that was quoted as one word would hold the prompt.
    program = order.program if shutil.which(order.program) else order.program.partition(" ")[0]
    program = encodable(Path(program).name)
    now = time.time()
    return RunRecord(
        id=secrets.token_hex(5),
        name=encodable(order.name or program),
        program=program,
        folder=encodable(os.getcwd()),
        started=now,
        updated=now,
        kept_until=now,
        limits=order.limits,
        currency=currency,
        guarded=guarded,
    )
