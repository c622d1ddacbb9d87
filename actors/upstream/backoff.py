"""When a request that failed is made again: by itself, or together with all the others of a batch."""

import math
import random
from collections.abc import Awaitable, Callable
from itertools import count

import trio

from turnward.actors.turn.model_turn import CompletionJob
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats.failures import MAX_RETRY_AFTER

Try = Callable[[], Awaitable[Failure | None]]
"""Makes the request once. It gives a failure that another try could mend, and raises any other."""

MOST_PAUSES = 8
"""After so many in a row with no success between, a 429 fails its request."""


async def with_retries(ask: Try, job: CompletionJob) -> None:
    for retried in count():
        failure = await ask()
        if not failure:
            return
        wait = _wait_after(failure, retried, longest=8)
        if failure.consequences.retry != "automatic" or retried >= job.deadlines.retries:
            raise TurnwardError.of(failure)
        if not _is_in_time(wait, job):
            raise TurnwardError.of(failure)
        await trio.sleep(wait)


def _wait_after(failure: Failure, times: int, longest: float) -> float:
    if failure.retry_after is not None:
        return failure.retry_after
    return float(min(0.5 * 2**times, longest)) * random.uniform(0.75, 1)


def _is_in_time(wait: float, job: CompletionJob) -> bool:
    return wait <= MAX_RETRY_AFTER and trio.current_time() + wait < job.deadline


class SharedBackOff:
    """A batch's way with one model's rate limit.

    At a 429 all its requests wait. Then half as many as before go at once, and more again as they succeed.
    """

    def __init__(self) -> None:
        self._places = trio.CapacityLimiter(math.inf)
        self._allowed = math.inf
        self._paused_at = -math.inf
        self._paused_until = -math.inf
        self._pauses = 0
        """In a row, with no success between."""

    async def ask(self, ask: Try, job: CompletionJob) -> Failure | None:
        """Like `ask`, but a 429 is waited out, and does not count against the request's retries."""
        refusals = 0
        while True:
            async with self._places:
                while trio.current_time() < self._paused_until:
                    await trio.sleep_until(self._paused_until)
                has_fewer_places_now = self._places.borrowed_tokens > self._places.total_tokens
                if has_fewer_places_now:
                    continue
                sent_at = trio.current_time()
                failure = await ask()
                if not failure:
                    self._note_success()
                if not (failure and self._is_of_the_limit(failure)):
                    return failure
                wait = _wait_after(failure, self._pauses, longest=60)
                refusals += 1
                is_lasting = self._pauses >= MOST_PAUSES or refusals > 2 * MOST_PAUSES
                if is_lasting or not job.deadlines.retries or not _is_in_time(wait, job):
                    raise TurnwardError.of(failure)
                self._pause(wait, is_news=sent_at >= self._paused_at)

    def _is_of_the_limit(self, failure: Failure) -> bool:
        """The verifier's breaker opens at 429s too. No wait helps a request that is over the whole limit."""
        if "too large" in failure.message.lower():
            return False
        return failure.code == "rate_limited" or (failure.code == "breaker_open" and self._pauses > 0)

    def _pause(self, wait: float, *, is_news: bool) -> None:
        """The 429 of a request that went out before the last pause began is no news."""
        now = trio.current_time()
        if is_news:
            self._pauses += 1
            self._paused_at = math.nextafter(now, math.inf) if wait else now
            self._allow(max(1, min(self._allowed, self._places.borrowed_tokens) / 2))
        self._paused_until = max(self._paused_until, now + wait)

    def _note_success(self) -> None:
        self._pauses = 0
        if self._allowed < math.inf:
            self._allow(self._allowed + 1 / self._allowed)

    def _allow(self, at_once: float) -> None:
        self._allowed = at_once
        self._places.total_tokens = int(at_once)
