"""An attempt's standard streams: an input that all attempts share, and outputs that are kept."""

import os
import select
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field

import trio
from trio.lowlevel import FdStream

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.runtime.processes.command import Streams

MOST_INPUT_BYTES = 64 * 2**20
MOST_OUTPUT_BYTES = 16 * 2**20
"""Of each stream of each attempt. Past it, the beginning goes."""
DRAIN_SECONDS = 2.0
"""To read what is still in a pipe, which a process that could not be killed may hold open."""
_PIECE = 2**16


class SharedInput:
    """Our standard input, which each attempt reads from its beginning.

    It is read only as far as some attempt wants it, so an input that is never closed holds nothing up.
    """

    def __init__(self) -> None:
        self.so_far = bytearray()
        self._has_ended = os.isatty(0)  # Several cannot share a keyboard.
        self._wanted = trio.Event()
        self._waiting = trio.lowlevel.ParkingLot()

    async def read_as_wanted(self) -> None:
        while not self._has_ended:
            await self._wanted.wait()
            data = await trio.to_thread.run_sync(_read_our_input, abandon_on_cancel=True)
            self.so_far += data
            if len(self.so_far) > MOST_INPUT_BYTES:
                message = (
                    f"Standard input is over {MOST_INPUT_BYTES >> 20} MiB, the most that attempts share."
                )
                raise TurnwardError("too_large", message)
            self._has_ended = not data
            self._wanted = trio.Event()
            self._waiting.unpark_all()

    async def feed(self, pipe: FdStream) -> None:
        sent = 0
        with suppress(trio.BrokenResourceError):
            while piece := await self._piece_at(sent):
                await pipe.send_all(piece)
                sent += len(piece)
        pipe.close()

    async def _piece_at(self, start: int) -> bytes:
        while start == len(self.so_far) and not self._has_ended:
            self._wanted.set()
            await self._waiting.park()
        return bytes(self.so_far[start : start + _PIECE])


def _read_our_input() -> bytes:
    while True:
        try:
            return os.read(0, _PIECE)
        except BlockingIOError:  # Whoever shares it has made it so.
            select.select([0], [], [])
        except OSError:  # It is closed, or cannot be read, as under nohup.
            return b""


@dataclass
class Printed:
    """The end of what a command wrote to one stream."""

    data: bytearray = field(default_factory=bytearray)
    total: int = 0

    @property
    def is_cut(self) -> bool:
        return self.total > MOST_OUTPUT_BYTES

    def add(self, data: bytes | bytearray) -> None:
        self.total += len(data)
        self.data += data
        del self.data[:-MOST_OUTPUT_BYTES]

    def text(self, safe: Callable[[str], str]) -> str:
        return safe(self.data.decode(errors="replace"))


@asynccontextmanager
async def open_streams(given: SharedInput, stdout: Printed, stderr: Printed) -> AsyncIterator[Streams]:
    async with _fed_from(given) as stdin, _heard_in(stdout) as out, _heard_in(stderr) as err:
        yield Streams(stdin, out, err)


@asynccontextmanager
async def _fed_from(given: SharedInput) -> AsyncIterator[int]:
    theirs, ours = os.pipe()
    with ExitStack() as stack:
        stack.callback(os.close, theirs)
        pipe = stack.enter_context(closing(FdStream(ours)))
        async with background() as nursery:
            nursery.start_soon(given.feed, pipe)
            yield theirs


@asynccontextmanager
async def _heard_in(printed: Printed) -> AsyncIterator[int]:
    """It is read to its end even after a cancel, since a command that is being ended may have last words."""
    ours, theirs = os.pipe()
    listening = trio.CancelScope(shield=True)

    async def listen() -> None:
        with listening, closing(FdStream(ours)) as pipe:
            async for data in pipe:
                printed.add(data)

    async with background() as nursery:
        nursery.start_soon(listen)
        try:
            yield theirs
        finally:
            os.close(theirs)
            listening.deadline = trio.current_time() + DRAIN_SECONDS
