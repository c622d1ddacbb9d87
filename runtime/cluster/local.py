"""The links between processes on one machine: the notes that they send over a socket, and how neighbours
meet.

Neighbours keep their histories in the same home, and have no broker. Each takes the first free one of a row
of sockets that are named after the home, and connects to the rest. The sockets are in Linux's abstract
namespace, so they need no disk and vanish with their process. That namespace is the network's, and containers
may have different folders at one path, so two that meet compare their folders.
"""

import hashlib
import logging
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import Failure
from turnward.protocol.settings import Settings
from turnward.runtime.cluster.cluster import Left, Receive, family_of
from turnward.runtime.state.vault import Room

log = logging.getLogger("turnward")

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


class Trim(Get):
    """A worker holds a tenant to its room in such a vault."""

    room: Room


class Erase(Get):
    """A worker removes the values of the tenant that `key` names."""


class Result(_Note):
    """The hub answers a call to one of its vaults."""

    id: int
    value: bytes | None = None
    swapped: bool = False
    dropped: int = 0
    error: Failure | None = None


Note = Hello | Joined | Greeting | Ready | Alive | Members | Letter | Get | Swap | Trim | Erase | Result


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


MAX_NEIGHBOURS = 256
GREETING_SECONDS = 1.0
_CREDENTIALS = struct.Struct("3i")


class Neighbours:
    """A `Link` to the other processes that share our home."""

    def __init__(self, home: str, node: str) -> None:
        self._home = Path(os.path.expanduser(home))
        self._addresses: list[str] = []
        self._node = node
        self._pipes: dict[str, LocalConnection] = {}

    async def start(self, nursery: trio.Nursery, receive: Receive) -> None:
        """It listens before it connects, so of two that start together at least one finds the other."""
        try:
            self._addresses = await trio.to_thread.run_sync(_addresses_of, self._home)
        except OSError as error:  # Its histories cannot be used either, which health will show.
            log.error("the processes that share this home cannot be found", extra={"cause": error.strerror})
            return
        listener = self._listen()
        if listener:
            nursery.start_soon(self._accept, listener, nursery, receive)
        else:
            log.error("too many processes share this home, so later ones will not find this one")
        greetings = []
        for address in self._addresses:
            if connection := _connect(address):
                greetings.append(trio.Event())
                nursery.start_soon(self._talk, connection, receive, greetings[-1])
        with trio.move_on_after(GREETING_SECONDS):
            for greeted in greetings:
                await greeted.wait()

    async def send(self, node: str, data: bytes) -> bool:
        await trio.lowlevel.checkpoint_if_cancelled()
        if node in self._pipes:
            self._pipes[node].send(Letter(node, data))
        return node in self._pipes

    async def broadcast(self, data: bytes) -> int:
        await trio.lowlevel.checkpoint_if_cancelled()
        for pipe in self._pipes.values():
            pipe.send(Letter(None, data))
        return len(self._pipes)

    def _listen(self) -> socket.socket | None:
        listener = socket.socket(socket.AF_UNIX)
        for address in self._addresses:
            with suppress(OSError):  # Another process has it.
                listener.bind(address)
                listener.listen()
                self._addresses.remove(address)
                return listener
        listener.close()
        return None

    async def _accept(self, listener: socket.socket, nursery: trio.Nursery, receive: Receive) -> None:
        with _shut_afterwards(listener):
            listener.setblocking(False)
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    nursery.start_soon(self._talk, listener.accept()[0], receive, trio.Event())
                except OSError:  # No descriptor is free.
                    await trio.sleep(0.1)

    async def _talk(self, connection: socket.socket, receive: Receive, greeted: trio.Event) -> None:
        neighbour = None

        async def take(note: Note) -> None:
            nonlocal neighbour
            if isinstance(note, Greeting):
                is_family = family_of(note.node) == family_of(self._node)  # Those are reached by their hub.
                if note.folder == folder and not is_family:
                    neighbour = note.node
                    self._pipes.setdefault(neighbour, pipe)
                greeted.set()
            elif isinstance(note, Letter):
                receive(note.data)

        try:
            with _shut_afterwards(connection):
                if _user_of(connection) == os.geteuid():  # Any user can reach such a socket, or make one.
                    folder = await trio.to_thread.run_sync(_folder_at, self._home, abandon_on_cancel=True)
                    pipe = LocalConnection(
                        trio.SocketStream(trio.socket.from_stdlib_socket(connection.dup()))
                    )
                    pipe.send(Greeting(self._node, folder))
                    await pipe.run(take)
        except OSError as error:  # Such as when no descriptor is free.
            log.error("a process that shares this home could not be linked", extra={"cause": error.strerror})
        greeted.set()
        if neighbour and self._pipes.pop(neighbour, None):
            receive(Left(neighbour))


def _addresses_of(home: Path) -> list[str]:
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    name = hashlib.sha256(bytes(home.resolve())).hexdigest()
    return [f"\0turnward-{name}-{place}" for place in range(MAX_NEIGHBOURS)]


def _folder_at(home: Path) -> tuple[int, int]:
    """Asked anew at each meeting, since the folder may have been restored from a copy while we ran."""
    folder = home.stat()
    return folder.st_dev, folder.st_ino


@contextmanager
def _shut_afterwards(sock: socket.socket) -> Iterator[None]:
    """Closing is not enough, since a fork of ours may hold a copy."""
    with sock:
        try:
            yield
        finally:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


def _connect(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(address) == 0:
        return connection
    connection.close()
    return None


def _user_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return int(user)
