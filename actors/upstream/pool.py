"""The HTTP connections to model servers, each lent to one request at a time, and the bodies that they send.

Requests that queue in an httpx pool cost CPU quadratically, and cancelling them leaks its slots for good. So
no pool ever has a second request: waiting happens in a limiter of ours.
"""

import ipaddress
import os
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast
from urllib.request import getproxies_environment
from weakref import WeakValueDictionary

import httpx
import trio

from turnward.actors.upstream.direct import Direct
from turnward.protocol.errors import TurnwardError

PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def certificates() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        named = next((name for name in CERTIFICATE_VARIABLES if os.environ.get(name)), "certifi")
        raise TurnwardError("bad_setting", f"The certificates of {named} cannot be loaded: {error}") from None


class Proxies:
    """The proxies that the environment names.

    httpx's own reading of NO_PROXY ignores an IPv4 range, and fails on an IPv6 one.
    """

    def __init__(self) -> None:
        self._proxies = getproxies_environment()
        self._exempt = [
            "localhost",
            "127.0.0.0/8",
            "::1",
            *re.split(r"[,\s]+", self._proxies.get("no", "").lower()),
        ]

    def for_url(self, url: httpx.URL) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or any(_covers(entry, url) for entry in self._exempt if entry):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx.URL) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.lstrip("*.")
    return entry == "*" or domain in (url.host, url.netloc.decode()) or url.host.endswith(f".{domain}")


SLICE_BYTES = 128 * 2**10
"""The most that is written at once, since TLS makes a copy of all that it is given."""


@dataclass(eq=False)
class _Piece:
    data: bytes | memoryview


class SharedPieces:
    """The large pieces of the bodies that are being sent, such as the prompt of a turn's candidates."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[bytes, _Piece] = WeakValueDictionary()

    def payload(self, pieces: Iterable[bytes | memoryview]) -> "Payload":
        return Payload([self._shared(data) for data in pieces])

    def _shared(self, data: bytes | memoryview) -> _Piece:
        if isinstance(data, memoryview) or len(data) < SLICE_BYTES:  # A view is shared already.
            return _Piece(data)
        return self._held.setdefault(data, _Piece(data))


class Payload(httpx.AsyncByteStream):
    """A request's body, which can be sent again until it is let go.

    httpx's own is a generator, which a cancel would abandon.
    """

    def __init__(self, pieces: list[_Piece]) -> None:
        self.has_gone_out = False
        """At least in part."""
        self._pieces = pieces
        self._unsent: Iterator[bytes] = iter(())

    @classmethod
    def of(cls, data: bytes) -> "Payload":
        return cls([_Piece(data)])

    @property
    def size(self) -> int:
        return sum(len(piece.data) for piece in self._pieces)

    def let_go(self) -> None:
        self._pieces = []
        self._unsent = iter(())

    def __aiter__(self) -> Self:
        self.has_gone_out = True
        self._unsent = self._slices()
        return self

    async def __anext__(self) -> bytes:
        data = next(self._unsent, None)
        if data is None:
            raise StopAsyncIteration
        return data

    def _slices(self) -> Iterator[bytes]:
        for piece in self._pieces:
            for at in range(0, len(piece.data), SLICE_BYTES):
                view = memoryview(piece.data)[at : at + SLICE_BYTES]
                yield cast(bytes, view)  # Every transport takes a view, which saves a copy.


Transport = httpx.AsyncBaseTransport

IDLE_SECONDS = 4.0
"""Under the 5 s after which vLLM closes an idle connection."""
MAX_IDLE = 128
CONNECT_SECONDS = 15.0
STALE_SECONDS = 0.5
"""A reused connection that ends this soon after a request was already being closed."""

_BROKEN = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


class NoResponse(httpx.TransportError):
    """The request went out, and the connection ended with no response. The server may have worked on it."""


class _Lent(Transport):
    """A caller's transport, which closing one of our clients must leave open."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._transport.handle_async_request(request)


class Pool:
    """The idle connections, each in an httpx client of its own."""

    def __init__(self, nursery: trio.Nursery, transport: Transport | None) -> None:
        self._nursery = nursery
        self._transport = transport and _Lent(transport)
        self._idle: dict[httpx.AsyncClient, tuple[bytes, trio.CancelScope]] = {}

        self._proxies = Proxies()
        self.pieces = SharedPieces()
        self._trusting_none = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @cached_property
    def _trusting(self) -> ssl.SSLContext:
        return certificates()  # Shared: making one costs 200 times what a client does.

    def proxy_for(self, url: httpx.URL) -> str | None:
        return None if self._transport else self._proxies.for_url(url)

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        body: Payload,
        count_again: Callable[[], None],
    ) -> AsyncIterator[httpx.Response]:
        """The response to one request. Once it is connected, the deadlines are Trio's.

        `count_again` is called before a request that the server may have read is sent a second time.
        """
        headers = {**headers, "host": url.netloc.decode(), "content-length": str(body.size)}
        timeouts = {"timeout": httpx.Timeout(None, connect=CONNECT_SECONDS).as_dict()}
        request = httpx.Request(method, url, headers=headers, stream=body, extensions=timeouts)
        origin = url.raw_scheme + url.netloc
        client = next((idle for idle, (its, _) in reversed(self._idle.items()) if its == origin), None)
        reused = client is not None
        if client:
            self._idle.pop(client)[1].cancel()
        else:
            client = self._client(url)
        response = None
        try:
            try:
                if reused:
                    response = await _send_reusing(client, request, count_again)
                else:
                    response = await client.send(request, stream=True)
            except _BROKEN as error:
                raise NoResponse(str(error) or type(error).__name__) from None
            yield response
            await response.aclose()
        except BaseException:
            await _close(client, response)
            raise
        if len(self._idle) >= MAX_IDLE:
            await _close(client)
        else:
            client.cookies.clear()
            entry = (origin, trio.CancelScope(relative_deadline=IDLE_SECONDS))
            self._idle[client] = entry
            self._nursery.start_soon(self._expire, client, entry)

    def _client(self, url: httpx.URL) -> httpx.AsyncClient:
        verify = self._trusting if url.scheme == "https" and not self._transport else self._trusting_none
        try:
            proxy = self.proxy_for(url)
            transport = self._transport or (None if proxy else Direct(verify))
            return httpx.AsyncClient(verify=verify, transport=transport, proxy=proxy, trust_env=False)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            cause = re.sub(r"//\S*@", "//", str(error))
            message = f"The proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY cannot be used: {cause}"
            raise TurnwardError("bad_setting", message) from None

    async def _expire(self, client: httpx.AsyncClient, entry: tuple[bytes, trio.CancelScope]) -> None:
        try:
            with entry[1]:
                await trio.sleep_forever()
        finally:
            if self._idle.get(client) is entry:
                del self._idle[client]
                await _close(client)


async def _send_reusing(
    client: httpx.AsyncClient, request: httpx.Request, count_again: Callable[[], None]
) -> httpx.Response:
    """A server may close an idle connection just as we take it. llama.cpp does, after a stream."""
    sent_at = trio.current_time()
    try:
        return await client.send(request, stream=True)
    except _BROKEN as error:
        if trio.current_time() > sent_at + STALE_SECONDS:
            raise
        if isinstance(error, httpx.RemoteProtocolError):  # The others are resets, so it went unread.
            count_again()
    return await client.send(request, stream=True)


async def _close(client: httpx.AsyncClient, response: httpx.Response | None = None) -> None:
    with trio.move_on_after(1, shield=True):
        if response:
            await response.aclose()
        await client.aclose()
