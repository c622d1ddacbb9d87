"""Many rows at once, reported in order. A bad row fails alone."""

import hashlib
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trio

from turnward.protocol.conversation import Opaque
from turnward.protocol.errors import TurnwardError
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.input import Input, refused_line
from turnward.runtime.doors.cli.journal import Journal
from turnward.runtime.doors.cli.progress import progress_bar
from turnward.runtime.doors.cli.shell import Shell, print_json


class Row(NamedTuple):
    """One line of a batch's input."""

    number: int
    data: bytes


class Answered(NamedTuple):
    """What is printed for one row, and whether it succeeded."""

    output: Opaque
    ok: bool


@dataclass
class _Pending:
    row: Row
    key: str
    done: trio.Event = field(default_factory=trio.Event)
    answered: Answered | None = None


def add_batch_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("batches")
    group.add_argument("--jobs", type=int, default=8, help="rows in flight at once (default: 8)")
    group.add_argument(
        "--output", type=Path, metavar="FILE", help="save each row there as soon as it is done"
    )
    group.add_argument("--resume", action="store_true", help="skip the rows that --output already has")


def refuse_batch_flags(args: Namespace) -> None:
    if args.output or args.resume:
        raise TurnwardError("bad_input", "--output and --resume are for a batch: add --jsonl.")


def rows_of(
    source: Input, read: Callable[[], Awaitable[bytes | None]]
) -> Callable[[], Awaitable[Row | None]]:
    async def next_row() -> Row | None:
        data = await read()
        return Row(source.line_number, data) if data else None

    return next_row


@dataclass
class RowBatch:
    """Answers many rows at once, and reports them in order."""

    args: Namespace
    next_row: Callable[[], Awaitable[Row | None]]
    answer: Callable[[Row], Awaitable[Answered]]
    total: int | None = None
    terms: object = None
    """What else decides an answer. A row that was done on other terms is not done."""

    async def run(self, report: Callable[[Answered], None]) -> int:
        """Give each row's answer to `report`, and return the exit status."""
        if self.args.resume and not self.args.output:
            raise TurnwardError("bad_input", "--resume needs --output FILE.")
        failed = False
        keys = []
        # Rows may finish this far ahead of a slow one.
        send, receive = trio.open_memory_channel[_Pending](8 * max(1, self.args.jobs))
        with ExitStack() as stack:
            journal = Journal(self.args.output, self.args.resume) if self.args.output else None
            if journal:
                stack.callback(journal.close)
            advance = stack.enter_context(progress_bar(self.args.command, self.total))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, nursery, send, journal)
                async for pending in receive:
                    await pending.done.wait()
                    assert pending.answered
                    report(pending.answered)
                    if not pending.answered.ok:
                        failed = True
                    if journal:
                        keys.append(pending.key)
                    advance()
            if journal:
                journal.put_in_order(keys)
        return 1 if failed else 0

    async def _read(
        self, nursery: trio.Nursery, send: trio.MemorySendChannel[_Pending], journal: Journal | None
    ) -> None:
        places = trio.Semaphore(max(1, self.args.jobs))
        copies = Counter[str]()
        terms = repr((self.args.command, self.args.dry_run, self.terms)).encode()

        async def work(pending: _Pending) -> None:
            try:
                pending.answered = await self.answer(pending.row)
            except TurnwardError as error:
                pending.answered = Answered(refused_line(pending.row.data, pending.row.number, error), False)
            if journal:
                await journal.add(pending.key, pending.answered.ok, pending.answered.output)
            pending.done.set()
            places.release()

        with send:
            while row := await self.next_row():
                digest = hashlib.sha256(terms + row.data).hexdigest()[:20]  # Lines may be added or moved.
                if journal:
                    copies[digest] += 1
                pending = _Pending(row, f"{digest}-{copies[digest]}")
                if journal and (output := journal.done(pending.key)):
                    pending.answered = Answered(output, True)
                    pending.done.set()
                else:
                    await places.acquire()
                    nursery.start_soon(work, pending)
                await send.send(pending)


async def print_batch(
    shell: Shell,
    node: Node,
    source: Input,
    answer: Callable[[Row], Awaitable[Answered]],
    *,
    arrays: bool = False,
) -> int:
    """Answer each row, to standard output or to `--output`. With `arrays`, a line may be a JSON array."""
    args = shell.args
    args.jobs = min(args.jobs, node.settings.limits.turns)
    read = source.line if arrays else source.row
    batch = RowBatch(args, rows_of(source, read), answer, source.count_rows())
    return await batch.run(lambda answered: None if args.output else print_json(answered.output))
