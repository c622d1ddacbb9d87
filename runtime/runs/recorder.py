"""Keeps a run's record current, in memory and on disk. No turn waits for it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from turnward.actors.turn.budget import Bill
from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.records import TurnSummary, not_recovered_after_all
from turnward.protocol.runs import CheckResult, ModelSpend, RunRecord
from turnward.runtime.runs.agents.claude_code import variables_of_the_project
from turnward.runtime.runs.ways import CannotGuard
from turnward.runtime.settings.secrets import KnownSecrets
from turnward.runtime.settings.sources import dotenv_as_written
from turnward.runtime.state.runs import RunRecords, as_json, replace_file

MAX_HITS = 200
MAX_MODELS = 100
MAX_WARNINGS = 100
"""Past this, those of turns are left out. The others are as few as the settings."""
UNIT_CHARS = 300
OUTPUT_CHARS = 4_000
OTHER_MODELS = "(other models)"
PAUSE_SECONDS = 0.05
"""Between two writes, so that a burst of changes shares one."""
HEARTBEAT_SECONDS = 60.0
"""So that the record of a run that is killed shows how long it lasted."""
DISK_SECONDS = 10.0
_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/")
"""One of these may lead to a file, which is then the shell's and must not be replaced."""


class ReportFile:
    """A copy of the record, where the user wants one."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        is_a_descriptor = str(self.path).startswith(_DESCRIPTORS)
        self.is_a_stream = is_a_descriptor or self.path.is_char_device() or self.path.is_fifo()
        """It can be written only once, so that is at the end."""

    def write(self, data: bytes) -> None:
        if self.is_a_stream:
            with self.path.open("ab") as stream:
                stream.write(data)
            return
        path = Path(os.path.realpath(self.path))
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, data, 0o666)


class Recorder:
    """Whatever text it is given, it keeps without the secrets that it knows of."""

    def __init__(
        self,
        record: RunRecord,
        records: RunRecords,
        report: ReportFile | None,
        secrets: KnownSecrets,
        ttl: int,
    ) -> None:
        self.record = record
        self.is_stored = False
        self._records = records
        self._report = report
        self._secrets = secrets
        self._ttl = ttl
        self._changed = trio.Event()
        # An abandoned write keeps its thread, so no later one overtakes it, and the other file goes on.
        self._records_thread = trio.CapacityLimiter(1)
        self._reports_thread = trio.CapacityLimiter(1)

    @property
    def folder(self) -> Path:
        """The run's own, which goes when its record does."""
        return self._records.folder / self.record.id

    def note_the_keys_in(self, *folders: Path) -> None:
        """Those in `.env` and in an agent's own settings."""
        for folder in folders:
            for read in (dotenv_as_written, variables_of_the_project):
                with suppress(TurnwardError, CannotGuard):  # If a file cannot be read, neither can its keys.
                    self._secrets.note_variables(read(folder))

    def safe(self, text: str) -> str:
        return encodable(self._secrets.redacted(text))

    def warn(self, warning: str) -> None:
        warnings = self.record.warnings
        warning = self.safe(warning)
        if warning not in warnings:
            warnings.append(warning)
            self._changed.set()

    def note_bill(self, bill: Bill) -> None:
        record = self.record
        record.requests += bill.spend.calls
        bill.add_to(record.usage)
        has_room = bill.model in record.models or len(record.models) < MAX_MODELS
        model = record.models.setdefault(bill.model if has_room else OTHER_MODELS, ModelSpend())
        model.add(bill.spend)
        model.priced_by = bill.source or model.priced_by
        self._changed.set()

    def note_a_start(self) -> None:
        self.record.turns += 1
        self._changed.set()

    def note_turn(self, turn: TurnSummary) -> None:
        record = self.record
        if turn.kind == "forward":
            self._count(turn)
        for hit in turn.hits:
            record.loops[hit.rule] = record.loops.get(hit.rule, 0) + 1
            kept = self._secrets.redacted_hit(hit)
            kept.unit = kept.unit[:UNIT_CHARS]
            corrected = {one.id: one for one in not_recovered_after_all(record.hits, kept)}
            earlier = [corrected.get(one.id, one) for one in record.hits]
            record.hits = [*earlier, kept][-MAX_HITS:]
        for warning in turn.warnings:
            self.warn(warning if len(record.warnings) < MAX_WARNINGS else "Further warnings are left out.")
        self._changed.set()

    def _count(self, turn: TurnSummary) -> None:
        """One of a command's own requests."""
        record = self.record
        if turn.outcome in ("over_budget", "cancelled") and not turn.billed.calls:
            record.unsent += 1
        if turn.outcome == "guarded":
            record.stops += 1
        if turn.outcome == "failed" and turn.error:
            record.errors[turn.error] = record.errors.get(turn.error, 0) + 1

    def note_check(self, checks: list[CheckResult], check: CheckResult) -> None:
        """Add it to one of the record's lists."""
        output = self.safe(check.output)[-OUTPUT_CHARS:]
        checks.append(replace(check, command=self.safe(check.command), output=output))
        self._changed.set()

    def note_a_change(self) -> None:
        self._changed.set()

    async def begin(self) -> None:
        """The first write. A report that cannot be written is refused before anything is spent."""
        if fault := await self._update_the_report():
            raise TurnwardError("bad_input", fault)
        await self._store()

    async def keep_writing(self) -> None:
        """Only the last write's failure is told of, since that is the one that stands."""
        while True:
            with trio.move_on_after(HEARTBEAT_SECONDS):
                await self._changed.wait()
            self._changed = trio.Event()
            await self._store()
            await self._update_the_report()
            await trio.sleep(PAUSE_SECONDS)

    async def sweep(self) -> None:
        await trio.to_thread.run_sync(self._records.sweep, abandon_on_cancel=True)

    async def finish(self) -> None:
        """The record goes first, since a report may wait for a reader."""
        if fault := await self._store():
            self.warn(f"The run's record could not be kept in {self._records.folder}: {fault}.")
        if self._report and (fault := await self._write_the_report(self._report)):
            self.warn(fault)
            await self._store()
        self._records.release(self.record.id)

    async def _update_the_report(self) -> str | None:
        if not self._report or self._report.is_a_stream:
            return None
        return await self._write_the_report(self._report)

    async def _write_the_report(self, report: ReportFile) -> str | None:
        fault = await self._fault_in(report.write, self._reports_thread)
        return fault and f"Cannot write the report {report.path}: {fault}."

    async def _store(self) -> str | None:
        fault = await self._fault_in(partial(self._records.write, self.record.id), self._records_thread)
        self.is_stored = not fault
        return fault

    async def _fault_in(self, write: Callable[[bytes], None], thread: trio.CapacityLimiter) -> str | None:
        self.record.updated = time.time()
        self.record.kept_until = self.record.updated + self._ttl
        data = as_json(self.record)
        with trio.move_on_after(DISK_SECONDS):
            try:
                await trio.to_thread.run_sync(write, data, limiter=thread, abandon_on_cancel=True)
            except OSError as error:
                return error.strerror or type(error).__name__
            return None
        return f"the write took over {DISK_SECONDS:g} s"
