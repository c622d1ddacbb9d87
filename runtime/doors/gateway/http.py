"""HTTP and WebSocket on one port: h11 reads each request, and hands it on.

This exists because the ASGI servers that run on Trio die on a non-ASCII WebSocket header, do not
cancel a handler when its client leaves, and ignore cancellation while sending to a stalled reader.
"""

import io
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import unquote

import h11
import msgspec
import trio
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message

from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.failures import openai_error
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import Grant

MAX_HEAD_BYTES = 64 * 2**10
_BODY_READ = 120 * 2**10
_READS_A_PASS = 8
_SLICE = 64 * 2**10


class Refusal(TurnwardError):
    """A request is turned away, before any route sees it."""

    def __init__(
        self, code: str, message: str, *, status: int | None = None, page: bytes | None = None
    ) -> None:
        super().__init__(code, message)
        self.status = status or self.failure.consequences.status
        self.page = page


class Doorkeeper(Protocol):
    """Decides who gets in."""

    origins: set[str]
    """Of the pages elsewhere that may read our responses."""

    def check(self, method: str, path: str, headers: MutableHeaders) -> Grant:
        """The caller's grant. It raises a Refusal to turn a request away."""


class _LargeBody(NamedTuple):
    """A body over `message_bytes`, as far as it has been read."""

    tenant: str | None
    size: int


class Bodies:
    """The limits on the bodies of requests, and the room that the large ones of all connections share."""

    def __init__(self, limits: Limits, proxy_root: str) -> None:
        """Only paths under `proxy_root` take large bodies. Some of the others need no token."""
        self._limits = limits
        self._proxy_root = proxy_root
        self._large: dict[object, _LargeBody] = {}
        """By connection."""

    def require_allowed(self, path: str, size: int) -> None:
        most = self._limits.message_bytes
        setting = "message_bytes"
        if path.startswith(self._proxy_root) and self._limits.proxy_body:
            most = self._limits.proxy_body
            setting = "proxy_bytes"
        if size > most:
            raise Refusal("too_large", f"The body is over {most} bytes (limits.{setting}).")

    def hold(self, connection: object, tenant: str | None, size: int) -> None:
        """Count a body as it is read. One tenant may take half of the room."""
        half = self._limits.proxy_body
        if not half or size <= self._limits.message_bytes:
            return
        self._large[connection] = _LargeBody(tenant, size)
        in_all = sum(body.size for body in self._large.values())
        its_own = sum(body.size for body in self._large.values() if body.tenant == tenant)
        if in_all > 2 * half or (tenant and its_own > half):
            raise Refusal("busy", "Too many large requests are under way (limits.proxy_bytes).")

    def release(self, connection: object) -> None:
        self._large.pop(connection, None)


class _PlainBody:
    """A body of a known length, of which only a part has arrived."""

    def __init__(self, stream: trio.SocketStream, arrived: bytes, length: int) -> None:
        self._stream = stream
        self._arrived = arrived
        self._unread = length - len(arrived)
        self._reads = 0

    async def read(self) -> bytes:
        """More of it. Empty at its end."""
        if data := self._arrived:
            self._arrived = b""
        elif self._unread:
            data = await self._receive(min(self._unread, _BODY_READ))
            self._unread -= len(data)
            if not data:
                raise h11.RemoteProtocolError("The body ended early.")
        return data

    async def _receive(self, most: int) -> bytes:
        """What is there already costs a pass of the scheduler only now and then."""
        self._reads += 1
        if self._reads % _READS_A_PASS:
            with suppress(OSError):
                return os.read(self._stream.socket.fileno(), most)
        return bytes(await self._stream.receive_some(most))


class HttpConnection:
    """One client's socket. It serves requests one after another, or is handed to the WebSocket."""

    def __init__(
        self,
        stream: trio.SocketStream,
        limits: Limits,
        bodies: Bodies,
        access: Doorkeeper,
        app: ASGIApp,
        upgrade: Callable[[trio.SocketStream, str, bytes, Grant], Awaitable[None]],
    ) -> None:
        """`upgrade` raises a Refusal to turn a request away."""
        self._stream = stream
        self._limits = limits
        self._bodies = bodies
        self._access = access
        self._app = app
        self._upgrade = upgrade
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._method = ""
        self._origin = ""

    async def serve(self) -> None:
        try:
            while await self._request():
                self._bodies.release(self)
                self._http.start_next_cycle()
        except h11.RemoteProtocolError as error:
            await self.refuse(
                Refusal("bad_request", "This is not valid HTTP/1.1.", status=error.error_status_hint)
            )
        except Refusal as refusal:
            await self.refuse(refusal)
        finally:
            self._bodies.release(self)

    async def refuse(self, refusal: Refusal) -> None:
        kind = b"text/html; charset=utf-8" if refusal.page else b"application/json"
        body = refusal.page or msgspec.json.encode(openai_error(refusal.failure))
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), (b"connection", b"close")]
        if wait := refusal.failure.wait:
            headers.append((b"retry-after", b"%d" % wait))
        if self._origin in self._access.origins:  # So that its page can read why.
            headers.append((b"access-control-allow-origin", self._origin.encode("latin-1")))
        if refusal.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        with suppress(h11.LocalProtocolError):  # The response had already begun.
            await self._respond({"type": "http.response.start", "status": refusal.status, "headers": headers})
            await self._respond({"type": "http.response.body", "body": body})

    async def _request(self) -> bool:
        """Serve one request. True if the connection can take another."""
        http = self._http
        head = bytearray(self._http.trailing_data[0])
        self._method = ""
        with trio.move_on_after(self._limits.handshake_ms / 1000) as slow:
            while (request := http.next_event()) is h11.NEED_DATA:
                data = await self._stream.receive_some()
                head += data
                http.receive_data(data)
        if slow.cancelled_caught and head:
            raise Refusal("slow_handshake", "The request came too slowly (limits.handshake_ms).")
        if slow.cancelled_caught or not isinstance(request, h11.Request):
            return False
        raw_path, _, query = request.target.partition(b"?")
        self._method = request.method.decode()
        path = unquote(raw_path.decode("latin-1"))
        headers = MutableHeaders(raw=list(request.headers))
        self._origin = headers.get("origin", "")
        grant = self._access.check(self._method, path, headers)
        if headers.get("upgrade", "").lower() == "websocket":
            await self._upgrade(self._stream, path, bytes(head), grant)
            return False
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": request.http_version.decode(),
            "method": self._method,
            "path": path,
            "raw_path": raw_path,
            "query_string": query,
            "headers": headers.raw,
            "auth": grant,
        }
        unread = [{"type": "http.request", "body": await self._body(request, path, headers, grant)}]

        async def receive() -> Message:
            if not unread:
                await trio.sleep_forever()  # A client that leaves cancels the handler instead.
            return unread.pop()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._until_gone, nursery.cancel_scope)
            await self._app(scope, receive, self._respond)
            nursery.cancel_scope.cancel()
        return self._http.our_state is h11.DONE and self._http.their_state is h11.DONE

    async def _body(self, request: h11.Request, path: str, headers: MutableHeaders, grant: Grant) -> bytes:
        body = io.BytesIO()  # It gives up its bytes without copying them.
        length = int(headers.get("content-length", 0))
        self._bodies.require_allowed(path, length)
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        is_long = length > len(self._http.trailing_data[0]) and "transfer-encoding" not in headers
        read = self._take_over_the_body(request, length).read if is_long else self._read_through_h11
        with trio.move_on_after(self._limits.handshake_ms / 1000) as slow:
            while data := await read():
                body.write(data)
                slow.deadline += len(data) / 10_000  # Any upload above 10 kB/s keeps ahead.
                self._bodies.require_allowed(path, body.tell())
                self._bodies.hold(self, grant.tenant, body.tell())
            return body.getvalue()
        raise Refusal("slow_handshake", "The body came too slowly (limits.handshake_ms).")

    async def _read_through_h11(self) -> bytes:
        """More of the body. Empty at its end."""
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                return event.data
            self._http.receive_data(await self._stream.receive_some(_BODY_READ))
        return b""

    def _take_over_the_body(self, request: h11.Request, length: int) -> _PlainBody:
        """h11 would copy the body twice, so it is told instead of a request like this one that has none."""
        body = _PlainBody(self._stream, self._http.trailing_data[0], length)
        kept = [b"%b: %b\r\n" % header for header in request.headers if header[0] in (b"host", b"connection")]
        head = b"%b / HTTP/%b\r\n%b\r\n" % (request.method, request.http_version, b"".join(kept))
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._http.receive_data(head)
        self._http.next_event()
        self._http.next_event()
        return body

    async def _until_gone(self, handler: trio.CancelScope) -> None:
        ahead = 0
        with suppress(trio.BrokenResourceError):
            while ahead <= MAX_HEAD_BYTES and (data := await self._stream.receive_some()):
                self._http.receive_data(data)
                ahead += len(data)
        handler.cancel()

    async def _respond(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            status = message["status"]
            reason = next((known.phrase for known in HTTPStatus if known == status), "")
            await self._send(h11.Response(status_code=status, headers=message["headers"], reason=reason))
            return
        body = message.get("body", b"") if self._method != "HEAD" else b""
        for at in range(0, len(body), _SLICE):
            await self._send(h11.Data(body[at : at + _SLICE]))
        if not message.get("more_body"):
            await self._send(h11.EndOfMessage())

    async def _send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            await self._write(data)

    async def _write(self, data: bytes) -> None:
        """A socket nearly always has room. Then this costs no deadline and no pass of the scheduler."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            sent = os.write(self._stream.socket.fileno(), data)
        except OSError:
            sent = 0
        if sent < len(data):
            with trio.fail_after(self._limits.stall_ms / 1000):
                await self._stream.send_all(data[sent:])
