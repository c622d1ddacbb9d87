"""The wire formats, behind one interface. A format is a package here, and a line in `FORMATS`. Pure."""

from itertools import chain, takewhile

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.conversation import Completion, Entry, Foreign, ModelRequest, Original, Text
from turnward.protocol.formats import chat, messages, responses
from turnward.protocol.formats.asides import with_words
from turnward.protocol.formats.base import Format, field_of, messages_in
from turnward.protocol.formats.call_ids import ids_in
from turnward.protocol.formats.chat.request import with_its_history_read, with_params
from turnward.protocol.formats.files import with_files_in, without_files, without_tools_images
from turnward.protocol.formats.order import with_one_prompt, with_one_system
from turnward.protocol.formats.quirks import OF_THE_HISTORY, adapted
from turnward.protocol.formats.responses.history import asks_to_compact, items_in
from turnward.protocol.formats.signatures import unsealed
from turnward.protocol.message import Opaque
from turnward.protocol.settings import FormatName, Target

OPENING_MESSAGES = 8
MAX_ID_CHARS = 512
BRIEFING_TAG = "earlier_attempt"
"""The element that holds a briefing, by which the guard and the verifier know that no person said it."""
LARGE_FIELD_BYTES = 128 * 2**10
FORMATS: dict[FormatName, Format] = {
    "chat": chat.FORMAT,
    "messages": messages.FORMAT,
    "responses": responses.FORMAT,
}


def body_for(request: ModelRequest, target: Target) -> list[bytes | memoryview]:
    """The JSON of a request, in pieces. A large field is a piece alone, so that requests can share it."""
    original = request.original
    if original and original.format != target.api:
        request = _translated(request, original, target)
    elif original and target.api == "chat" and target.quirks & OF_THE_HISTORY:
        request = with_its_history_read(request, original, target)
    elif not original:
        request = replace(request, entries=with_one_prompt(with_files_in(target.api, request.entries)))
    if request.params and target.api != "chat":
        request = with_params(request)
    request = adapted(request, target.quirks)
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


def _translated(additions: ModelRequest, original: Original, target: Target) -> ModelRequest:
    """A client's request in no format. What turnward adds fills each field that the client left unset."""
    kept = replace(original, fields=without(original.fields, *original.droppable))
    request = FORMATS[original.format].parse(kept)
    request.entries = _history_for(target, request)
    request.asides = [*request.asides, *additions.asides]
    if additions.tool_choice:  # A candidate may call no tool, whatever the client asked.
        request.tool_choice = additions.tool_choice
        request.forced_tool = None
    if not request.max_output_tokens or "no_clients_limit" in target.quirks:  # A client's 0 sets no limit.
        request.max_output_tokens = None
    unset = ModelRequest()
    for name in ModelRequest.__struct_fields__:
        if name != "original" and getattr(request, name) == getattr(unset, name):
            setattr(request, name, getattr(additions, name))
    return request


def _history_for(target: Target, request: ModelRequest) -> list[Entry]:
    """A client's conversation, in a form that a model of any vendor takes."""
    entries = with_one_system(map(unsealed, request.entries))
    entries = with_files_in(target.api, entries)
    if "no_files" in target.quirks and request.tools:  # Someone who only asks about a file gets the refusal.
        entries = without_files(entries)
    if "no_tools_images" in target.quirks:
        entries = without_tools_images(entries)
    return entries


def is_paused(request: ModelRequest) -> bool:
    """Whether the server is to go on with a call of its own. Nothing can be said until it has."""
    last = [block for entry in entries_of(request, 1)[-1:] for block in entry.blocks[-1:]]
    return any(isinstance(block, Foreign) and block.server_call for block in last)


def is_structured(request: ModelRequest) -> bool:
    """Whether the answer is to be one JSON value."""
    if original := request.original:
        return FORMATS[original.format].structured(original)
    return bool(request.output) or request.params.get("response_format") not in (None, {"type": "text"})


def only_compacts(request: ModelRequest) -> bool:
    original = request.original
    return bool(original and original.format == "responses" and asks_to_compact(original))


def kept_by_the_server(request: ModelRequest) -> str | None:
    """The field with which a request is added to a conversation that its server keeps, if it has one."""
    for name in ("conversation", "thread"):
        if request.params.get(name) or (request.original and field_of(request.original, name)):
            return name
    return None


def continued_from(request: ModelRequest) -> str | None:
    """The name under which the server keeps what a client's request leaves out of its conversation."""
    if not (original := request.original):
        return None
    match field_of(original, "previous_response_id") or field_of(original, "conversation"):
        case str(name) | {"id": str(name)}:
            return name[:MAX_ID_CHARS]
    match field_of(original, "thread"):
        case {"previous_message_id": str(name)}:
            return name[:MAX_ID_CHARS]
    return None


def stored_as(request: ModelRequest, reply: Completion) -> str | None:
    """What `continued_from` will give for a request that goes on from this reply, if one can."""
    original = request.original
    if not (original and original.format == reply.origin):
        return None
    if field_of(original, "conversation"):
        return continued_from(request)
    match reply.native:
        case {"response": {"id": str(name)}} if field_of(original, "store") is not False:
            return name[:MAX_ID_CHARS]
        case {"message": {"id": str(name)}} if field_of(original, "thread"):
            return name[:MAX_ID_CHARS]
    return None


def used_call_ids(request: ModelRequest, target: Target) -> set[str] | None:
    """The ids that a reply must not give its calls. None if the reply is not ours to change."""
    original = request.original
    if not original or original.format == target.api:
        return None
    return ids_in(memoryview(original.fields.get(FORMATS[original.format].history, b"")))


def headers_for(request: ModelRequest, target: Target) -> dict[str, str]:
    return FORMATS[target.api].headers(request, target)


def entries_of(request: ModelRequest, last: int | None = None) -> list[Entry]:
    """The conversation, or at least its `last` messages, at a cost that does not grow with the rest."""
    return entries_within(request, slice(None if last is None else -last, None))


def entries_within(request: ModelRequest, window: slice) -> list[Entry]:
    if original := request.original:
        return FORMATS[original.format].entries(original, window)
    return request.entries[window]


def raw_messages(original: Original) -> list[Raw]:
    """A client's conversation, split into the messages that a window counts."""
    if original.format == "responses":
        return items_in(original)
    return messages_in(original, FORMATS[original.format].history)


def opening_of(request: ModelRequest) -> list[Entry]:
    """What came before the model first replied."""
    messages = (entries_within(request, slice(at, at + 1)) for at in range(OPENING_MESSAGES))
    entries = chain.from_iterable(messages)
    return list(takewhile(lambda entry: entry.role != "assistant", entries))


def add_briefing(original: Original, words: str) -> None:
    """Add words to the end of the task in a client's request.

    An aside is said once. A briefing is in the same place in every request, so the model always has it, and a
    cached prompt and signed thinking stay good.
    """
    format = FORMATS[original.format]
    task = _place_of_the_task(original)
    if task is None or continued_from(ModelRequest(original=original)):
        return
    messages = list(raw_messages(original))
    message: Opaque = codec.decode(messages[task], Opaque)
    element = f"<{BRIEFING_TAG}>\n{words.replace(BRIEFING_TAG, 'attempt')}\n</{BRIEFING_TAG}>"
    message["content"] = with_words(message.get("content"), element, format.text_part)
    messages[task] = Raw(msgspec.json.encode(message))
    original.messages = messages
    original.fields[format.history] = Raw(msgspec.json.encode(messages))


def _place_of_the_task(original: Original) -> int | None:
    """That of the user's last words before the model first replied."""
    place = None
    for at in range(OPENING_MESSAGES):
        for entry in FORMATS[original.format].entries(original, slice(at, at + 1)):
            if entry.role == "assistant":
                return place
            if entry.role == "user" and any(isinstance(block, Text) for block in entry.blocks):
                place = at
    return place
