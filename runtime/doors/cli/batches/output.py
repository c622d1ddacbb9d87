"""A batch's output file. A row is on disk as soon as it is done, so a killed run can go on."""

import codecs
import fcntl
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import trio
from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque


class Answered(NamedTuple):
    """What is printed for one row, and whether it succeeded."""

    output: Opaque
    ok: bool


class _Mark(Struct):
    row: str
    """Its key: a digest of the row, one of its terms, and which copy of the row it is."""
    ok: bool
    partial: bool = False
    """It failed, but holds something that was paid for."""
    id: Any = None
    line: Any = None

    @property
    def signs(self) -> set[str]:
        """A later row that shares one of these is this row, edited or done on other terms."""
        name = f"line {self.line}" if self.id is None else f"id {self.id!r}"
        return {self.row.partition("-")[0], name} - {"line None"}


class _Saved(NamedTuple):
    mark: _Mark
    file: BinaryIO
    place: int

    def line(self) -> bytes:
        self.file.seek(self.place)
        return self.file.readline().removeprefix(codecs.BOM_UTF8)


class OutputFile:
    """Only each row's place is kept in memory. A row that another replaces moves to a file beside it."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path = path
        self.replaced_path = path.with_name(f"{path.name}.replaced")
        self._rows: dict[str, _Saved] = {}
        self._replaced: dict[str, _Saved] = {}
        with ExitStack() as stack, self._writing():
            self._file = stack.enter_context(path.open("a+b"))
            self._lock(resume)
            self._rows = _rows_in(self._file, path)
            if resume and self.replaced_path.is_file():
                earlier = stack.enter_context(self.replaced_path.open("a+b"))
                self._replaced = _rows_in(earlier, self.replaced_path)
            self._files = stack.pop_all()
        self.had_rows = bool(self._rows)
        self._done_contents = {key.partition("-")[0] for key, saved in self._rows.items() if saved.mark.ok}

    def earlier(self, key: str) -> Answered | None:
        """What an earlier run made of this row."""
        found = [saved for rows in (self._rows, self._replaced) if (saved := rows.get(key))]
        saved = max(found, key=lambda one: one.mark.ok, default=None)
        return Answered(codec.decode(saved.line(), Opaque), saved.mark.ok) if saved else None

    def has_other_terms_for(self, key: str) -> bool:
        """Whether the row was done, but not as it is now asked for."""
        return key.partition("-")[0] in self._done_contents

    async def add(self, key: str, answered: Answered) -> None:
        line = msgspec.json.encode(answered.output | {"row": key, "ok": answered.ok}) + b"\n"
        if key in self._rows and self._rows[key].line() == line:
            return
        with self._writing():
            place = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
            self._rows[key] = _Saved(codec.decode(line, _Mark), self._file, place)
            await trio.to_thread.run_sync(os.fsync, self._file.fileno())

    def put_in_order(self, keys: Sequence[str]) -> int:
        """Leave one row for each of `keys`, and say how many were replaced.

        What else was paid for stays, at the end, even if its line is no longer in the input.
        """
        current = {key: self._rows[key] for key in keys}
        signs = {sign for saved in current.values() for sign in saved.mark.signs}
        others = [saved for key, saved in self._rows.items() if key not in current]
        paid_for = [saved for saved in others if saved.mark.ok or saved.mark.partial]
        replaced = [saved for saved in paid_for if saved.mark.signs & signs]
        kept = [saved for saved in paid_for if not saved.mark.signs & signs]
        ordered = self.path.resolve().with_name(f"{self.path.name}.ordering")
        with self._writing():
            if replaced:
                self._write(self.replaced_path, "ab", replaced)
            self._write(ordered, "wb", [*current.values(), *kept])
            ordered.replace(self.path.resolve())
        return len(replaced)

    def close(self) -> None:
        with suppress(OSError):  # `add` has reported it.
            self._files.close()

    def _write(self, path: Path, mode: str, rows: Iterable[_Saved]) -> None:
        with path.open(mode) as file:
            path.chmod(self.path.stat().st_mode)
            file.writelines(saved.line() for saved in rows)
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TurnwardError(
                "bad_input", f"Cannot write {error.filename or self.path}: {error.strerror}."
            ) from None

    def _lock(self, resume: bool) -> None:
        if not self.path.is_file():
            raise TurnwardError("bad_input", f"{self.path} is not a plain file.")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TurnwardError("busy", f"Another run is writing {self.path}.") from None
        if self._file.tell() and not resume:
            raise TurnwardError("bad_input", f"{self.path} is not empty. Pass --resume to go on with it.")


def _rows_in(file: BinaryIO, path: Path) -> dict[str, _Saved]:
    rows = {}
    place = file.seek(0)
    for number, line in enumerate(iter(file.readline, b""), 1):
        try:
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                mark = codec.decode(text, _Mark)
                rows[mark.row] = _Saved(mark, file, place)
        except TurnwardError:
            if line.endswith(b"\n") or not line.startswith(b"{"):
                raise TurnwardError(
                    "bad_input", f"Line {number} of {path} is not a row that turnward wrote."
                ) from None
            file.truncate(place)  # The run was killed as it wrote this.
            break
        if not line.endswith(b"\n"):
            file.write(b"\n")
            file.flush()
        place += len(line)
    return rows
