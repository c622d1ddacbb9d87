"""Where a turn's output goes. Its door supplies that, so nothing inside knows which door it is."""

from typing import Protocol

import trio

from turnward.protocol.draft import Draft
from turnward.protocol.events import TurnEvent
from turnward.protocol.formats.base import Frame
from turnward.protocol.settings import Limits


class Backlog:
    """What a turn's owner has not read yet."""

    def __init__(self, limits: Limits) -> None:
        self.weight = 0
        self._limits = limits
        self._producers = trio.lowlevel.ParkingLot()

    @property
    def full(self) -> bool:
        return self.weight >= self._limits.unread_chars

    def taken(self, weight: int) -> None:
        self.weight -= weight
        if self._producers:
            self._producers.unpark_all()

    async def room(self) -> bool:
        """Wait until it is not full. False if the owner took nothing for the stall deadline."""
        while self.full:
            with trio.move_on_after(self._limits.stall_ms / 1000) as stall:
                await self._producers.park()
            if stall.cancelled_caught:
                return False
        return True


class Sink(Protocol):
    """Where a turn's output goes. None of its methods waits."""

    backlog: Backlog

    def put(self, event: TurnEvent) -> None:
        """Take an event."""

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        """Take frames that the guard has passed."""

    def committed(self, draft: Draft) -> bool:
        """Whether some of its answer has gone where it cannot be taken back, which rules out a retry."""
