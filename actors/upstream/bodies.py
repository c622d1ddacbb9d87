"""One HTTP response, with httpx's errors and the server's translated."""

import errno
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx
import trio
from msgspec.structs import replace

from turnward.actors.upstream.pool import NoResponse, Payload, Pool
from turnward.protocol.errors import Failure, ServerError, TurnwardError
from turnward.protocol.formats.failures import failure_of
from turnward.protocol.settings import Target

MAX_BODY_BYTES = 8 * 2**20
MAX_ERROR_BYTES = 64 * 2**10
ERROR_BODY_SECONDS = 3.0
MAX_REDIRECTS = 3


@dataclass
class HttpRequest:
    """A request to a model's server."""

    method: str
    path: str
    """After the server's base URL."""
    headers: Mapping[str, str]
    content: Payload = field(default_factory=lambda: Payload.of(b""))
    """`open_body` lets it go, so that it is not held for as long as the reply streams."""
    query: str = ""


class Unanswered(ServerError):
    """The server was sent the request, and hung up with no response. It may charge for it."""


class Body(NamedTuple):
    """A response that has begun."""

    chunks: AsyncIterator[bytes]
    headers: Mapping[str, str]
    status: int


@asynccontextmanager
async def open_body(
    pool: Pool, target: Target, request: HttpRequest, count_again: Callable[[], None] = lambda: None
) -> AsyncIterator[Body]:
    """The body of a successful response. Leaving the block closes it, which stops the server."""
    way = ""
    try:
        base = httpx.URL(target.base_url)
        query = b"&".join(filter(None, [base.query, request.query.encode()]))
        path = base.raw_path.partition(b"?")[0].decode().rstrip("/") + request.path
        url = base.copy_with(path=path, query=query or None)
        way = " through the proxy" if pool.proxy_for(url) else ""
        headers = {"user-agent": "turnward", **request.headers}
        for redirects in range(MAX_REDIRECTS + 1):
            async with pool.stream(request.method, url, headers, request.content, count_again) as response:
                chunks = response.aiter_bytes()
                try:
                    if response.is_success:
                        request.content.let_go()
                        yield Body(chunks, response.headers, response.status_code)
                        return
                    failure = await _failure_in(response, chunks)
                    moved = url.join(response.headers.get("location", ""))
                    same_origin = (
                        moved.scheme == url.scheme and moved.netloc == url.netloc
                    )  # So the key stays put.
                    may_follow = same_origin and response.status_code in (307, 308)
                    if not may_follow or redirects == MAX_REDIRECTS:
                        raise TurnwardError.of(failure)
                    url = moved
                finally:
                    # httpx nests five generators, and only an exception from the innermost unwinds
                    # them all. Abandoning or closing the outermost leaves the rest to the collector.
                    with trio.CancelScope(deadline=-math.inf), suppress(httpx.HTTPError):
                        async for _ in chunks:
                            pass
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        if getattr(error.__cause__, "errno", None) in (errno.EMFILE, errno.ENFILE):
            message = "turnward has run out of file descriptors. Raise its limit (ulimit -n)."
            raise TurnwardError("busy", message) from None
        cause = str(error) or type(error).__name__
        message = f"The connection to {target.base_url.partition('?')[0]}{way} failed: {cause}"
        if isinstance(error, NoResponse):
            raise Unanswered("upstream_unavailable", message) from None
        raise TurnwardError("upstream_unavailable", message) from None


async def _failure_in(response: httpx.Response, chunks: AsyncIterator[bytes]) -> Failure:
    """The status stands, whatever becomes of the body. Only a whole body is kept to be passed on."""
    body = bytearray()
    whole = False
    with trio.move_on_after(ERROR_BODY_SECONDS), suppress(httpx.HTTPError):
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
        else:
            whole = True
    text = body[:MAX_ERROR_BYTES].decode(errors="replace")
    failure = failure_of(response.status_code, text, response.headers, time.time())
    return failure if whole else replace(failure, body=None)


async def read_body(chunks: AsyncIterator[bytes], limit: int) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) >= limit:
            break
    return bytes(body[:limit])
