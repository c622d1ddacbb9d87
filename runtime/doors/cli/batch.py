"""Answers many rows at once, and reports or saves them in order. A bad row fails alone."""

import codecs
import fcntl
import hashlib
import os
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio
from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.input import Input, refused_line
from turnward.runtime.doors.cli.shell import Shell, print_json, progress_bar


class _Mark(Struct):
    row: str
    ok: bool


class Journal:
    """A batch's output file. A row is on disk as soon as it is done, so a killed run can go on.

    Only each row's place is kept in memory.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self._path = path
        self._places: dict[str, tuple[int, bool]] = {}
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise TurnwardError("bad_input", f"Cannot write {path}: {error.strerror}.") from None
        try:
            self._take(resume)
        except TurnwardError:
            self._file.close()
            raise

    def done(self, key: str) -> Opaque | None:
        """The row that an earlier run finished. One that failed is tried again."""
        place, ok = self._places.get(key, (0, False))
        return codec.decode(self._line(place), Opaque) if ok else None

    async def add(self, key: str, ok: bool, output: Opaque) -> None:
        try:
            self._places[key] = self._file.seek(0, os.SEEK_END), ok
            self._file.write(msgspec.json.encode(output | {"row": key, "ok": ok}) + b"\n")
            self._file.flush()
            await trio.to_thread.run_sync(os.fsync, self._file.fileno())
        except OSError as error:
            raise TurnwardError("bad_input", f"Cannot write {self._path}: {error.strerror}.") from None

    def put_in_order(self, keys: Sequence[str]) -> None:
        """What was paid for stays, at the end, even if its line is no longer in the input."""
        others = (key for key, (_, ok) in self._places.items() if ok)
        ordered = self._path.resolve().with_name(f"{self._path.name}.ordering")
        with ordered.open("wb") as file:
            file.writelines(self._line(self._places[key][0]) for key in dict.fromkeys([*keys, *others]))
            file.flush()
            os.fsync(file.fileno())
        ordered.chmod(self._path.stat().st_mode)
        ordered.replace(self._path.resolve())

    def close(self) -> None:
        with suppress(OSError):  # `add` has reported it.
            self._file.close()

    def _line(self, place: int) -> bytes:
        self._file.seek(place)
        return self._file.readline().removeprefix(codecs.BOM_UTF8)

    def _take(self, resume: bool) -> None:
        if not self._path.is_file():
            raise TurnwardError("bad_input", f"{self._path} is not a plain file.")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TurnwardError("busy", f"Another run is writing {self._path}.") from None
        if self._file.tell() and not resume:
            raise TurnwardError("bad_input", f"{self._path} is not empty. Pass --resume to go on with it.")
        place = self._file.seek(0)
        for number, line in enumerate(iter(self._file.readline, b""), 1):
            try:
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    mark = codec.decode(text, _Mark)
                    self._places[mark.row] = place, mark.ok
            except TurnwardError:
                if line.endswith(b"\n") or not line.startswith(b"{"):
                    message = f"Line {number} of {self._path} is not a row that turnward wrote."
                    raise TurnwardError("bad_input", message) from None
                self._file.truncate(place)  # The run was killed as it wrote this.
                break
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
            place += len(line)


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
