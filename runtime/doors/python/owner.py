"""How a door in this process holds a turn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.protocol.commands import Addressed, Opening
from turnward.protocol.events import TurnEvent
from turnward.runtime.core.turns import Turns
from turnward.runtime.doors.python.interface import TurnHandle
from turnward.runtime.flows.live import Caller


@asynccontextmanager
async def owned(turns: Turns, command: Opening, name: str, caller: Caller) -> AsyncIterator[TurnHandle]:
    """Own a turn for the length of a block. When the block ends, all its work has stopped."""
    session = caller.grant.session_of(name)
    outlet = turns.outlet_for(command, session)
    readers = trio.lowlevel.ParkingLot()
    outlet.on_ready = readers.unpark_all

    async def receive() -> TurnEvent:
        await trio.lowlevel.checkpoint()
        while (event := outlet.take()) is None:
            await readers.park()
        return event

    def deliver(told: Addressed) -> None:
        """A later turn may have this one's name."""
        if turns.live.get(live.key, live) is live:
            turns.deliver(session, told)
        else:
            live.deliver(told)

    live = turns.launch(command, session, caller, outlet)
    handle = TurnHandle(command, receive, deliver)
    try:
        yield handle
    finally:
        await live.stop_and_wait()
        handle.ended = live.ended
