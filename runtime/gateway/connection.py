"""One WebSocket client: a reader that never waits on a turn, and one writer outside every turn."""

import uuid
from collections import deque
from contextlib import suppress

import msgspec
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from turnward.protocol import codec
from turnward.protocol.commands import Command, Name, Opening, Step
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Error
from turnward.runtime.engine import Engine
from turnward.runtime.gateway.wire import Wire
from turnward.runtime.job import Extras, Job

MAX_UNREAD_ERRORS = 4_096
MISSED_HEARTBEATS = 2
_GONE = Stop("cancelled", Failure("disconnected", "The turn's connection closed."))


class _Address(msgspec.Struct):
    turn: Name | None = None
    session: Name | None = None


class Connection:
    def __init__(self, engine: Engine, socket: WebSocketConnection, wire: Wire) -> None:
        self._engine, self._socket, self._wire = engine, socket, wire
        self._limits = engine.settings.limits
        self._binary = socket.subprotocol == codec.MSGPACK_SUBPROTOCOL
        self._session = uuid.uuid4().hex[:12]
        self._jobs: set[Job] = set()
        """A turn counts against the connection until its `ended` is on its way."""
        self._ready: deque[Job | Error] = deque()
        self._unread_errors = 0
        self._closing = False
        self._writer = trio.lowlevel.ParkingLot()

    async def serve(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, nursery.cancel_scope)
                nursery.start_soon(self._ping)
                nursery.start_soon(self._watch_pulse, nursery.cancel_scope)
                await self._read()
                self._let_go()
                nursery.cancel_scope.cancel()
        finally:
            self._let_go()
            self._engine.histories.forget(self._session)

    def close(self) -> None:
        """Send what is left, then say goodbye."""
        self._closing = True
        self._writer.unpark()

    def _let_go(self) -> None:
        while self._jobs:
            job = self._jobs.pop()
            job.turn.outlet.on_ready = lambda: None
            job.turn.stop(_GONE)

    async def _read(self) -> None:
        with suppress(ConnectionClosed):
            while self._unread_errors < MAX_UNREAD_ERRORS:
                self._take(await self._socket.get_message())

    def _take(self, frame: str | bytes) -> None:
        try:
            # trio-websocket counts a text frame in characters.
            if isinstance(frame, str) and len(frame.encode()) > self._limits.message_bytes:
                raise TurnwardError("too_large", f"The message is over {self._limits.message_bytes} bytes.")
            self._obey(codec.decode(frame, Command, binary=self._binary))
        except TurnwardError as error:
            address = _Address()
            with suppress(TurnwardError):
                address = codec.decode(frame, _Address, binary=self._binary)
            self._unread_errors += 1
            self._ring(Error(error.code, str(error)[:1_000], address.turn, address.session))

    def _obey(self, command: Command) -> None:
        session = command.session or self._session
        match command:
            case Opening():
                if len(self._jobs) >= (most := self._limits.turns_per_connection):
                    raise TurnwardError(
                        "busy", f"This connection has {most} turns (limits.turns_per_connection)."
                    )
                self._own(self._engine.launch(command, session, Extras()))
            case _ if job := self._engine.live.get((session, command.turn)):
                job.deliver(command)
            case Step():  # A cancel or a result that crosses the turn's end is harmless, and not refused.
                raise TurnwardError("unknown_turn", "No turn of that name is running.")

    def _own(self, job: Job) -> None:
        self._jobs.add(job)
        job.turn.outlet.on_ready = lambda: self._ring(job)

    def _ring(self, item: Job | Error) -> None:
        self._ready.append(item)
        self._writer.unpark()

    async def _write(self, connection: trio.CancelScope) -> None:
        """No turn can cancel a send here: half a frame would corrupt the stream for all of them."""
        with suppress(ConnectionClosed):
            while self._ready or not self._closing:
                if not self._ready:
                    await self._writer.park()
                    continue
                for message in self._messages(self._ready.popleft()):
                    await self._socket.send_message(codec.encode(message, binary=self._binary))
            await self._socket.aclose(1001, "The gateway is shutting down.")
        connection.cancel()

    def _messages(self, item: Job | Error) -> list[object]:
        if isinstance(item, Error):
            self._unread_errors -= 1
            return [item]
        outlet = item.turn.outlet
        events: list[object] = list(iter(outlet.take, None))
        if outlet.drained:
            self._jobs.discard(item)
            outlet.on_ready = lambda: None
        return events

    async def _ping(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                await trio.sleep(self._limits.heartbeat_ms / 1000)
                await self._socket.ping()

    async def _watch_pulse(self, connection: trio.CancelScope) -> None:
        patience = (1 + MISSED_HEARTBEATS) * self._limits.heartbeat_ms / 1000
        while trio.current_time() < (deadline := self._wire.alive_at + patience):
            await trio.sleep_until(deadline)
        connection.cancel()
