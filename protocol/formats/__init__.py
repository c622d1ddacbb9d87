"""The wire formats, behind one interface. A format is a package here, and a line in `FORMATS`. Pure."""

from itertools import takewhile

import msgspec
from msgspec import Raw

from turnward.protocol import codec
from turnward.protocol.conversation import Entry, ModelRequest, Original
from turnward.protocol.formats import chat, messages, responses
from turnward.protocol.formats.base import Format
from turnward.protocol.formats.chat.request import with_params
from turnward.protocol.formats.quirks import adapted
from turnward.protocol.message import Opaque
from turnward.protocol.settings import FormatName, Target

OPENING_MESSAGES = 8
LARGE_FIELD_BYTES = 128 * 2**10
FORMATS: dict[FormatName, Format] = {
    "chat": chat.FORMAT,
    "messages": messages.FORMAT,
    "responses": responses.FORMAT,
}


def body_for(request: ModelRequest, target: Target) -> list[bytes | memoryview]:
    """The JSON of a request, in pieces. A large field is a piece alone, so that requests can share it."""
    request = adapted(request, target.quirks)
    if request.original and request.original.format != target.api:
        request = _translated(request, request.original)
    if request.params and target.api != "chat":
        request = with_params(request)
    body = target.params | FORMATS[target.api].render(request, target) | request.params
    if request.sample and isinstance(seed := codec.validated(body.get("seed"), object), int):
        body["seed"] = seed + request.sample
    return _in_pieces(body)


def _in_pieces(body: Opaque) -> list[bytes | memoryview]:
    pieces: list[bytes | memoryview] = []
    small = bytearray(b"{")
    for place, (name, value) in enumerate(body.items()):
        if place:
            small += b","
        small += codec.packed(name, msgspec.json.encode) + b":"
        encoded = memoryview(value) if isinstance(value, Raw) else codec.packed(value, msgspec.json.encode)
        if len(encoded) < LARGE_FIELD_BYTES:
            small += encoded
        else:
            pieces += [bytes(small), encoded]
            small.clear()
    return [*pieces, bytes(small + b"}")]


def _translated(additions: ModelRequest, original: Original) -> ModelRequest:
    """A client's request in no format. What turnward adds fills each field that the client left unset."""
    request = FORMATS[original.format].parse(original)
    request.entries += additions.entries
    if additions.tool_choice:  # A candidate may call no tool, whatever the client asked.
        request.tool_choice = additions.tool_choice
        request.forced_tool = None
    request.max_output_tokens = request.max_output_tokens or None  # A client's 0 sets no limit of its own.
    unset = ModelRequest()
    for name in ModelRequest.__struct_fields__:
        if name != "original" and getattr(request, name) == getattr(unset, name):
            setattr(request, name, getattr(additions, name))
    return request


def headers_for(request: ModelRequest, target: Target) -> dict[str, str]:
    return {**FORMATS[target.api].headers(request, target), **target.headers}


def entries_of(request: ModelRequest, last: int | None = None) -> list[Entry]:
    """The conversation, or at least its `last` messages, at a cost that does not grow with the rest."""
    window = slice(None if last is None else -last, None)
    if original := request.original:
        return FORMATS[original.format].entries(original, window) + request.entries
    return request.entries[window]


def opening_of(request: ModelRequest) -> str:
    """The last thing that the user said before the model first replied."""
    window = slice(OPENING_MESSAGES)
    if original := request.original:
        entries = FORMATS[original.format].entries(original, window)
    else:
        entries = request.entries[window]
    opening = takewhile(lambda entry: entry.role != "assistant", entries)
    said = [entry.text for entry in opening if entry.role == "user"]
    return said[-1] if said else ""
