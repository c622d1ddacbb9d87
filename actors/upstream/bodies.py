"""One HTTP response, with httpx's errors and the server's translated."""

import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import httpx
import trio

from turnward.actors.upstream.pool import Pool
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.failures import failure_of
from turnward.protocol.settings import Target

MAX_BODY_BYTES = 8 * 2**20
MAX_ERROR_BYTES = 16 * 2**10


class Body(NamedTuple):
    chunks: AsyncIterator[bytes]
    headers: Mapping[str, str]


@asynccontextmanager
async def open_body(
    pool: Pool, target: Target, path: str, headers: Mapping[str, str], content: bytes | None
) -> AsyncIterator[Body]:
    """That of a successful response. Leaving the block closes it, which stops the server."""
    try:
        base = httpx.URL(target.base_url)
        url = base.copy_with(path=base.path.rstrip("/") + path)
        async with pool.stream(url, {"user-agent": "turnward", **headers}, content) as response:
            chunks = response.aiter_bytes()
            try:
                if not response.is_success:
                    text = (await read_body(chunks, MAX_ERROR_BYTES)).decode(errors="replace")
                    raise TurnwardError.of(
                        failure_of(response.status_code, text, response.headers, time.time())
                    )
                yield Body(chunks, response.headers)
            finally:
                # httpx nests five generators, and only an exception from the innermost unwinds
                # them all. Abandoning or closing the outermost leaves the rest to the collector.
                with trio.CancelScope(deadline=-math.inf), suppress(httpx.HTTPError):
                    async for _ in chunks:
                        pass
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        cause = str(error) or type(error).__name__
        message = f"The connection to {target.base_url.partition('?')[0]} failed: {cause}"
        raise TurnwardError("upstream_unavailable", message) from None


async def read_body(chunks: AsyncIterator[bytes], limit: int) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) >= limit:
            break
    return bytes(body[:limit])
