"""The sink of a proxied turn: it writes the frames in the client's own format."""

from collections.abc import Callable, Mapping

import trio

from turnward.actors.turn.sink import Backlog
from turnward.protocol.draft import Draft
from turnward.protocol.events import Ended, Hit, TurnEvent
from turnward.protocol.formats.base import Frame, Writer
from turnward.protocol.settings import Limits


class ProxyReply:
    """The sink of a proxied turn that is not streamed. It keeps everything for the end."""

    def __init__(self, writer: Writer, limits: Limits, let_go: Callable[[], None]) -> None:
        """`let_go` frees the request, once it can no longer be sent again."""
        self.may_be_retried = True
        self._let_go: Callable[[], None] | None = let_go
        self.backlog = Backlog(limits)
        self.writer = writer
        self.hit: Hit | None = None
        self.headers: Mapping[str, str] = {}
        self.ended = False
        self.working = False
        """The server is sending what must wait for the end, such as a long tool call."""
        self._unsent = bytearray()
        self._reader = trio.lowlevel.ParkingLot()

    def put(self, event: TurnEvent) -> None:
        if isinstance(event, Hit):
            self.hit = event
        elif isinstance(event, Ended):
            self.ended = True
            self._reader.unpark()

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        """The draft has the frames, so this only frees the request once it cannot be sent again."""
        final = self.writer.committed or not self.may_be_retried
        if not (self._let_go and final and draft.candidate is None):
            return
        if any(part.text for frame in frames for part in frame.parts):
            self._let_go()
            self._let_go = None

    def committed(self, draft: Draft) -> bool:
        return self.writer.committed or not self._let_go

    async def take(self) -> bytes:
        """What can go out, as soon as there is any news."""
        if not (self._unsent or self.ended):
            await self._reader.park()
        return self.unsent()

    def unsent(self) -> bytes:
        data = bytes(self._unsent)
        self._unsent.clear()
        self.backlog.taken(len(data))
        return data


class StreamedReply(ProxyReply):
    """The sink of a streamed one. It passes on the turn's own stream as it comes, but never a candidate's."""

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        if draft.candidate is not None:
            return
        data = self.writer.relay(frames, draft.receiving)
        super().stream(frames, draft)
        if data or (not self.working and any(frame.parts for frame in frames)):
            self.working = True
            self.headers = draft.receiving.headers
            self._unsent += data
            self.backlog.weight += len(data)
            self._reader.unpark()
