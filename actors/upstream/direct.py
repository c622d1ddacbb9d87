"""httpx's transport for a server that is reached with no proxy: one connection, its bodies parsed in C.

httpcore and h11 handle each HTTP chunk, and so each token, in Python. This gives a whole read at once. h11
still reads each head, so that any head which httpx accepts is accepted here.
"""

import os
import re
import ssl
from contextlib import suppress
from typing import Self

import h11
import httptools
import httpx
import trio

from turnward.actors.kernel.tasks import leaves

READ_BYTES = 16 * 2**10
"""Bounds the work that one stream does before the others have their turn."""
MAX_HEAD_BYTES = 100 * 2**10
"""Also of the trailers, and of whatever else comes between two pieces of a body."""
RESET_SECONDS = 0.005
"""How long after a server's goodbye its reset may come."""
_ILLEGAL = re.compile(rb"[\x00\r\n]")
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)
_ANY_REQUEST = h11.Request(method="GET", target="/", headers=[("host", "any")])
"""h11 reads a response only after it has written a request."""
_Stream = trio.SocketStream | trio.SSLStream[trio.SocketStream]


class _Incoming(httpx.AsyncByteStream):
    """One response. The `on_` methods are the parser's."""

    def __init__(self, stream: _Stream) -> None:
        self.status = 0
        self.reusable = False
        self.headers: list[tuple[bytes, bytes]] = []
        self._stream = stream
        self._complete = False
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(  # As h11 is.
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def on_message_begin(self) -> None:
        if self._complete:  # Bytes past the end answer no request of ours. Raising stops the parser.
            self.reusable = False
            raise httpx.RemoteProtocolError("The server went on after its response.")

    def on_message_complete(self) -> None:
        self._complete = True
        self.reusable = self._parser.should_keep_alive()

    async def read_head(self) -> None:
        http = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        http.send(_ANY_REQUEST)
        size = 0
        try:
            while not isinstance(event := http.next_event(), h11.Response):
                if size > MAX_HEAD_BYTES:
                    raise httpx.RemoteProtocolError("The response's head is too long.")
                if event is h11.NEED_DATA:
                    data = await self._more_of_the_head()
                    size += len(data)
                    http.receive_data(data)
        except h11.RemoteProtocolError as error:
            raise httpx.RemoteProtocolError(f"The server does not speak HTTP/1.1: {error}") from None
        self.status = event.status_code
        self.headers = list(event.headers)
        self._parse(_framing_of(event) + http.trailing_data[0])

    async def _more_of_the_head(self) -> bytes:
        if data := await self._receive():
            return data
        if await _was_reset(self._stream):
            raise httpx.ReadError("The server had closed the connection.")
        raise httpx.RemoteProtocolError("Server disconnected without sending a response.")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        skipped = 0
        while not self._pieces:
            if self._complete:
                raise StopAsyncIteration
            if skipped > MAX_HEAD_BYTES:
                raise httpx.RemoteProtocolError("The response's trailers are too long.")
            data = await self._receive()
            self._parse(data)
            skipped += len(data)
            if not data:
                if any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers):
                    raise httpx.RemoteProtocolError("The server hung up before the end of its response.")
                self._complete = True
        data = b"".join(self._pieces)
        self._pieces.clear()
        return data

    async def _receive(self) -> bytes:
        try:
            return bytes(await self._stream.receive_some(READ_BYTES))
        except _BROKEN as error:
            raise httpx.ReadError(str(error.__cause__ or error)) from None

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.reusable = False
            if not self._complete:
                raise httpx.RemoteProtocolError(f"The server does not speak HTTP/1.1: {error}") from None


def _framing_of(response: h11.Response) -> bytes:
    """A regular head that says only how the body of this one ends. Chunking overrules a length."""
    headers = dict(response.headers)
    framing = b"transfer-encoding" if b"transfer-encoding" in headers else b"content-length"
    kept = [b"%b: %b" % header for header in response.headers if header[0] in (framing, b"connection")]
    version = b"1.0" if response.http_version < b"1.1" else b"1.1"
    return b"\r\n".join([b"HTTP/%b %d X" % (version, response.status_code), *kept, b"", b""])


class Direct(httpx.AsyncBaseTransport):
    """A transport for one origin, and one request at a time."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._stream: _Stream | None = None
        self._last: _Incoming | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        lines = [b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += [b"%b: %b" % header for header in request.headers.raw]
        if any(map(_ILLEGAL.search, lines)):
            raise httpx.LocalProtocolError("A header holds a line break.")
        if not (self._stream and self._last and self._last.reusable and not _has_spoken(self._stream)):
            await self.aclose()
            self._stream = await self._connect(request)
        incoming = _Incoming(self._stream)
        self._last = incoming
        assert isinstance(request.stream, httpx.AsyncByteStream)
        with suppress(trio.BrokenResourceError):  # It may have answered without reading all of it.
            await self._stream.send_all(b"\r\n".join([*lines, b"", b""]))
            async for data in request.stream:
                await trio.lowlevel.checkpoint_if_cancelled()  # Nothing may go out after a stop.
                if rest := _less_what_fits(self._stream, data):
                    await self._stream.send_all(rest)
        await incoming.read_head()
        return httpx.Response(incoming.status, headers=incoming.headers, stream=incoming)

    async def aclose(self) -> None:
        stream = self._stream
        self._stream = None
        if stream:
            await trio.aclose_forcefully(stream)

    async def _connect(self, request: httpx.Request) -> _Stream:
        host = request.url.raw_host.decode()
        secure = request.url.scheme == "https"
        try:
            with trio.fail_after(request.extensions["timeout"]["connect"]):
                plain = await trio.open_tcp_stream(host, request.url.port or (443 if secure else 80))
                self._stream = plain
                if not secure:
                    return plain
                stream = trio.SSLStream(plain, self._tls, server_hostname=host, https_compatible=True)
                await stream.do_handshake()
                return stream
        except trio.TooSlowError:
            raise httpx.ConnectTimeout("Connecting took too long.") from None
        except (OSError, trio.BrokenResourceError) as error:
            cause = leaves(error.__cause__ or error)[0]
            raise httpx.ConnectError(str(cause)) from cause


def _less_what_fits(stream: _Stream, data: bytes) -> bytes:
    """Write what a plain socket has room for, which costs no pass of the scheduler, and give the rest."""
    if isinstance(stream, trio.SocketStream):
        with suppress(OSError):
            return data[os.write(stream.socket.fileno(), data) :]
    return data


def _has_spoken(stream: _Stream) -> bool:
    """Whether an idle connection has something to read, which can only be a goodbye."""
    return _socket_of(stream).is_readable()


async def _was_reset(stream: _Stream) -> bool:
    """A server that closed without reading our request resets the connection. One that read it does not."""
    await trio.sleep(RESET_SECONDS)
    return bool(_socket_of(stream).getsockopt(trio.socket.SOL_SOCKET, trio.socket.SO_ERROR))


def _socket_of(stream: _Stream) -> trio.socket.SocketType:
    return (stream.transport_stream if isinstance(stream, trio.SSLStream) else stream).socket
