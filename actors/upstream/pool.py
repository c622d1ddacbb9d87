"""HTTP clients, leased to one request at a time.

Requests that queue in an httpx pool cost CPU quadratically, and cancelling them leaks its slots for
good. So no pool ever has a second request: waiting happens in a limiter of ours.
"""

import re
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property

import httpx
import trio

from turnward.actors.upstream.direct import Direct
from turnward.actors.upstream.environment import Proxies, certificates
from turnward.actors.upstream.payload import Payload, SharedPieces
from turnward.protocol.errors import TurnwardError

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
