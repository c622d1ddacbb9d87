"""One request for a stream, with its deadlines and its cost."""

import math
from collections.abc import AsyncIterator
from typing import Protocol

import trio

from turnward.actors.turn.meter import JUDGEMENT_TOKENS, Meter, Purpose, estimate_prompt, estimate_tokens
from turnward.actors.upstream.bodies import MAX_ERROR_BYTES, Body, open_body, read_body
from turnward.actors.upstream.breaker import Silence
from turnward.actors.upstream.pool import Pool
from turnward.protocol.calls import Deadlines
from turnward.protocol.conversation import Completion, ModelRequest
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS, body_for
from turnward.protocol.formats.base import Frame
from turnward.protocol.formats.failures import passed_on, stream_failure
from turnward.protocol.results import Spend
from turnward.protocol.settings import Target

USAGE_WAIT = 3.0
"""How long after the finish reason the usage chunk may take."""
EOF_WAIT = 0.1
"""How long after `[DONE]` the end of the body may take, for the connection to be used again."""
IDLE_SLACK = 0.05
"""The idle deadline may come this share late, so that it need not be moved for every delta."""


class Listener(Protocol):
    def begin(self, reply: Completion) -> None:
        """A server has accepted the request. The frames that follow are of this reply."""

    def take(self, frames: list[Frame]) -> bool:
        """Called with everything from one read. Raising closes the stream. True asks for `room`."""

    async def room(self) -> None: ...


class Attempt:
    def __init__(
        self,
        target: Target,
        request: ModelRequest,
        deadlines: Deadlines,
        purpose: Purpose,
        meter: Meter,
        listener: Listener,
    ) -> None:
        self._target, self._request, self._deadlines = target, request, deadlines
        self._purpose, self._meter, self._listener = purpose, meter, listener
        self._format = FORMATS[target.api]
        self._reader = self._format.reader(target)
        self._idle = deadlines.idle_timeout_ms / 1000
        self._prompt_tokens = estimate_prompt(request)
        self._output_tokens = self._charged = 0

    @property
    def published(self) -> bool:
        """Output has gone out, so a second attempt would repeat it."""
        return self._output_tokens > 0

    async def run(self, pool: Pool, deadline: float) -> None:
        request, target, reader, reply = self._request, self._target, self._reader, self._reader.reply
        headers = {"content-type": "application/json", "x-turnward-purpose": self._purpose}
        headers |= self._format.headers(request, target)
        opening = open_body(pool, target, self._format.path, headers, body_for(request, target))
        await trio.lowlevel.checkpoint_if_cancelled()
        expected = min(request.max_output_tokens or JUDGEMENT_TOKENS, JUDGEMENT_TOKENS)
        self._charged = self._meter.admit(self._prompt_tokens, expected if self._purpose == "verifier" else 0)
        accepted = refused = False
        try:
            with trio.move_on_at(min(deadline, trio.current_time() + self._idle)) as scope:
                async with opening as body:
                    await _require_a_stream(body)
                    accepted, reply.headers = True, passed_on(body.headers)
                    self._listener.begin(reply)
                    await self._stream(body.chunks, scope, deadline)
        except TurnwardError as error:
            refused = not accepted
            hung_up = error.code == "upstream_unavailable" and error is not reader.error
            if not (hung_up and reply.finish):
                raise
        finally:
            spend = reply.spend or Spend(1, self._prompt_tokens, self._output_tokens, estimated=True)
            self._meter.settle(self._purpose, self._charged, Spend(1) if refused else spend)
        if scope.cancelled_caught and not (reply.finish or reader.done):
            if trio.current_time() >= deadline:
                raise TurnwardError(
                    "timeout", f"The request passed timeout_ms ({self._deadlines.timeout_ms})."
                )
            raise Silence("timeout", f"The model sent nothing for {self._idle:g} s (idle_timeout_ms).")
        self._hand_on(reader.flush())

    async def _stream(self, chunks: AsyncIterator[bytes], scope: trio.CancelScope, deadline: float) -> None:
        reader, reply, renew_at = self._reader, self._reader.reply, -math.inf
        async for data in chunks:
            was_done, was_finished = reader.done, reply.finish
            frames = reader.feed(data)
            crowded = self._hand_on(frames)
            owed = self._prompt_tokens + self._output_tokens - self._charged
            if owed > 0 and not reply.finish:  # A finished reply is paid for, so it is kept.
                self._meter.charge(owed)
                self._charged += owed
            if crowded:
                scope.deadline = deadline  # A slow owner is not an idle model.
                await self._listener.room()
            now = trio.current_time()
            if reader.done and not was_done:
                scope.deadline = now + EOF_WAIT
            elif reply.finish and not was_finished:
                scope.deadline = now + USAGE_WAIT
            elif crowded or (
                now > renew_at and any(frame.parts for frame in frames)
            ):  # Not for a keep-alive.
                renew_at = now + self._idle * IDLE_SLACK
                scope.deadline = min(deadline, renew_at + self._idle)

    def _hand_on(self, frames: list[Frame]) -> bool:
        for frame in frames:
            for _, text in frame.parts:
                if text:
                    self._output_tokens += max(1, estimate_tokens(text) - 1)
        if self._meter.first_output_at is None and self.published and self._purpose == "generator":
            self._meter.first_output_at = trio.current_time()
        crowded = self._listener.take(frames)
        if self._reader.error:
            raise self._reader.error
        return crowded


async def _require_a_stream(body: Body) -> None:
    if "json" in body.headers.get("content-type", ""):
        content = await read_body(body.chunks, MAX_ERROR_BYTES)
        if b'"error"' in content:
            raise stream_failure(content)
        raise TurnwardError("bad_response", "The server did not stream its reply. turnward needs streaming.")
