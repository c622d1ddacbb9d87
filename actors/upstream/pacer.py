"""When the loop is busy, streams are read less often and more at a time.

Waking for each delta costs more than the delta does. So streams wait here between reads, and are woken in
rounds, a few in each pass of the scheduler, which leaves passes short for newcomers and cancels.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

FEW_STREAMS = 8
"""Fewer are never held."""
LONGEST_PAUSE, STEP = 0.1, 0.02
BUSY, IDLE = 0.25, 0.1
"""Shares of a core, above which the pause grows and below which it shrinks."""
SAMPLE_SECONDS = 0.1
AT_A_TIME = 6


class Pacer:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery, self._waiting = nursery, trio.lowlevel.ParkingLot()
        self._streams, self._pause = 0, 0.0
        self._running = self._backlog = False
        self._round_began: float | None = None
        self._round_took = 0.0

    @property
    def lag(self) -> float:
        """Seconds that it takes to give every stream one read."""
        if self._round_began is None:
            return self._round_took
        return max(self._round_took, trio.current_time() - self._round_began)

    @contextmanager
    def streaming(self) -> Iterator[None]:
        self._streams += 1
        if self._streams >= FEW_STREAMS and not self._running:
            self._running = True
            self._nursery.start_soon(self._run)
        try:
            yield
        finally:
            self._streams -= 1

    async def next_read(self, *, behind: bool) -> None:
        if self._pause:
            self._backlog |= behind
            await self._waiting.park()

    async def _run(self) -> None:
        sampled_at, used = trio.current_time(), time.thread_time()
        while self._streams >= FEW_STREAMS:
            began = self._round_began = trio.current_time()
            for _ in range(0, len(self._waiting), AT_A_TIME):
                self._waiting.unpark(count=AT_A_TIME)
                await trio.lowlevel.checkpoint()
            self._round_began, self._round_took = None, trio.current_time() - began
            pause, self._backlog = 0 if self._backlog else self._pause or SAMPLE_SECONDS, False
            await trio.sleep_until(began + pause)
            if (elapsed := trio.current_time() - sampled_at) >= SAMPLE_SECONDS:
                share = (time.thread_time() - used) / elapsed
                sampled_at, used = trio.current_time(), time.thread_time()
                if share > BUSY:
                    self._pause = min(LONGEST_PAUSE, self._pause + STEP * share / BUSY)
                elif share < IDLE:
                    self._pause = max(0, self._pause - STEP)
        self._running, self._pause, self._round_took = False, 0.0, 0.0
        self._waiting.unpark_all()
