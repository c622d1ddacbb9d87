"""Streamed completions, with retries."""

import math
import random
from contextlib import nullcontext

import trio

from turnward.actors.turn.meter import Meter, Purpose
from turnward.actors.upstream.attempt import Attempt, Listener
from turnward.actors.upstream.bodies import MAX_BODY_BYTES, open_body, read_body
from turnward.actors.upstream.breaker import Breaker
from turnward.actors.upstream.pool import Pool, Transport
from turnward.protocol.calls import Deadlines
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.failures import MAX_RETRY_AFTER, without_key
from turnward.protocol.settings import Limits, Target


class Upstream:
    def __init__(self, nursery: trio.Nursery, limits: Limits, transport: Transport | None = None) -> None:
        self._pool = Pool(nursery, transport)
        self._slots = trio.Semaphore(limits.requests)

    async def complete(
        self,
        target: Target,
        request: ModelRequest,
        deadlines: Deadlines,
        purpose: Purpose,
        meter: Meter,
        listener: Listener,
        breaker: Breaker | None = None,
    ) -> None:
        timeout = deadlines.timeout_ms / 1000 if deadlines.timeout_ms else math.inf
        deadline, failures = None, 0
        while True:
            attempt = Attempt(target, request, deadlines, purpose, meter, listener)
            try:
                async with breaker.attempt() if breaker else nullcontext(), self._slots:
                    deadline = deadline or trio.current_time() + timeout  # Our own queue does not count.
                    return await attempt.run(self._pool, deadline)
            except TurnwardError as error:
                failure = without_key(error.failure, target.api_key)
            wait = failure.retry_after
            if wait is None:
                wait = min(0.5 * 2**failures, 8) * random.uniform(0.75, 1)
            in_time = wait <= MAX_RETRY_AFTER and trio.current_time() + wait < (deadline or math.inf)
            may_retry = failure.consequences.retry == "automatic" and failures < deadlines.retries
            if attempt.published or not (may_retry and in_time):
                raise TurnwardError.of(failure)
            failures += 1
            await trio.sleep(wait)

    async def models(self, target: Target) -> bytes:
        """The body of the server's `GET /models`."""
        headers = FORMATS[target.api].headers(ModelRequest(), target)
        try:
            with trio.move_on_after(30):
                async with self._slots, open_body(self._pool, target, "/models", headers, None) as body:
                    return await read_body(body.chunks, MAX_BODY_BYTES)
        except TurnwardError as error:
            raise TurnwardError.of(without_key(error.failure, target.api_key)) from None
        raise TurnwardError("timeout", "The server did not list its models within 30 s.")
