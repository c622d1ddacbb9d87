"""The wire formats, behind one interface. Pure."""

import msgspec

from turnward.protocol import codec
from turnward.protocol.conversation import Entry, ModelRequest
from turnward.protocol.formats import chat
from turnward.protocol.formats.base import Format
from turnward.protocol.settings import FormatName, Target

FORMATS: dict[FormatName, Format] = {"chat": chat.FORMAT}


def body_for(request: ModelRequest, target: Target) -> bytes:
    body = FORMATS[target.api].render(request, target)
    if request.sample and isinstance(seed := codec.validated(body.get("seed"), object), int):
        body["seed"] = seed + request.sample
    return codec.packed(body, msgspec.json.encode)


def entries_of(request: ModelRequest, last: int | None = None) -> list[Entry]:
    """The conversation, or at least its `last` messages, at a cost that does not grow with the rest."""
    window = slice(None if last is None else -last, None)
    if original := request.original:
        return FORMATS[original.format].entries(original, window) + request.entries
    return request.entries[window]
