"""How a door in this process holds a turn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.actors.kernel.turn import CANCELLED
from turnward.protocol.events import TurnEvent
from turnward.runtime.api import TurnHandle
from turnward.runtime.job import Job


@asynccontextmanager
async def owned(job: Job) -> AsyncIterator[TurnHandle]:
    """Own a turn for the length of a block. When the block ends, all its work has stopped."""
    outlet, readers = job.turn.outlet, trio.lowlevel.ParkingLot()
    outlet.on_ready = readers.unpark_all

    async def receive() -> TurnEvent:
        await trio.lowlevel.checkpoint()
        while (event := outlet.take()) is None:
            await readers.park()
        return event

    handle = TurnHandle(job.command, receive, job.deliver)
    try:
        yield handle
    finally:
        job.turn.stop(CANCELLED)
        with trio.CancelScope(shield=True):
            await job.finished.wait()
        handle.ended = job.ended
