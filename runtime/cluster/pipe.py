"""What processes on one machine say to each other, over a socket."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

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
    """The hub gives a new worker its name and the settings."""

    node: str
    settings: Settings


class Joined(_Note):
    """This process takes letters from now on."""

    node: str


class Greeting(_Note):
    """From a process whose home has the same path as ours."""

    node: str
    folder: tuple[int, int]
    """The device and inode that it finds there."""


class Ready(_Note):
    """The worker accepts connections."""


class Alive(_Note):
    """The worker's event loop still turns."""


class Members(_Note):
    """The hub names the workers that take letters."""

    nodes: list[str]


class Letter(_Note):
    """A message of the cluster's, on its way."""

    to: str | None
    """None is everyone else."""
    data: bytes


class Get(_Note):
    """A worker reads a value from one of the hub's vaults."""

    id: int
    vault: str
    key: str


class Swap(Get):
    """A worker changes such a value."""

    old: bytes | None
    new: bytes | None


class Result(_Note):
    """The hub answers a `Get` or a `Swap`."""

    id: int
    value: bytes | None = None
    swapped: bool = False
    error: Failure | None = None


Note = Hello | Joined | Greeting | Ready | Alive | Members | Letter | Get | Swap | Result


class LocalConnection:
    """Notes in both directions over one socket, each after its length."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._unsent = bytearray()
        self._writer = trio.lowlevel.ParkingLot()

    def send(self, note: Note) -> None:
        """Queue a note. It never waits, and a peer that has stopped reading is cut off."""
        data = msgspec.msgpack.encode(note)
        if len(self._unsent) > MAX_UNSENT_BYTES:
            self._stream.socket.close()
        else:
            self._unsent += len(data).to_bytes(4) + data
            self._writer.unpark()

    async def run(self, take: Callable[[Note], Awaitable[None]]) -> None:
        """Give each note to `take`, until the other end has gone or says what we cannot read."""
        held = bytearray()
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError, msgspec.DecodeError):
            async with self._stream, background() as nursery:
                nursery.start_soon(self._write)
                async for data in self._stream:
                    held += data
                    while len(held) >= (end := 4 + int.from_bytes(held[:4])):
                        note = msgspec.msgpack.decode(held[4:end], type=Note)
                        del held[:end]
                        await take(note)

    async def _write(self) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                while not self._unsent:
                    await self._writer.park()
                data = self._unsent
                self._unsent = bytearray()
                await self._stream.send_all(data)
