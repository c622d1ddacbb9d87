"""The events of one turn, on their way to its owner."""

from collections import deque
from collections.abc import Callable

import trio

from turnward.protocol.events import Delta, Ended, ToolCalled, ToolReturned, TurnEvent
from turnward.protocol.settings import Limits

_EVENT_WEIGHT = 64
"""What an event counts for against the limit, besides its text."""


class Outlet:
    """Putting never waits. Deltas that are still unread merge, so `seq` is given on the way out."""

    def __init__(self, turn: str, session: str | None, limits: Limits) -> None:
        self.on_ready: Callable[[], object] = lambda: None
        """The owner's doorbell, rung when there is something to take after there was nothing."""
        self.drained = False
        self._turn, self._session, self._limits = turn, session, limits
        self._unread: deque[TurnEvent] = deque()
        self._mergeable: dict[int | None, Delta] = {}
        self._weight = 0
        self._seq = 0
        self._producers = trio.lowlevel.ParkingLot()

    @property
    def full(self) -> bool:
        return self._weight >= self._limits.unread_chars

    def put(self, event: TurnEvent) -> None:
        if isinstance(event, Delta):
            last = self._mergeable.get(event.candidate)
            if last and last.stream == event.stream and last.step == event.step:
                last.text += event.text
                self._weight += len(event.text)
                return
            self._mergeable[event.candidate] = event
        else:
            self._mergeable.clear()
        self._weight += _weight(event)
        self._unread.append(event)
        if len(self._unread) == 1:
            self.on_ready()

    def take(self) -> TurnEvent | None:
        if not self._unread:
            return None
        event = self._unread.popleft()
        if isinstance(event, Delta) and self._mergeable.get(event.candidate) is event:
            del self._mergeable[event.candidate]
        self._weight -= _weight(event)
        event.turn, event.seq, event.session = self._turn, self._seq, event.session or self._session
        self._seq += 1
        self.drained = isinstance(event, Ended)
        if self._producers:
            self._producers.unpark_all()
        return event

    async def room(self) -> bool:
        """Wait until the outlet is not full. False if the owner took nothing for the stall deadline."""
        while self.full:
            with trio.move_on_after(self._limits.stall_ms / 1000) as stall:
                await self._producers.park()
            if stall.cancelled_caught:
                return False
        return True


def _weight(event: TurnEvent) -> int:
    match event:
        case Delta(text=text) | ToolCalled(arguments=text) | ToolReturned(content=text):
            return _EVENT_WEIGHT + len(text)
    return _EVENT_WEIGHT
