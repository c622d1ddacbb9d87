"""Reads a command's input, from a file or a pipe, without blocking the event loop."""

import os
import re
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import trio

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.shell import warn

MAX_INPUT_BYTES = 64 * 2**20
_READ_BYTES = 2**20
_LOG_LINE = re.compile(rb'\{"(?:type|parentUuid|timestamp|ordinal)"')
_BOM = b"\xef\xbb\xbf"


class Input:
    """A file, or standard input, to be read whole or by lines."""

    def __init__(self, name: str | None) -> None:
        try:
            # Not sys.stdin: Python aborts at exit if an abandoned thread holds that object's lock.
            source: Any = sys.stdin.fileno() if name in (None, "-") else name
            self._file = open(source, "rb", buffering=0, closefd=source is name)  # noqa: SIM115
        except OSError as error:
            raise TurnwardError("bad_input", f"Cannot read {name}: {error.strerror}.") from None
        self.name = None if name == "-" else name
        """None for standard input."""
        self._held = bytearray()
        self.line_number = 0
        self.on_read: Callable[[int], None] = lambda size: None
        """Is told the size of each read."""

    def close(self) -> None:
        self._file.close()

    @property
    def size(self) -> int | None:
        """In bytes, if it is a plain file."""
        status = os.fstat(self._file.fileno())
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def count_rows(self) -> int | None:
        """How many lines of a plain file are not blank. Call it before anything is read."""
        if self.size is None:
            return None
        start = self._file.tell()
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            count = sum(1 for line in lines if not line.isspace())
        self._file.seek(start)
        return count

    async def some(self) -> bytes:
        """Whatever has arrived. Empty at the end."""
        data = bytes(self._held) or await self._read()
        self._held.clear()
        return data

    async def head(self) -> bytes:
        """Its beginning, which is left to be read again. Of a log, that is at least one whole line."""
        self._hold(data := await self._read())
        is_worth_waiting = self.size or _LOG_LINE.match(data)
        while data and is_worth_waiting and b"\n" not in data and len(self._held) < MAX_INPUT_BYTES // 2:
            self._hold(data := await self._read())
        return bytes(self._held).removeprefix(_BOM)

    async def start(self) -> bytes:
        """Its first bytes, in whatever encoding. They are left to be read again."""
        self._held += await self._read()
        return bytes(self._held)

    async def raw(self) -> bytes:
        """All of it, in whatever encoding."""
        while data := await self._read():
            self._held += data
            self._require_room()
        return bytes(self._held)

    async def _read(self) -> bytes:
        data = await trio.to_thread.run_sync(self._file.read, _READ_BYTES, abandon_on_cancel=True)
        self.on_read(len(data))
        return data

    async def whole(self) -> bytes:
        while data := await self._read():
            self._hold(data)
        return bytes(self._held).removeprefix(_BOM)

    async def line(self) -> bytes | None:
        """The next line that is not blank, or None at the end."""
        searched = 0
        while True:
            end = self._held.find(b"\n", searched) + 1
            if not end:
                searched = len(self._held)
                if data := await self._read():
                    self._hold(data)
                    continue
                end = len(self._held)
                if not end:
                    return None
            line = bytes(self._held[:end]).removeprefix(_BOM).strip()
            searched = 0
            del self._held[:end]
            self.line_number += 1
            if line:
                return line

    async def row(self) -> bytes | None:
        """The next line of a file that should hold one JSON object on each."""
        first = not self.line_number
        line = await self.line()
        if first and line:
            refuse_an_array(line)
        return line

    def _hold(self, data: bytes) -> None:
        self._held += data
        self._require_room()
        if self._held.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise TurnwardError("bad_input", "The input is UTF-16. Save it as UTF-8.")

    def _require_room(self) -> None:
        if len(self._held) > MAX_INPUT_BYTES:
            raise TurnwardError("too_large", f"One input is over {MAX_INPUT_BYTES // 2**20} MiB.")


def refuse_an_array(first_line: bytes) -> None:
    if first_line.startswith(b"["):
        message = "The input is a JSON array, and a batch takes one object a line. `jq -c '.[]'` converts it."
        raise TurnwardError("bad_input", message)


def id_in(line: bytes) -> object:
    """The one field that is read of a row that was refused."""
    with suppress(TurnwardError):
        fields = codec.decode(line, dict[str, msgspec.Raw])
        ids = [value for name, value in fields.items() if name.strip().lower() == "id"]
        return codec.decode(ids[0], Any) if ids else None
    return None


def refused_line(line: bytes, number: int, error: TurnwardError) -> dict[str, Any]:
    warn(f"line {number}: {error}")
    return {"id": id_in(line), "line": number, "error": error.failure.brief()}
