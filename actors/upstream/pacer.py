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
LONGEST_PAUSE = 0.1
STEP = 0.02
BUSY = 0.25
IDLE = 0.1
"""Shares of a core: the pause grows above `BUSY`, and shrinks below `IDLE`."""
SAMPLE_SECONDS = 0.1
AT_A_TIME = 6


class Pacer:
    """Holds streams between their reads, for longer as the process gets busier."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._waiting = trio.lowlevel.ParkingLot()
        self._streams = 0
        self._pause = 0.0
        self._running = False
        self._backlog = False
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
            if behind:
                self._backlog = True
            await self._waiting.park()

    async def _run(self) -> None:
        sampled_at = trio.current_time()
        used = time.thread_time()
        while self._streams >= FEW_STREAMS:
            began = trio.current_time()
            self._round_began = began
            for _ in range(0, len(self._waiting), AT_A_TIME):
                self._waiting.unpark(count=AT_A_TIME)
                await trio.lowlevel.checkpoint()
            self._round_began = None
            self._round_took = trio.current_time() - began
            pause = 0 if self._backlog else (self._pause or SAMPLE_SECONDS)
            self._backlog = False
            await trio.sleep_until(began + pause)
            if (elapsed := trio.current_time() - sampled_at) >= SAMPLE_SECONDS:
                share = (time.thread_time() - used) / elapsed
                sampled_at = trio.current_time()
                used = time.thread_time()
                if share > BUSY:
                    self._pause = min(LONGEST_PAUSE, self._pause + STEP * share / BUSY)
                elif share < IDLE:
                    self._pause = max(0, self._pause - STEP)
        self._running = False
        self._pause = 0.0
        self._round_took = 0.0
        self._waiting.unpark_all()
