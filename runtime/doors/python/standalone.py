"""The guard alone: no runtime, no model and no event loop."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from turnward.actors.guard.steps.memory import trail_of
from turnward.actors.guard.steps.review import Review, hit_of
from turnward.actors.guard.steps.stuck import finding_in
from turnward.actors.guard.watch import Watch
from turnward.protocol.codec import patched, validated
from turnward.protocol.conversation import Entry, ModelRequest, Stream
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.formats.recordings import recorded
from turnward.protocol.message import Message
from turnward.protocol.settings import GuardSettings
from turnward.runtime.doors.python.options import GuardOptions

Conversation = Sequence[Message | Mapping[str, Any]] | Mapping[str, Any]
"""A history in any of the three formats, a request that holds one, or an ATIF trajectory."""


class Guard:
    """The guard alone, for text from anywhere. It needs no runtime, and reads no file and no variable.

    Keyword arguments are the settings under `guard`.
    """

    def __init__(self, **settings: Unpack[GuardOptions]) -> None:
        self._settings = patched(GuardSettings(), settings)
        self._watches: dict[Stream, Watch] = {}

    def feed(self, more: str | Conversation, /, stream: Stream = "answer") -> Hit | None:
        """Check the next piece of text, or a whole conversation. Only a stream's first hit is returned."""
        if not isinstance(more, str):
            return Review.of(_entries(more), self._settings).hit
        if stream not in self._watches:
            self._watches[stream] = Watch(self._settings, stream)
        finding = self._watches[stream].feed(more)
        return hit_of(finding, stream) if finding else None

    def finish(self) -> Hit | None:
        """The reply has ended: check its last line too. What is fed next is a new reply."""
        watches = self._watches
        self._watches = {}
        for stream, watch in watches.items():
            if finding := watch.finish():
                return hit_of(finding, stream)
        return None

    def stuck(self, conversation: Conversation) -> Hit | None:
        """Whether an agent is stuck now, as the gateway asks before each step."""
        entries = _entries(conversation)
        request = ModelRequest(entries=entries)
        loop = finding_in(trail_of(request, self._settings), request, self._settings)
        if not loop:
            return None
        replies = [entry for entry in entries if entry.role == "assistant"]
        return hit_of(loop, "tool", len(replies))


def _entries(conversation: Conversation) -> list[Entry]:
    recording = recorded(validated(conversation, object))
    if recording is None:
        raise TurnwardError(
            "bad_message", "That is neither text, a list of messages, nor an ATIF trajectory."
        )
    return recording.entries
