"""What workers and their hub say, over a socket pair."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

import msgspec
import trio
from msgspec import Struct

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import Failure
from turnward.protocol.settings import Settings

MAX_UNSENT_BYTES = 256 * 2**20


class _Note(Struct, tag=True):
    pass


class Hello(_Note):
    node: str
    settings: Settings


class Ready(_Note):
    pass


class Letter(_Note):
    to: str
    mail: bytes


class Changed(_Note):
    """The store has been written to."""


class Gone(_Note):
    node: str


class Get(_Note):
    id: int
    vault: str
    key: str


class Swap(Get):
    old: bytes | None
    new: bytes | None


class Poll(_Note):
    """A question for every other worker."""

    id: int
    topic: str
    detail: bytes


class Answers(_Note):
    id: int
    values: list[bytes]
    error: Failure | None = None


Note = Hello | Ready | Letter | Changed | Gone | Get | Swap | Poll | Answers


class Pipe:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self._unsent, self._writer = stream, bytearray(), trio.lowlevel.ParkingLot()

    def send(self, note: Note) -> None:
        """It never waits. A peer that has stopped reading is cut off."""
        data = msgspec.msgpack.encode(note)
        if len(self._unsent) > MAX_UNSENT_BYTES:
            self._stream.socket.close()
        else:
            self._unsent += len(data).to_bytes(4) + data
            self._writer.unpark()

    async def run(self, take: Callable[[Note], Awaitable[None]]) -> None:
        """Until the other end has gone."""
        held = bytearray()
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async with self._stream, background() as nursery:
                nursery.start_soon(self._write)
                async for data in self._stream:
                    held += data
                    while len(held) >= (end := 4 + int.from_bytes(held[:4])):
                        note, held[:end] = msgspec.msgpack.decode(held[4:end], type=Note), b""
                        await take(note)

    async def _write(self) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                while not self._unsent:
                    await self._writer.park()
                data, self._unsent = self._unsent, bytearray()
                await self._stream.send_all(data)


class Questions:
    """Those that await their answers."""

    def __init__(self) -> None:
        self._ids, self._open = count(), dict[int, trio.MemorySendChannel[Answers]]()

    async def ask(self, pipe: Pipe, question: Callable[[int], Note]) -> Answers:
        number = next(self._ids)
        self._open[number], answers = trio.open_memory_channel[Answers](1)
        try:
            pipe.send(question(number))
            return await answers.receive()
        finally:
            del self._open[number]

    def answer(self, answers: Answers) -> None:
        if answers.id in self._open:
            self._open[answers.id].send_nowait(answers)
