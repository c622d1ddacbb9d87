"""Keeps a failing server from being hammered."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats.failures import MAX_RETRY_AFTER

SUSPECT_AFTER = 5
PROBES = 3
PROBE_SECONDS = 0.5
OPEN_SECONDS = 5.0


class Silence(TurnwardError):
    """The one `timeout` that is no caller's choice: the server sent nothing for the operator's deadline."""


def is_servers_fault(error: TurnwardError) -> bool:
    return isinstance(error, Silence) or error.failure.consequences.blame == "server"


class Breaker:
    """After a run of failures, attempts go one at a time. If those fail too, all are refused a while.

    The middle step lets a burst that failed together, as at a rate limit, recover in full.
    """

    def __init__(self) -> None:
        self._failures = self._failed_probes = 0
        self._open_until = self._probe_at = float("-inf")
        self._last: Failure | None = None
        self._probe = trio.Lock()

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        if self._failures >= SUSPECT_AFTER:
            async with self._probe:
                if self._last and trio.current_time() < self._open_until:
                    raise TurnwardError("breaker_open", f"The verifier keeps failing. {self._last.message}")
                if self._failures >= SUSPECT_AFTER:
                    await trio.sleep_until(self._probe_at)
                    async with self._counted(probe=True):
                        yield
                    return
        async with self._counted(probe=False):
            yield

    @asynccontextmanager
    async def _counted(self, *, probe: bool) -> AsyncIterator[None]:
        try:
            yield
        except TurnwardError as error:
            if is_servers_fault(error):
                self._last = error.failure
                self._failures += 1
                self._failed_probes += probe
                wait = error.failure.retry_after or PROBE_SECONDS
                self._probe_at = trio.current_time() + (wait if wait <= MAX_RETRY_AFTER else 0)
                if self._failed_probes >= PROBES:
                    self._open_until = trio.current_time() + OPEN_SECONDS
            raise
        self._failures = self._failed_probes = 0
        self._open_until = float("-inf")
