"""The sink of a proxied turn: it writes the frames in the client's own format."""

from collections.abc import Mapping

import trio

from turnward.actors.turn.sink import Backlog
from turnward.protocol.draft import Draft
from turnward.protocol.events import Ended, Hit, TurnEvent
from turnward.protocol.formats.base import Frame, Writer
from turnward.protocol.settings import Limits


class ProxyReply:
    """Keeps everything for the end."""

    def __init__(self, writer: Writer, limits: Limits) -> None:
        self.backlog, self.writer = Backlog(limits), writer
        self.hit: Hit | None = None
        self.headers: Mapping[str, str] = {}
        self.ended = False
        self._unsent = bytearray()
        self._reader = trio.lowlevel.ParkingLot()

    def put(self, event: TurnEvent) -> None:
        if isinstance(event, Hit):
            self.hit = event
        elif isinstance(event, Ended):
            self.ended = True
            self._reader.unpark()

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        """The draft has them."""

    def committed(self, draft: Draft) -> bool:
        return self.writer.committed

    async def take(self) -> bytes:
        """What can go out now. Empty only once the turn has ended."""
        while not (self._unsent or self.ended):
            await self._reader.park()
        data = bytes(self._unsent)
        self._unsent.clear()
        self.backlog.taken(len(data))
        return data


class StreamedReply(ProxyReply):
    """Passes on the turn's own stream as it comes, though never a candidate's."""

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        if draft.candidate is None and (data := self.writer.relay(frames, draft.receiving)):
            self.headers = draft.receiving.headers
            self._unsent += data
            self.backlog.weight += len(data)
            self._reader.unpark()
