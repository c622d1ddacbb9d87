"""Answers many rows at once, and reports or saves them in order. A bad row fails alone."""

import dataclasses
import hashlib
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.kernel.turn import CANCELLED
from turnward.protocol.commands import Opening
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Ended
from turnward.protocol.runs import FAILING_STATUS
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.amounts import cost
from turnward.runtime.doors.cli.batches.output import Answered, OutputFile
from turnward.runtime.doors.cli.batches.rows import Row, Rows
from turnward.runtime.doors.cli.batches.streak import FailureStreak
from turnward.runtime.doors.cli.batches.terms import Terms, digest_of
from turnward.runtime.doors.cli.input import id_in
from turnward.runtime.doors.cli.progress import progress_bar
from turnward.runtime.doors.cli.shell import Shell, counted, print_json, spent, warn
from turnward.runtime.doors.python.api import TurnHandle
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.flows.live import Caller
from turnward.runtime.flows.live_batch import BatchRow, LiveBatch


def add_batch_flags(parser: ArgumentParser, *, tables: bool = False) -> None:
    add = parser.add_argument_group("batches").add_argument
    add("--jobs", type=int, default=8, help="rows in flight at once (default: 8)")
    add("--output", type=Path, metavar="FILE", help="save each row there as soon as it is done")
    add("--resume", action="store_true", help="reuse what --output has, if it was made in the same way")
    add(
        "--max-cost", type=cost, metavar="5", help="end the batch there, in dollars or the setting `currency`"
    )
    if tables:
        add("--encoding", help="of the input, if it is neither UTF-8 nor UTF-16, such as cp1252")


def refuse_batch_flags(args: Namespace) -> None:
    if args.output or args.resume:
        raise TurnwardError("bad_input", "--output and --resume are for a batch: add --jsonl.")
    if args.max_cost or getattr(args, "encoding", None):
        raise TurnwardError("bad_input", "--max-cost and --encoding are for a batch: add --jsonl.")


class RowRuntime(Runtime):
    """The runtime as one row has it. Its turns stop with the batch, and count towards its totals."""

    def __init__(self, node: Node, row: BatchRow) -> None:
        super().__init__(node)
        self._row = row

    async def carry_out(self, command: Opening) -> Ended:
        async with self._open(command, Caller(trusted=True)) as turn:
            return await turn.result()

    @asynccontextmanager
    async def _open(self, command: Opening, caller: Caller) -> AsyncIterator[TurnHandle]:
        turn = None
        try:
            async with super()._open(command, dataclasses.replace(caller, batch_row=self._row)) as turn:
                yield turn
        finally:
            if turn and turn.ended:
                self._row.batch.note(turn.ended.usage)


@dataclass(eq=False)
class _Pending:
    row: Row
    key: str
    earlier: Answered | None
    is_new: bool
    """Something must be bought for it."""
    done: trio.Event = field(default_factory=trio.Event)
    answered: Answered | None = None


class RowBatch(ABC):
    """One run of a batch. A subclass says what a row's answer is, and what shapes it."""

    def __init__(self, shell: Shell, node: Node) -> None:
        self.shell = shell
        self.node = node
        self.live = LiveBatch(node.upstream, shell.args.max_cost)
        self.terms = Terms(node.settings, is_local=bool(shell.args.local))
        self.output_path: Path | None = shell.args.output
        self.jobs: int = max(1, min(shell.args.jobs, node.settings.limits.turns))
        self.rows = Counter[str]()
        """How many were `done`, `reused`, `failed` and `stopped`."""
        self._output: OutputFile | None = None
        self._saves = True
        self._copies = Counter[str]()
        self._said: set[str] = set()
        self._running: set[_Pending] = set()
        self._new_rows_ended = 0
        self._ended_at_line: int | None = None
        """The line whose failure ended the batch."""
        self._a_row_has_ended = trio.lowlevel.ParkingLot()
        self._streak = FailureStreak()
        self._total: int | None = None

    @abstractmethod
    def key_of(self, row: Row) -> tuple[object, object]:
        """What the row asks, and the terms on which it is answered."""

    @abstractmethod
    async def answer(self, row: Row, earlier: Answered | None) -> Answered:
        """`earlier` is what the output file has under the same key."""

    def is_final(self, earlier: Answered) -> bool:
        """Whether a saved row stands as it is."""
        return earlier.ok

    def is_paid_for(self, earlier: Answered) -> bool:
        """Whether a saved row has all that this run needs."""
        return earlier.ok

    def report(self, answered: Answered) -> None:
        if not self.output_path:
            print_json(answered.output)

    def runtime_for(self, row: Row) -> RowRuntime:
        return RowRuntime(self.node, BatchRow(self.live, row.data))

    def note_trouble(self, row: Row, failure: Failure | None, what: str = "") -> None:
        """Call it once for each row, with what went wrong in it if anything did."""
        if self.live.work.stopped:  # That is said once, at the end.
            return
        if not failure:
            self._streak.note_a_success()
            return
        warn(f"line {row.number}: {what}{failure.message}")
        if self._streak.ends_the_batch(row, failure):
            self._ended_at_line = row.number
            self.live.work.stop(Stop.of(failure))

    def refused(self, row: Row, failure: Failure) -> Answered:
        self.note_trouble(row, failure)
        return Answered({"id": id_in(row.data), "line": row.number, "error": failure.brief()}, False)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warn(text)

    async def run(self, rows: Rows) -> int:
        """Answer and report each row, and return the exit status."""
        args = self.shell.args
        if args.resume and not args.output:
            raise TurnwardError("bad_input", "--resume needs --output FILE.")
        self._total = rows.total
        self.shell.on_signal = partial(self.live.work.stop, CANCELLED)
        with ExitStack() as stack:
            if self.output_path:
                self._output = OutputFile(self.output_path, resume=args.resume)
                stack.callback(self._output.close)
                self._saves = not (args.dry_run and self._output.had_rows)  # It then counts what is left.
            keys = await self._answer_all(rows, stack.enter_context(progress_bar(args.command, rows.total)))
            if self._output and self._saves and (replaced := self._output.put_in_order(keys)):
                warn(f"{counted(replaced, 'earlier row')} went to {self._output.replaced_path}.")
        return self._status()

    def totals(self) -> str:
        rows = self.rows.copy()
        if self.live.work.stopped and self._total:
            rows["not begun"] = max(0, self._total - rows.total())
        kinds = ("done", "reused", "failed", "stopped", "not begun")
        counts = ", ".join(f"{rows[how]} {how}" for how in kinds if rows[how])
        at_most = ""
        if self.shell.args.dry_run:
            at_most = "At most "
            counts = counts.replace("done", "to do")
        return f"{counted(rows.total(), 'row')}: {counts or 'none done'}. {at_most}{self.spending()}."

    def spending(self) -> str:
        left_out = ", without the models that have no price" if self.live.is_partly_priced else ""
        return spent(self.live.spent, self.node.settings.currency) + left_out

    def _status(self) -> int:
        stop = self.live.work.stopped
        if not stop and (failure := self.live.budget.left_unpriced()):
            stop = Stop.of(failure)
        if not stop:
            return 1 if self.rows["failed"] else 0
        going_on = f" To go on, pass --output {self.output_path} --resume." if self.output_path else ""
        why = stop.error.message.rstrip(". ") if stop.error else "It was interrupted"
        warn(f"the batch ended early. {why}.{going_on}")
        if self.shell.signal:
            return 128 + self.shell.signal
        return FAILING_STATUS["over_budget"] if stop.outcome == "over_budget" else 1

    async def _answer_all(self, rows: Rows, advance: Callable[[], None]) -> list[str]:
        keys = []
        send, receive = trio.open_memory_channel[_Pending](8 * self.jobs)  # Rows may finish this far ahead.
        async with background() as nursery:
            nursery.start_soon(self._read, rows, nursery, send)
            async for pending in receive:
                await pending.done.wait()
                assert pending.answered
                self.report(pending.answered)
                if self._output:
                    keys.append(pending.key)
                if pending.answered.ok or not self.live.work.stopped:
                    advance()
        return keys

    async def _read(self, rows: Rows, nursery: trio.Nursery, send: trio.MemorySendChannel[_Pending]) -> None:
        with send:
            while pending := await self._next_row_with_room(rows):
                self._running.add(pending)
                nursery.start_soon(self._work, pending)
                await send.send(pending)

    async def _next_row_with_room(self, rows: Rows) -> _Pending | None:
        """None at the end of the input, and once the batch has been stopped."""
        with trio.CancelScope() as scope, self.live.work.linked(scope):
            if row := await rows.next():
                key = self._key_in_the_output(row)
                earlier = self._output.earlier(key) if self._output else None
                pending = _Pending(row, key, earlier, is_new=not (earlier and self.is_paid_for(earlier)))
                while len(self._running) >= self.jobs or (pending.is_new and not self._can_pay_for_another()):
                    await self._a_row_has_ended.park()
                return None if self.live.work.stopped else pending
        return None

    def _can_pay_for_another(self) -> bool:
        """Under --max-cost, only as many rows run as it should finish. Or it would go on halves of rows."""
        buying = len([pending for pending in self._running if pending.is_new])
        if not (buying and self.live.budgets):
            return True
        budget = self.live.budget
        if not (self._new_rows_ended and self.live.spent.calls):
            return False
        return (buying + 1) * budget.used.cost / self._new_rows_ended <= budget.most.cost - budget.used.cost

    async def _work(self, pending: _Pending) -> None:
        earlier = pending.earlier
        if earlier and self.is_final(earlier):
            line = {"line": pending.row.number} if "line" in earlier.output else {}
            pending.answered = Answered(earlier.output | line, True)
            self.rows["reused"] += 1
        else:
            if earlier and not (earlier.ok or earlier.output.get("unfinished")):
                self._streak.failed_before.add(pending.row.number)
            if self._output and not earlier and self._output.has_other_terms_for(pending.key):
                self.say_once("some saved rows were made with other settings or files, and are done again.")
            pending.answered = await self._answer_or_refuse(pending.row, earlier)
        if self._output and self._saves:
            await self._output.add(pending.key, pending.answered)
        pending.done.set()
        if pending.is_new:
            self._new_rows_ended += 1
        self._running.remove(pending)
        self._a_row_has_ended.unpark()

    async def _answer_or_refuse(self, row: Row, earlier: Answered | None) -> Answered:
        try:
            answered = await self.answer(row, earlier)
        except TurnwardError as error:
            answered = self.refused(row, error.failure)
        if answered.ok or not self.live.work.stopped or row.number == self._ended_at_line:
            self.rows["done" if answered.ok else "failed"] += 1
            return answered
        self.rows["stopped"] += 1
        return Answered(answered.output | {"unfinished": True}, False)

    def _key_in_the_output(self, row: Row) -> str:
        """Rows are known by their content, so lines may be added or moved."""
        if not self._output:
            return ""
        try:
            asked, terms = self.key_of(row)
        except TurnwardError:  # It will fail, and say why.
            asked = row.data
            terms = None
        args = self.shell.args
        is_a_placeholder = args.dry_run and self._saves
        key = self._numbered(f"{digest_of((args.command, asked))}-{digest_of((terms, is_a_placeholder))}")
        released = self._numbered(_key_without_terms(args.command, row))
        if not self._output.earlier(key) and (earlier := self._output.earlier(released)) and earlier.ok:
            self.say_once("some saved rows do not record the settings that made them, and are reused.")
            return released
        return key

    def _numbered(self, key: str) -> str:
        self._copies[key] += 1
        return f"{key}-{self._copies[key]}"


def _key_without_terms(command: str, row: Row) -> str:
    """The key in an output file of the first format, which users may still have."""
    return hashlib.sha256(repr((command, False, None)).encode() + row.data).hexdigest()[:20]


async def print_batch(batch: RowBatch, rows: Rows) -> int:
    """Answer each row, to standard output or to `--output`, and end with the totals."""
    status = await batch.run(rows)
    warn(batch.totals())
    return status
