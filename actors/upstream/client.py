"""Streamed chat completions, with deadlines, retries and metering."""

import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Protocol

import httpx
import msgspec
import trio

from turnward.actors.meter import JUDGEMENT_TOKENS, Meter, estimate_prompt, estimate_tokens
from turnward.actors.upstream.assembler import Assembler, Piece
from turnward.actors.upstream.breaker import Breaker
from turnward.actors.upstream.dialects import body_of
from turnward.actors.upstream.failures import MAX_RETRY_AFTER, RETRYABLE, failure_of, without_key
from turnward.actors.upstream.pool import Pool
from turnward.protocol.chat import ChatRequest, Completion
from turnward.protocol.codec import packed
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import Limits, Route

Transport = httpx.AsyncBaseTransport

MAX_BODY_BYTES = 8 * 2**20
MAX_ERROR_BYTES = 16 * 2**10
USAGE_WAIT = 3.0
"""How long after the finish reason the usage chunk may take."""
EOF_WAIT = 0.1
"""How long after `[DONE]` the end of the body may take, for the connection to be used again."""
IDLE_SLACK = 0.05
"""The idle deadline may come this share late, so that it need not be moved for every delta."""


class Sink(Protocol):
    published: bool
    """Output has gone out, so a second attempt would repeat it."""

    def take(self, pieces: list[Piece]) -> bool:
        """Called with everything from one read. Raising closes the stream. True asks for `room`."""

    async def room(self) -> None: ...


class Upstream:
    def __init__(self, nursery: trio.Nursery, limits: Limits, transport: Transport | None = None) -> None:
        self._limits = limits
        self._pool = Pool(nursery, transport)
        self._slots = trio.Semaphore(limits.requests)

    async def complete(
        self, request: ChatRequest, meter: Meter, sink: Sink, breaker: Breaker | None = None
    ) -> Completion:
        # A proxy's client sees the error and has a retry policy of its own.
        retries = self._limits.retries if request.relayed is None else 0
        timeout = request.timeout_ms / 1000 if request.timeout_ms else math.inf
        deadline, failures = None, 0
        while True:
            try:
                async with breaker.attempt() if breaker else nullcontext(), self._slots:
                    deadline = deadline or trio.current_time() + timeout  # Our own queue does not count.
                    attempt = _Attempt(request, meter, sink, self._limits.reply_chars, deadline)
                    return await attempt.run(self)
            except TurnwardError as error:
                failure = without_key(error.failure, request.route.api_key)
            wait = failure.retry_after
            if wait is None:
                wait = min(0.5 * 2**failures, 8) * random.uniform(0.75, 1)
            in_time = wait <= MAX_RETRY_AFTER and trio.current_time() + wait < (deadline or math.inf)
            if failure.code not in RETRYABLE or sink.published or failures >= retries or not in_time:
                raise TurnwardError.of(failure)
            failures += 1
            await trio.sleep(wait)

    async def models(self, route: Route) -> bytes:
        """The body of the server's `GET /models`."""
        try:
            with trio.move_on_after(30):
                async with self._slots, self.open(route, "/models", {}, None) as chunks:
                    return await _read(chunks, MAX_BODY_BYTES)
        except TurnwardError as error:
            raise TurnwardError.of(without_key(error.failure, route.api_key)) from None
        raise TurnwardError("timeout", "The server did not list its models within 30 s.")

    @asynccontextmanager
    async def open(
        self, route: Route, path: str, headers: dict[str, str], body: bytes | None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The body of a successful response. Leaving the block closes it, which stops the server."""
        headers = {**headers, "user-agent": "turnward"}
        if route.api_key:
            headers["authorization"] = f"Bearer {route.api_key}"
        try:
            base = httpx.URL(route.base_url or "")
            url = base.copy_with(path=base.path.rstrip("/") + path)
            async with self._pool.stream(url, headers, body) as response:
                chunks = response.aiter_bytes()
                try:
                    streamed = "json" not in response.headers.get("content-type", "")
                    if not response.is_success or (body and not streamed):
                        raise _refusal(response, await _read(chunks, MAX_ERROR_BYTES))
                    yield chunks
                finally:
                    # httpx nests five generators, and only an exception from the innermost unwinds
                    # them all. Abandoning or closing the outermost leaves the rest to the collector.
                    with trio.CancelScope(deadline=-math.inf), suppress(httpx.HTTPError):
                        async for _ in chunks:
                            pass
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            cause = str(error) or type(error).__name__
            message = f"The connection to {(route.base_url or '').partition('?')[0]} failed: {cause}"
            raise TurnwardError("upstream_unavailable", message) from None


class _Attempt:
    def __init__(
        self, request: ChatRequest, meter: Meter, sink: Sink, max_chars: int, deadline: float
    ) -> None:
        self._request, self._meter, self._sink, self._deadline = request, meter, sink, deadline
        self._assembler = Assembler(max_chars)
        self._idle = request.idle_timeout_ms / 1000
        self._prompt_tokens = estimate_prompt(request.messages + request.appended)
        self._output_tokens = self._charged = 0

    async def run(self, upstream: Upstream) -> Completion:
        request, assembler = self._request, self._assembler
        headers = {"content-type": "application/json", "x-turnward-purpose": request.purpose}
        body = packed(body_of(request), msgspec.json.encode)
        await trio.lowlevel.checkpoint_if_cancelled()
        expected = min(request.max_output_tokens or JUDGEMENT_TOKENS, JUDGEMENT_TOKENS)
        self._charged = self._meter.admit(
            self._prompt_tokens, expected if request.purpose == "verifier" else 0
        )
        accepted = refused = False
        try:
            with trio.move_on_at(min(self._deadline, trio.current_time() + self._idle)) as scope:
                async with upstream.open(request.route, "/chat/completions", headers, body) as chunks:
                    accepted = True
                    await self._stream(chunks, scope)
        except TurnwardError as error:
            refused = not accepted
            hung_up = error.code == "upstream_unavailable" and error is not assembler.error
            if not (hung_up and assembler.finish_reason):
                raise
        finally:
            spend = assembler.spend or Spend(1, self._prompt_tokens, self._output_tokens, estimated=True)
            self._meter.settle(request.purpose, self._charged, Spend(1) if refused else spend)
        if scope.cancelled_caught and not (assembler.finish_reason or assembler.done):
            if trio.current_time() >= self._deadline:
                raise TurnwardError("timeout", f"The request passed timeout_ms ({request.timeout_ms}).")
            raise TurnwardError("timeout", f"The model sent nothing for {self._idle:g} s (idle_timeout_ms).")
        self._sink.take(assembler.flush())
        if assembler.error:
            raise assembler.error
        return assembler.completion(any_finish=request.relayed is not None)

    async def _stream(self, chunks: AsyncIterator[bytes], scope: trio.CancelScope) -> None:
        assembler, sink, renew_at = self._assembler, self._sink, -math.inf
        async for data in chunks:
            was_done, was_finished = assembler.done, assembler.finish_reason
            pieces = assembler.feed(data)
            tokens = 0
            for piece in pieces:
                for _, text in piece.texts:
                    tokens += max(1, estimate_tokens(text) - 1)
            self._output_tokens += tokens
            crowded = sink.take(pieces)
            if assembler.error:
                raise assembler.error
            owed = self._prompt_tokens + self._output_tokens - self._charged
            if owed > 0 and not assembler.finish_reason:  # A finished reply is paid for, so it is kept.
                self._meter.charge(owed)
                self._charged += owed
            if crowded:
                scope.deadline = self._deadline  # A slow owner is not an idle model.
                await sink.room()
            if assembler.done and not was_done:
                scope.deadline = trio.current_time() + EOF_WAIT
            elif assembler.finish_reason and not was_finished:
                scope.deadline = trio.current_time() + USAGE_WAIT
            elif crowded or (tokens and trio.current_time() > renew_at):  # Keep-alives do not count.
                renew_at = trio.current_time() + self._idle * IDLE_SLACK
                scope.deadline = min(self._deadline, renew_at + self._idle)


async def _read(chunks: AsyncIterator[bytes], limit: int) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) >= limit:
            break
    return bytes(body[:limit])


def _refusal(response: httpx.Response, body: bytes) -> TurnwardError:
    text = body.decode(errors="replace")
    if response.is_success and '"error"' not in text:
        return TurnwardError("bad_response", "The server did not stream its reply. turnward needs streaming.")
    status = None if response.is_success else response.status_code
    return TurnwardError.of(failure_of(status, text, response.headers, time.time()))
