"""A connection to the gateway that is made again when it is needed again."""

import random
from collections import deque
from contextlib import suppress
from typing import Protocol

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from turnward.actors.kernel.tasks import background
from turnward.protocol import codec
from turnward.protocol.commands import Addressed
from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.python.dialling import Address

MAX_UNSENT_COMMANDS = 4_096
PING_SECONDS = 10.0
SILENT_SECONDS = 30.0


class SocketUser(Protocol):
    """Whoever sends over the connection, and is told what becomes of it."""

    def heard(self, frame: str | bytes) -> None: ...

    def dropped(self, why: str) -> None:
        """Whatever was unsent is gone. Sending anything makes the line dial again."""

    def given_up(self, why: str) -> None: ...

    def can_wait(self) -> bool:
        """Whether a failed dial is worth repeating."""


class ReconnectingSocket:
    """A connection to the gateway that is made again when it is needed again."""

    def __init__(self, address: Address, user: SocketUser, reconnect_s: float) -> None:
        self._address = address
        self._user = user
        self._reconnect_s = reconnect_s
        self._unsent: deque[bytes] = deque()
        self._writer = trio.lowlevel.ParkingLot()
        self._closing = False
        self._connected = False
        self._closed = trio.Event()

    def send(self, command: Addressed) -> None:
        if self._closing:
            raise TurnwardError("disconnected", "The connection to the gateway has closed.")
        if len(self._unsent) >= MAX_UNSENT_COMMANDS:
            raise TurnwardError("busy", f"{MAX_UNSENT_COMMANDS} commands are waiting to be sent.")
        self._unsent.append(codec.packed(command))
        self._writer.unpark()

    async def aclose(self) -> None:
        """What is still unsent may be the cancel of a detached turn, so it goes first."""
        self._closing = True
        self._writer.unpark()
        if self._connected or self._unsent:
            await self._closed.wait()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Keep the connection for as long as it is needed. Raises if the first one cannot be made."""
        async with self._address.socket() as socket:
            self._connected = True
            task_status.started()
            await self._converse(socket)
        while self._unsent or not self._closing:
            if self._unsent:
                await self._redial()
            else:
                await self._writer.park()
        self._closed.set()

    async def _redial(self) -> None:
        until = trio.current_time() + self._reconnect_s
        pause = 0.1
        while True:
            await trio.sleep(pause * random.uniform(0.5, 1))
            try:
                async with self._address.socket() as socket:
                    return await self._converse(socket)
            except Exception as error:  # The caller's function for a token may raise anything.
                final = isinstance(error, TurnwardError) and error.failure.status in (401, 403)
                if final or self._closing or not self._user.can_wait() or trio.current_time() > until:
                    self._unsent.clear()
                    return self._user.given_up(str(error))
                pause = min(2 * pause, 3)

    async def _converse(self, socket: WebSocketConnection) -> None:
        self._connected = True
        why = "it has gone silent"
        with trio.move_on_after(SILENT_SECONDS) as alive:
            async with background() as nursery:
                nursery.start_soon(self._write, socket)
                nursery.start_soon(_ping, socket, alive)
                try:
                    while True:
                        self._user.heard(await socket.get_message())
                        alive.relative_deadline = SILENT_SECONDS
                except ConnectionClosed as closed:
                    why = str(closed.reason)
        self._connected = False
        self._unsent.clear()
        if not self._closing:
            self._user.dropped(f"The connection to the gateway closed: {why}")

    async def _write(self, socket: WebSocketConnection) -> None:
        with suppress(ConnectionClosed):
            while self._unsent or not self._closing:
                if self._unsent:
                    await socket.send_message(self._unsent.popleft())
                else:
                    await self._writer.park()
            await socket.aclose()


async def _ping(socket: WebSocketConnection, alive: trio.CancelScope) -> None:
    with suppress(ConnectionClosed):
        while True:
            await trio.sleep(PING_SECONDS)
            await socket.ping()
            alive.relative_deadline = SILENT_SECONDS
