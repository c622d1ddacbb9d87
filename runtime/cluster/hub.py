"""What a broker is to many nodes, the first process is to its workers. Both ends of that are here."""

import uuid
from collections.abc import Mapping
from itertools import count

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.cluster.cluster import Left, Receive, new_node
from turnward.runtime.cluster.local import (
    Alive,
    Erase,
    Get,
    Hello,
    Joined,
    Letter,
    LocalConnection,
    Members,
    Note,
    Ready,
    Result,
    Swap,
    Trim,
)
from turnward.runtime.state import StoreError
from turnward.runtime.state.vault import HistoryVault, Room

BEAT_SECONDS = 1.0
MISSED_BEATS = 10
"""A worker that misses so many in a row is frozen."""
HUB_SECONDS = 5.0


class FrozenWorker(Exception):
    """A worker has missed too many beats in a row."""


class Hub:
    """The first process's end. It passes letters between its workers, and keeps their vaults in memory."""

    def __init__(self, settings: Settings, vaults: Mapping[str, HistoryVault]) -> None:
        self._settings = settings
        self._vaults = vaults
        self._family = uuid.uuid4().hex[:12]
        self._workers: dict[str, LocalConnection] = {}

    async def serve(self, stream: trio.SocketStream, ready: trio.Event) -> None:
        """Serve one worker until it has gone. Raises FrozenWorker."""
        node = new_node(self._family)
        pipe = LocalConnection(stream)
        missed = 0

        async def take(note: Note) -> None:
            nonlocal missed
            missed = 0
            match note:
                case Joined():
                    self._workers[node] = pipe
                    self._tell_of_members()
                    nursery.start_soon(count_missed_beats)
                case Ready():
                    ready.set()
                case Letter():
                    self._pass_on(note, pipe)
                case Get():
                    pipe.send(await self._from_a_vault(note))

        async def count_missed_beats() -> None:
            """Counted, not timed, so that a pause of our own is not held against a worker."""
            nonlocal missed
            while missed < MISSED_BEATS:
                await trio.sleep(BEAT_SECONDS)
                missed += 1
            raise FrozenWorker

        pipe.send(Hello(node, self._settings))
        try:
            async with background() as nursery:
                await pipe.run(take)
        finally:
            self._workers.pop(node, None)
            self._tell_of_members()

    def _tell_of_members(self) -> None:
        for pipe in self._workers.values():
            pipe.send(Members(list(self._workers)))

    def _pass_on(self, letter: Letter, sender: LocalConnection) -> None:
        for node, pipe in self._workers.items():
            if letter.to == node or (letter.to is None and pipe is not sender):
                pipe.send(letter)

    async def _from_a_vault(self, call: Get) -> Result:
        vault = self._vaults[call.vault]
        try:
            if isinstance(call, Swap):
                return Result(call.id, swapped=await vault.swap(call.key, call.old, call.new, 0))
            if isinstance(call, Trim):
                return Result(call.id, dropped=await vault.trim(call.key, call.room))
            if isinstance(call, Erase):
                await vault.erase(call.key)
                return Result(call.id)
            return Result(call.id, await vault.get(call.key))
        except TurnwardError as error:
            return Result(call.id, error=error.failure)


class HubClient:
    """A worker's link to the others."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.node = ""
        self._pipe = LocalConnection(stream)
        self._receive: Receive = lambda received: None
        self._others: set[str] = set()
        self._joined = trio.Event()
        self._hub_has_gone = False
        self._ids = count()
        self._calls: dict[int, trio.MemorySendChannel[Result]] = {}

    async def run(self, task_status: trio.TaskStatus[Settings]) -> None:
        """Read from the hub, and return when it has gone. `task_status` is given the settings."""

        async def take(note: Note) -> None:
            match note:
                case Hello():
                    self.node = note.node
                    task_status.started(note.settings)
                case Members():
                    self._update_members(set(note.nodes) - {self.node})
                case Letter():
                    self._receive(note.data)
                case Result() if note.id in self._calls:
                    self._calls[note.id].send_nowait(note)

        async with background() as nursery:
            nursery.start_soon(self._keep_beating)
            await self._pipe.run(take)
        self._hub_has_gone = True
        self._update_members(set())

    async def start(self, nursery: trio.Nursery, receive: Receive) -> None:
        self._receive = receive
        self._pipe.send(Joined(self.node))
        with trio.move_on_after(HUB_SECONDS):
            await self._joined.wait()

    def report_ready(self) -> None:
        self._pipe.send(Ready())

    async def send(self, node: str, data: bytes) -> bool:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._pipe.send(Letter(node, data))
        return node in self._others

    async def broadcast(self, data: bytes) -> int:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._pipe.send(Letter(None, data))
        return len(self._others)

    def vault(self, name: str) -> "HubVault":
        return HubVault(self, name)

    async def call(self, call: Get) -> Result:
        if self._hub_has_gone:
            raise StoreError("The process that started this worker has gone.")
        call.id = next(self._ids)
        self._calls[call.id], results = trio.open_memory_channel[Result](1)
        try:
            self._pipe.send(call)
            with trio.move_on_after(HUB_SECONDS):
                result = await results.receive()
                if result.error:
                    raise TurnwardError.of(result.error)
                return result
        finally:
            del self._calls[call.id]
        raise StoreError("The process that started this worker does not answer.")

    def _update_members(self, others: set[str]) -> None:
        gone = self._others - others
        self._others = others
        self._joined.set()
        for node in gone:
            self._receive(Left(node))

    async def _keep_beating(self) -> None:
        while True:
            await trio.sleep(BEAT_SECONDS)
            self._pipe.send(Alive())


class HubVault:
    """A vault that the hub keeps in its memory."""

    def __init__(self, hub: HubClient, name: str) -> None:
        self._hub = hub
        self._name = name

    async def get(self, key: str) -> bytes | None:
        return (await self._hub.call(Get(0, self._name, key))).value

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        return (await self._hub.call(Swap(0, self._name, key, old, new))).swapped

    async def trim(self, key: str, room: Room) -> int:
        return (await self._hub.call(Trim(0, self._name, key, room))).dropped

    async def erase(self, tenant: str) -> None:
        await self._hub.call(Erase(0, self._name, tenant))

    async def sweep(self) -> None:
        await self.get("")
