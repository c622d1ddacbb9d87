"""Where a turn's output goes. Its door supplies the sink, so nothing inside knows which door it is."""

from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Literal, Protocol

import trio

from turnward.protocol.draft import Draft
from turnward.protocol.events import (
    ApprovalNeeded,
    CheckNeeded,
    Delta,
    Ended,
    ToolCalled,
    ToolReturned,
    TurnEvent,
)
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


AfterACut = Literal["mend", "begin_again", "go_on", "end"]
"""The good part of the answer is kept, or none of it is. Or it has gone where it cannot be taken back, so the
retry only adds to it. Or there can be no retry."""


class Sink(Protocol):
    """Where a turn's output goes. None of its methods waits."""

    backlog: Backlog

    def put(self, event: TurnEvent) -> None:
        """Take an event."""

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        """Take frames that the guard has passed."""

    def after_a_cut(self, draft: Draft) -> AfterACut:
        """What a retry can do about the answer that the draft has so far."""


_EVENT_WEIGHT = 64
"""What an event counts for against the limit, besides its text."""


class Outlet:
    """The sink of an owner who reads events.

    Deltas that are still unread merge, so `seq` is given on the way out.
    """

    def __init__(self, turn: str, session: str | None, limits: Limits) -> None:
        self.on_ready: Callable[[], object] = lambda: None
        """The owner's doorbell, rung when there is something to take after there was nothing."""
        self.drained = False
        self.backlog = Backlog(limits)
        self._turn = turn
        self._session = session
        self._unread: deque[TurnEvent] = deque()
        self._mergeable: dict[int | None, Delta] = {}
        self._merged: dict[int, list[str]] = {}
        """By a delta's identity, the text that has joined it."""
        self._seq = 0

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        parts = (part for frame in frames for part in frame.parts if part.text)
        for stream, run in groupby(parts, lambda part: part.block.stream):
            if stream:
                text = "".join([part.text for part in run])
                self.put(Delta(stream=stream, text=text, candidate=draft.candidate, step=draft.step))

    def after_a_cut(self, draft: Draft) -> AfterACut:
        return "mend"  # A `discard` takes text back.

    def put(self, event: TurnEvent) -> None:
        if isinstance(event, Delta):
            last = self._mergeable.get(event.candidate)
            if last and last.stream == event.stream and last.step == event.step:
                self._merged.setdefault(id(last), []).append(event.text)
                self.backlog.weight += len(event.text)
                return
            self._mergeable[event.candidate] = event
        else:
            self._mergeable.clear()
        self.backlog.weight += _weight(event)
        self._unread.append(event)
        if len(self._unread) == 1:
            self.on_ready()

    def take(self) -> TurnEvent | None:
        if not self._unread:
            return None
        event = self._unread.popleft()
        if isinstance(event, Delta):
            event.text += "".join(self._merged.pop(id(event), ()))
            if self._mergeable.get(event.candidate) is event:
                del self._mergeable[event.candidate]
        self.backlog.taken(_weight(event))
        event.turn = self._turn
        event.seq = self._seq
        event.session = event.session or self._session
        self._seq += 1
        self.drained = isinstance(event, Ended)
        return event


def _weight(event: TurnEvent) -> int:
    match event:
        case (
            Delta(text=text)
            | ToolCalled(arguments=text)
            | ApprovalNeeded(arguments=text)
            | ToolReturned(content=text)
            | CheckNeeded(text=text)
        ):
            return _EVENT_WEIGHT + len(text)
    return _EVENT_WEIGHT
