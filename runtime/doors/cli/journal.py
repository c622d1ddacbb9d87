"""A batch's output file. A row is on disk as soon as it is done, so a killed run can go on."""

import codecs
import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.conversation import Opaque
from turnward.protocol.errors import TurnwardError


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
