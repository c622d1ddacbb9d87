"""Tunes a gateway's process for large request bodies: quick to take in, and soon given back to the system."""

import ctypes
import gc
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from turnward.actors.kernel.tasks import background

SPARE_BYTES = 3 * 2**20
"""The heap keeps this much room, since fresh memory costs a page fault for every 4 kB of a body."""
TRIM_SECONDS = 0.25
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


@asynccontextmanager
async def tuned_heap() -> AsyncIterator[None]:
    """Only glibc has these settings. Any other allocator is left as it is."""
    gc.freeze()  # Otherwise each full collection walks every imported module, while all turns wait.
    gc.set_threshold(5_000, 10, 10)
    async with background() as nursery:
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.mallopt(_M_MMAP_THRESHOLD, 128 * 2**10)  # A body that finds no room gets memory of its own.
            libc.mallopt(_M_TOP_PAD, SPARE_BYTES)
            nursery.start_soon(_keep_trimming, libc.malloc_trim)
        yield


async def _keep_trimming(trim: Callable[[int], object]) -> None:
    while True:
        await trio.sleep(TRIM_SECONDS)
        trim(SPARE_BYTES)
