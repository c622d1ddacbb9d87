"""A bound on the bytes of the prompts that are in flight."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.actors.kernel.shares import FairLimiter

SMALL = 64 * 2**10
"""These never wait behind large ones. `limits.requests` bounds them."""


class ByteBudget:
    """A bound on the bytes of the large prompts that are in flight."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._used = 0
        self._one_each = FairLimiter(1)
        """A tenant has one place in the queue, so the others wait behind no more than that."""
        self._queue = trio.StrictFIFOLock()
        self._freed = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def holding(self, size: int, tenant: str | None) -> AsyncIterator[None]:
        """Wait for room, and hold it for the block. A prompt that is over the whole budget runs alone."""
        size = 0 if size < SMALL else min(size, self._most)
        if size:
            async with self._one_each.place_for(tenant), self._queue:
                while self._used + size > self._most:
                    await self._freed.park()
        self._used += size
        try:
            yield
        finally:
            self._used -= size
            self._freed.unpark()
