"""The events of one turn, on their way to its owner."""

from collections import deque
from collections.abc import Callable
from itertools import groupby

from turnward.actors.turn.sink import Backlog
from turnward.protocol.draft import Draft
from turnward.protocol.events import ApprovalNeeded, Delta, Ended, ToolCalled, ToolReturned, TurnEvent
from turnward.protocol.formats.base import Frame
from turnward.protocol.settings import Limits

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

    def committed(self, draft: Draft) -> bool:
        return False  # A `discard` takes text back.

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
        ):
            return _EVENT_WEIGHT + len(text)
    return _EVENT_WEIGHT
