"""The gateway's listeners and connections. Whatever one connection does, the others go on."""

import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

import h11
import trio
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute
from starlette.types import ASGIApp
from trio_websocket import ConnectionClosed, wrap_server_stream
from wsproto.utilities import ProtocolError

from turnward.actors.kernel.tasks import background, leaves
from turnward.protocol.codec import JSON_SUBPROTOCOL, MSGPACK_SUBPROTOCOL
from turnward.protocol.errors import TurnwardError
from turnward.protocol.tenancy import Grant
from turnward.runtime.core.node import Node
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.api import api_routes
from turnward.runtime.doors.gateway.http import Bodies, HttpConnection, Refusal
from turnward.runtime.doors.gateway.websocket import Connection, Wire, open_wire
from turnward.runtime.doors.proxy.completions import Proxy
from turnward.runtime.doors.proxy.routes import SideRoutes, proxy_paths
from turnward.runtime.doors.web import application

log = logging.getLogger("turnward")

LINGER = 1.0
FLUSH = 2.0
BEING_REFUSED = 64
ACCEPTED_AT_ONCE = 32
MISSED_HEARTBEATS = 2
_PEER_FAULTS = (
    trio.BrokenResourceError,
    trio.TooSlowError,
    ConnectionClosed,
    ProtocolError,
    h11.ProtocolError,
)


Routes = Sequence[BaseRoute]


class Gateway:
    """The routes of one process, and the connections that it has accepted."""

    def __init__(self, node: Node, access: Access, url: str, routes: Routes | None) -> None:
        """`routes` stand in for the usual ones."""
        self.url = url
        self._access = access
        self._limits = node.settings.limits
        self._turns = node.turns
        self._new_connection = partial(Connection, node.turns, node.sessions, node.admin.tenants)
        self._proxy = Proxy(node.turns, node.aliases)
        side = SideRoutes(node.upstream, node.admin.settings, node.aliases)
        if routes:
            self._app = application(routes)
        else:
            api = api_routes(node.turns, node.sessions, node.admin, access)
            self._app = application([*proxy_paths(self._proxy, side), *api])
        self._open_to_pages: ASGIApp = self._app
        if access.origins:  # Without credentials, so that such a page cannot read what a login opens.
            self._open_to_pages = CORSMiddleware(
                self._app, list(access.origins), ["*"], ["*"], expose_headers=["retry-after"]
            )
        self._open = 0
        self._bodies = Bodies(self._limits, proxy_root="/" if routes else "/v1/")
        self._descriptors = trio.Semaphore(self._limits.connections + BEING_REFUSED)
        self._connections: set[Connection] = set()

    async def drain(self, grace: float) -> None:
        """Let turns finish for `grace` seconds, end the rest, and deliver every `ended`."""
        await self._turns.drain(grace)
        for connection in self._connections:
            connection.close()
        with trio.move_on_after(max(grace, FLUSH)):
            while self._connections or self._proxy.replying:
                await trio.sleep(0.01)

    async def listen(self, listener: trio.socket.SocketType, nursery: trio.Nursery) -> None:
        """Accept connections for ever. Past the spare descriptors, clients wait in the kernel's queue."""

        async def serve(stream: trio.SocketStream) -> None:
            try:
                await self._accept(stream)
            finally:
                self._descriptors.release()
                await trio.aclose_forcefully(stream)

        with socket.socket(fileno=os.dup(listener.fileno())) as plain:
            plain.setblocking(False)
            while True:
                await trio.lowlevel.wait_readable(plain)
                for _ in range(ACCEPTED_AT_ONCE):  # One in each pass would starve them when passes are long.
                    try:
                        self._descriptors.acquire_nowait()
                    except trio.WouldBlock:
                        await self._descriptors.acquire()
                    try:
                        stream = trio.SocketStream(trio.socket.from_stdlib_socket(plain.accept()[0]))
                    except OSError as error:
                        self._descriptors.release()
                        if not isinstance(error, BlockingIOError | ConnectionError):
                            log.error("a connection could not be accepted", extra={"cause": error.strerror})
                            await trio.sleep(0.1)
                        break
                    nursery.start_soon(serve, stream)

    async def _accept(self, stream: trio.SocketStream) -> None:
        door = HttpConnection(
            stream, self._limits, self._bodies, self._access, self._open_to_pages, self._websocket
        )
        self._open += 1
        try:
            if self._open > (most := self._limits.connections):
                message = f"{most} connections are open (limits.connections, or half of ulimit -n)."
                await door.refuse(Refusal("busy", message))
            else:
                await door.serve()
        except Exception as error:
            if not all(isinstance(leaf, _PEER_FAULTS) for leaf in leaves(error)):
                log.exception("a connection failed")
        finally:
            self._open -= 1
        # Closing with unread input sends a reset, which can destroy the refusal we have just sent.
        with trio.move_on_after(LINGER), suppress(trio.BrokenResourceError):
            await stream.send_eof()
            async for _ in stream:
                pass

    async def _websocket(self, stream: trio.SocketStream, path: str, head: bytes, grant: Grant) -> None:
        if path.endswith("/responses"):  # At this status, Codex goes on over HTTP.
            raise Refusal("unsupported", "Responses are served over HTTP only.", status=426)
        if path != "/v1/turns":
            raise Refusal("not_found", "The WebSocket is at /v1/turns.")
        silent_seconds = (1 + MISSED_HEARTBEATS) * self._limits.heartbeat_ms / 1000
        try:
            with open_wire(stream, head, silent_seconds) as wire, wire.alive:
                async with background() as nursery:
                    await self._converse(nursery, wire, grant)
        except UnicodeError:
            raise Refusal("bad_request", "A WebSocket header is not ASCII.") from None

    async def _converse(self, nursery: trio.Nursery, wire: Wire, grant: Grant) -> None:
        with trio.fail_after(self._limits.handshake_ms / 1000):  # It hangs after a bad handshake.
            request = await wrap_server_stream(
                nursery, wire, max_message_size=self._limits.message_bytes, receive_buffer_size=None
            )
        known = (p for p in request.proposed_subprotocols if p in (MSGPACK_SUBPROTOCOL, JSON_SUBPROTOCOL))
        websocket = await request.accept(subprotocol=next(known, None))
        connection = self._new_connection(grant, websocket)
        self._connections.add(connection)
        try:
            await connection.serve(nursery)
        finally:
            if websocket.closed and websocket.closed.code in (1002, 1007):  # trio-websocket only notes these.
                wire.farewell(websocket.closed.code)
            self._connections.discard(connection)


@asynccontextmanager
async def open_gateway(node: Node, host: str, port: int) -> AsyncIterator[Gateway]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(sock) for sock in await listen(host, port)]
        access = Access(node.settings, host, node.admin.tenants)
        async with gateway_on(node, listeners, access) as gateway:
            yield gateway


async def listen(host: str, port: int) -> list[trio.socket.SocketType]:
    try:
        return [listener.socket for listener in await trio.open_tcp_listeners(port, host=host)]
    except (OSError, OverflowError) as error:
        raise TurnwardError("cannot_listen", f"Cannot listen on {host}:{port}: {error}") from None


def url_of(listeners: Sequence[trio.socket.SocketType]) -> str:
    address, port = listeners[0].getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    return f"http://{host}:{port}"


@asynccontextmanager
async def gateway_on(
    node: Node, listeners: Sequence[trio.socket.SocketType], access: Access, routes: Routes | None = None
) -> AsyncIterator[Gateway]:
    async with background() as nursery:
        gateway = Gateway(node, access, url_of(listeners), routes)
        for listener in listeners:
            nursery.start_soon(gateway.listen, listener, nursery)
        yield gateway
