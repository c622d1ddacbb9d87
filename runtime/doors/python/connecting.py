"""Reaches a gateway, and connects again when the connection is needed again."""

import random
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol
from urllib.parse import urlsplit

import msgspec
import trio
from msgspec import Struct
from trio_websocket import ConnectionClosed, ConnectionRejected, WebSocketConnection, wrap_client_stream

from turnward.actors.kernel.tasks import background
from turnward.actors.upstream.bodies import HttpRequest, open_body, read_body
from turnward.actors.upstream.pool import Payload, Pool
from turnward.protocol import codec
from turnward.protocol.commands import Addressed, Authorize
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Authorized, Error
from turnward.protocol.settings import Target
from turnward.runtime.doors.python.renewal import ConnectionToken, TokenSource, token_from

_Stream = trio.SocketStream | trio.SSLStream[trio.SocketStream]
DEFAULT_URL = "ws://127.0.0.1:8765"
MAX_MESSAGE_BYTES = 256 * 2**20
TIMEOUT = 10.0


class Address:
    """A gateway's URL and the token for it."""

    def __init__(self, url: str, token: TokenSource) -> None:
        self._url = url
        self.token = token
        self._parts = urlsplit(url)
        if self._parts.scheme not in ("ws", "wss", "http", "https") or not self._parts.hostname:
            raise TurnwardError("bad_setting", f"{url!r} is not a URL such as {DEFAULT_URL}.")
        self._secure = self._parts.scheme in ("wss", "https")
        self._root = self._parts.path.rstrip("/").removesuffix("/v1/turns")

    @asynccontextmanager
    async def socket(self) -> AsyncIterator[tuple[WebSocketConnection, Authorized]]:
        """A new connection, and what the gateway says of its token."""
        headers = [(name.encode(), value.encode()) for name, value in (await self._headers()).items()]
        stream: _Stream | None = None  # Ours to close: trio-websocket may leave it open.
        try:
            async with background() as nursery:
                try:
                    with trio.fail_after(TIMEOUT):
                        stream = await self._stream()
                        socket = await wrap_client_stream(
                            nursery,
                            stream,
                            self._parts.netloc,
                            f"{self._root}/v1/turns",
                            subprotocols=[codec.MSGPACK_SUBPROTOCOL],
                            extra_headers=headers,
                            max_message_size=MAX_MESSAGE_BYTES,
                        )
                        authorized = await _ask_about_the_token(socket) if headers else Authorized()
                except (OSError, trio.TooSlowError, ConnectionClosed) as error:
                    cause = str(error) or "no answer"
                    raise TurnwardError("cannot_connect", f"Cannot reach {self._url}: {cause}") from None
                yield socket, authorized
        except ConnectionRejected as error:
            said = f"The gateway answered {error.status_code}: {(error.body or b'').decode(errors='replace')}"
            raise TurnwardError.of(Failure("refused", said, error.status_code)) from None
        finally:
            if stream:
                await trio.aclose_forcefully(stream)

    async def request(self, method: str, path: str, body: object = None) -> bytes:
        root = f"{'https' if self._secure else 'http'}://{self._parts.netloc}{self._root}"
        content = b"" if body is None else codec.packed(body, msgspec.json.encode)
        path, _, query = path.partition("?")
        request = HttpRequest(method, path, await self._headers(), Payload.of(content), query)
        with trio.move_on_after(3 * TIMEOUT):
            try:
                async with (
                    background() as nursery,
                    open_body(Pool(nursery, None), Target(base_url=root, model=""), request) as reply,
                ):
                    return await read_body(reply.chunks, MAX_MESSAGE_BYTES)
            except TurnwardError as error:
                raise _as_the_gateway_said(error.failure) from None
        raise TurnwardError("cannot_connect", f"Cannot reach {self._url}: no answer")

    async def _stream(self) -> _Stream:
        host = self._parts.hostname or ""
        port = self._parts.port
        if self._secure:
            return await trio.open_ssl_over_tcp_stream(host, port or 443, https_compatible=True)
        return await trio.open_tcp_stream(host, port or 80)

    async def _headers(self) -> dict[str, str]:
        token = await token_from(self.token)
        return {"authorization": f"Bearer {token}"} if token else {}


async def _ask_about_the_token(socket: WebSocketConnection) -> Authorized:
    await socket.send_message(codec.packed(Authorize()))
    answer = codec.decode(await socket.get_message(), Authorized | Error, binary=True)
    return answer if isinstance(answer, Authorized) else Authorized()  # A gateway of an earlier release.


class _Refusal(Struct):
    error: Failure


def _as_the_gateway_said(failure: Failure) -> TurnwardError:
    try:
        return TurnwardError.of(codec.decode(failure.body or "", _Refusal).error)
    except TurnwardError:
        return TurnwardError("cannot_connect", failure.message)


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
        self.token = ConnectionToken(address.token, self.send)
        self._address = address
        self._user = user
        self._reconnect_s = reconnect_s
        self._unsent: deque[bytes] = deque()
        self._writer = trio.lowlevel.ParkingLot()
        self._closing = False
        self._connected = False
        self._closed = trio.Event()

    def send(self, command: Addressed | Authorize) -> None:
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
        async with self._address.socket() as (socket, authorized):
            self.token.take(authorized)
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
                async with self._address.socket() as (socket, authorized):
                    self.token.take(authorized)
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
                nursery.start_soon(self.token.keep_renewing)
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
