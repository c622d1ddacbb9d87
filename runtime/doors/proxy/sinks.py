"""Where a proxied turn's output goes: to its client as it comes, or all at the end."""

import re
from collections import Counter
from collections.abc import Mapping

import trio

from turnward.actors.turn.sink import AfterACut, Backlog
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.draft import Draft
from turnward.protocol.events import Ended, Hit, TurnEvent
from turnward.protocol.formats.base import NOTICE_MARK, Frame, Writer, has_tools
from turnward.protocol.settings import Limits
from turnward.runtime.doors.proxy.endings import in_a_fence
from turnward.runtime.doors.proxy.intake import Intake

_OPENING_TAG = re.compile(r"^[ \t]*<(?!think)([\w-]+)[ >]", re.MULTILINE)
RETRIED = f"\n\n{NOTICE_MARK}cut a loop here. The reply goes on.]\n\n"


class ProxyReply:
    """The sink of a proxied turn that is not streamed. It keeps everything for the end."""

    def __init__(self, writer: Writer, limits: Limits, intake: Intake) -> None:
        self.may_be_retried = True
        self._intake = intake
        self._has_the_request = True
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
        """The draft has the frames, so this only frees the request if it will not be sent again."""
        if self.may_be_retried or not self._has_the_request or draft.candidate is not None:
            return
        if any(part.text for frame in frames for part in frame.parts):
            self._intake.let_go()
            self._has_the_request = False

    def after_a_cut(self, draft: Draft) -> AfterACut:
        """A summary that is mended would be half of one and a hurried end."""
        if not self._has_the_request:
            return "end"
        return "begin_again" if self._intake.is_for_a_summary else "mend"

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

    def _send(self, data: bytes, draft: Draft) -> None:
        self.working = True
        self.headers = draft.receiving.headers
        self._unsent += data
        self.backlog.weight += len(data)
        self._reader.unpark()


class HeldReply(ProxyReply):
    """The sink of a streamed summary. Its client gets keep-alives until the summary is known to be whole."""

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        super().stream(frames, draft)
        if not self.working and any(frame.parts for frame in frames):
            self._send(b"", draft)


class StreamedReply(ProxyReply):
    """The sink of a streamed one. It passes on the turn's own stream as it comes, but never a candidate's."""

    _goes_on = False
    """A reply was abandoned after its text went out, and the next one has not begun."""

    def put(self, event: TurnEvent) -> None:
        super().put(event)
        if isinstance(event, Hit) and event.cancelled and event.candidate is None:
            self._goes_on = self.writer.committed

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        if draft.candidate is not None:
            return
        data = b""
        if self._goes_on:
            self._goes_on = False
            data = self.writer.break_off("" if self.hit and self.hit.stream == "tool" else RETRIED)
        data += self.writer.relay(frames, draft.receiving)
        super().stream(frames, draft)
        if data or (not self.working and any(frame.parts for frame in frames)):
            self._send(data, draft)

    def after_a_cut(self, draft: Draft) -> AfterACut:
        """A client with no tools may parse or apply the text, so our line must not land inside that."""
        if not (self._has_the_request and self.writer.committed):
            return super().after_a_cut(draft)
        request = ModelRequest(original=self._intake.original)
        if _is_half_written(draft.reply().text) and not has_tools(request):
            return "end"
        return "go_on"


def _is_half_written(text: str) -> bool:
    """Whether it ends inside a block of code, an element or a JSON value."""
    unclosed = Counter(_OPENING_TAG.findall(text)) - Counter(re.findall(r"</([\w-]+)>", text))
    return bool(unclosed) or in_a_fence(text) or text.lstrip().startswith(("{", '["', "[{", "[\n"))
