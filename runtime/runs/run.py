"""What every run has, with attempts or without: limits, a record, and one outcome.

A run is to an agent what a turn is to a reply. When it stops, its turns stop at once, and then its processes.
"""

import os
import secrets
import shutil
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.records import Notice, TurnSummary
from turnward.protocol.runs import RunLimits, RunRecord
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.core.services import Admin, Turns
from turnward.runtime.flows.live_run import LiveRun
from turnward.runtime.runs.outcome import (
    TOO_MANY_STOPS,
    Ending,
    by_a_signal,
    out_of_time,
)
from turnward.runtime.runs.recorder import Recorder, ReportFile
from turnward.runtime.settings.sources import default_home
from turnward.runtime.state.runs import RunRecords

REFUSED = 2
FOR_THE_COMMAND_ALONE = (signal.SIGUSR1, signal.SIGUSR2)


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


class Run(ABC):
    """A subclass does the work, within `live.whole`, and says how it ended."""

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
        """Set when a command is running."""
        self._signal: int | None = None
        """The one that stopped it."""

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

    async def _see_through(self, work: Callable[[], Awaitable[None]]) -> None:
        """When this returns, none of the run's turns or processes is left, and its record has an outcome."""
        async with background() as nursery:
            nursery.start_soon(self._stop_at_the_deadline)
            await self.live.whole.run(work)
        if unpriced := self.live.budget.left_unpriced():
            self.recorder.warn(unpriced.message)
        self._note_the_end(self._ending())

    @abstractmethod
    def _ending(self) -> Ending:
        """Once its work has unwound."""

    def _note_the_end(self, ending: Ending) -> None:
        """The first ending stands."""
        if self.record.outcome:
            return
        self.record.outcome = ending.outcome
        self.record.reason = self.recorder.safe(ending.reason)
        self.record.exit_status = ending.status
        self.record.ended = time.time()

    def take_signal(self, number: int) -> None:
        if number in FOR_THE_COMMAND_ALONE:
            self.pass_on(number)
        else:
            self._signal = self._signal or number
            self.live.whole.stop(by_a_signal(number))

    @abstractmethod
    def pass_on(self, number: int) -> None:
        """Send a signal to whichever commands are running."""

    def _note_a_start(self) -> None:
        self.recorder.note_a_start()

    def _note(self, notice: Notice, turn: TurnSummary | None) -> None:
        """As an observer."""
        key = TurnKey(SessionKey(notice.tenant, notice.session or ""), notice.turn or "")
        part = self.live.part_that_sent(key)
        if part and notice.kind == "started":
            self._note_a_start()
        if not turn or turn.run != self.record.id or turn.dry_run:
            return
        if part:
            part.note_ending(turn)
        self.record.told_to_finish = any(part.was_told_to_finish for part in self.live.parts)
        self.recorder.note_turn(turn)
        if self.record.stops == self._order.limits.stops:
            self.live.work.stop(TOO_MANY_STOPS)

    async def _stop_at_the_deadline(self) -> None:
        await trio.sleep_until(self.live.deadline)
        if not self._is_settled():
            self.live.whole.stop(out_of_time(self._order.limits.seconds or 0))

    def _is_settled(self) -> bool:
        """Whether all that is left is to tidy up, which the limit on time does not cut short."""
        return False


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
