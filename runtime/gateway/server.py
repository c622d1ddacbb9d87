"""Accepts connections. Whatever one of them does, the others go on."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import h11
import trio
from trio_websocket import ConnectionClosed, wrap_server_stream
from wsproto.utilities import ProtocolError

from turnward.actors.kernel.tasks import background, first_leaf
from turnward.protocol.codec import JSON_SUBPROTOCOL, MSGPACK_SUBPROTOCOL
from turnward.protocol.errors import TurnwardError
from turnward.runtime.engine import Engine
from turnward.runtime.gateway.access import Access
from turnward.runtime.gateway.connection import Connection
from turnward.runtime.gateway.door import Door, Refusal
from turnward.runtime.gateway.routes import build_app
from turnward.runtime.gateway.wire import Wire, open_wire
from turnward.runtime.leases import Detached

log = logging.getLogger("turnward")

LINGER = 1.0
FLUSH = 2.0
MISSED_HEARTBEATS = 2
_PEER_FAULTS = (
    trio.BrokenResourceError,
    trio.TooSlowError,
    ConnectionClosed,
    ProtocolError,
    h11.ProtocolError,
)


class Gateway:
    def __init__(self, engine: Engine, access: Access, detached: Detached, url: str) -> None:
        self.url = url
        self._engine, self._access, self._limits = engine, access, engine.settings.limits
        self._app = build_app(engine, access)
        self._detached = detached
        self._open = 0
        self._connections: set[Connection] = set()

    async def drain(self, grace: float) -> None:
        """Let turns finish for `grace` seconds, end the rest, and deliver every `ended`."""
        await self._engine.drain(grace)
        for connection in self._connections:
            connection.close()
        with trio.move_on_after(FLUSH):
            await trio.sleep(0.05)  # HTTP replies have their last event to write too.
            while self._connections:
                await trio.sleep(0.01)

    async def accept(self, stream: trio.SocketStream) -> None:
        door = Door(stream, self._limits, self._access.check, self._app, self._websocket)
        self._open += 1
        try:
            if self._open > (most := self._limits.connections):
                await door.refuse(Refusal(503, "busy", f"{most} connections are open (limits.connections)."))
            else:
                await door.serve()
        except Exception as error:
            if not isinstance(first_leaf(error), _PEER_FAULTS):
                log.exception("a connection failed")
        finally:
            self._open -= 1
        # Closing with unread input sends a reset, which can destroy the refusal we have just sent.
        with trio.move_on_after(LINGER), suppress(trio.BrokenResourceError):
            await stream.send_eof()
            async for _ in stream:
                pass

    async def _websocket(self, stream: trio.SocketStream, path: str, head: bytes) -> None:
        if path != "/v1/turns":
            raise Refusal(404, "not_found", "The WebSocket is at /v1/turns.")
        patience = (1 + MISSED_HEARTBEATS) * self._limits.heartbeat_ms / 1000
        try:
            with open_wire(stream, head, patience) as wire, wire.alive:
                async with background() as nursery:
                    await self._converse(nursery, wire)
        except UnicodeError:
            raise Refusal(400, "bad_request", "A WebSocket header is not ASCII.") from None

    async def _converse(self, nursery: trio.Nursery, wire: Wire) -> None:
        with trio.fail_after(self._limits.handshake_ms / 1000):  # It hangs after a bad handshake.
            request = await wrap_server_stream(
                nursery, wire, max_message_size=self._limits.message_bytes, receive_buffer_size=None
            )
        known = (p for p in request.proposed_subprotocols if p in (MSGPACK_SUBPROTOCOL, JSON_SUBPROTOCOL))
        socket = await request.accept(subprotocol=next(known, None))
        connection = Connection(self._engine, self._detached, socket)
        self._connections.add(connection)
        try:
            await connection.serve(nursery)
        finally:
            self._connections.discard(connection)


def _detached(engine: Engine, nursery: trio.Nursery) -> Detached:
    if not engine.settings.broker_url:
        return Detached(nursery, engine.settings.limits)
    from turnward.runtime.cluster.backend import BrokerBackend
    from turnward.runtime.cluster.shared import Shared

    assert engine.store and isinstance(engine.store.backend, BrokerBackend)
    return Shared(nursery, engine.settings.limits, engine.store.backend.broker, engine.peers.cancel)


@asynccontextmanager
async def open_gateway(engine: Engine, host: str, port: int) -> AsyncIterator[Gateway]:
    access = Access(engine.settings, host)
    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except (OSError, OverflowError) as error:
        raise TurnwardError("cannot_listen", f"Cannot listen on {host}:{port}: {error}") from None
    address, port = listeners[0].socket.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    async with background() as nursery:
        gateway = Gateway(engine, access, _detached(engine, nursery), url)
        await nursery.start(trio.serve_listeners, gateway.accept, listeners)
        yield gateway
