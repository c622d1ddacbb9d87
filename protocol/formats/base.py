"""The interface of a wire format, and what the formats share.

One `Format` serves the upstream, which writes requests and reads streams, and the proxy, which reads requests
and writes streams. Server-sent events are split as bytes, since splitting text would also cut JSON at U+2028
and U+0085.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from turnward.protocol import codec
from turnward.protocol.codec import drop_none
from turnward.protocol.conversation import AnyBlock, Completion, Entry, Foreign, ModelRequest, Original
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats.charges import Charges
from turnward.protocol.message import MAX_MESSAGES, Opaque, ToolSpec
from turnward.protocol.results import Spend, Usage
from turnward.protocol.settings import FormatName, Target

T = TypeVar("T")

MAX_EVENT_BYTES = 16 * 2**20
_skim = msgspec.json.Decoder(Raw).decode


class SseParser:
    """Splits a stream into events.

    Some servers omit the blank line, so data that is whole JSON is an event.
    """

    def __init__(self) -> None:
        self._partial = bytearray()
        self._data = bytearray()
        self._name = ""
        self._after_return = False

    def feed(self, data: bytes) -> list[tuple[str, bytes]]:
        """The name and data of each event."""
        events = []
        for line in self._lines(data):
            field, _, value = line.partition(b":")
            if field in (b"data", b"\xef\xbb\xbfdata"):
                value = value.strip()
                if self._data or not _is_whole(value):
                    self._data += value
                else:
                    events.append((self._name, value))
            elif field == b"event":
                self._name = value.strip().decode(errors="replace")
            elif field == b"error":  # Older llama.cpp builds.
                events.append(("error", b'{"error":%b}' % value))
            elif not line:
                if self._data:
                    events.append((self._name, bytes(self._data)))
                    self._data.clear()
                self._name = ""
        if len(self._partial) + len(self._data) > MAX_EVENT_BYTES:
            raise TurnwardError("bad_response", f"The server sent an event of over {MAX_EVENT_BYTES} bytes.")
        return events

    def _lines(self, data: bytes) -> list[bytes]:
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        lines = data.splitlines()
        rest = b"" if not data or data.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return lines


def _is_whole(data: bytes) -> bool:
    try:
        _skim(data)
    except (msgspec.DecodeError, RecursionError):
        return data == b"[DONE]"
    return True


def sse_event(data: object, name: str = "") -> bytes:
    """One event of a stream of ours. Data that is bytes is taken as JSON already."""
    encoded = data if isinstance(data, bytes) else msgspec.json.encode(data)
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), encoded)
    return b"data: %b\n\n" % encoded


NOTICE_MARK = "[turnward "
MAX_STREAM_BYTES = 256 * 2**20
TokenCount = Annotated[int, Meta(ge=-(2**53), le=2**53)]


_Messages = Annotated[list[Raw], Meta(max_length=MAX_MESSAGES)]


class Part(NamedTuple):
    """More of a block's text. With none, it only says that the block is there."""

    block: AnyBlock
    text: str


class Frame(NamedTuple):
    """One event of a stream. The guard reads `parts`, and a client of the same format gets `raw`."""

    parts: list[Part]
    raw: bytes = b""
    """Empty if the event was cut, or is our own."""
    kind: str = ""


class Reader:
    """Bytes to frames. It notes in `reply` all that the stream says besides the text of its blocks."""

    format: ClassVar[FormatName]

    def __init__(self) -> None:
        self.reply = Completion(origin=self.format)
        self.done = False
        self.opening_spend: Spend | None = None
        """The prompt's tokens, from a server that tells them before it replies."""
        self.side_spend = Spend()
        """What the server bills beside the reply, such as for compacting the conversation."""
        self.charges = Charges()
        self.error: TurnwardError | None = None
        """Kept, not raised, so that the text before it in the same read is still delivered."""
        self._sse = SseParser()
        self._head = b""
        self._size = 0

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that this read of the stream completes. A fault is kept in `error`."""
        frames = []
        self._head = self._head or data[:64]
        self._size += len(data)
        try:
            if self._size > MAX_STREAM_BYTES:
                raise TurnwardError("too_large", f"The stream is over {MAX_STREAM_BYTES} bytes.")
            for name, payload in self.events(data):
                if not self.done and (frame := self.read(name, payload)):
                    frames.append(frame)
        except TurnwardError as error:
            self.error = error
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self.error = TurnwardError("bad_response", f"The server sent an unreadable chunk: {error}")
        return frames

    def flush(self) -> list[Frame]:
        """At the end of the body, which must have said how the reply ended."""
        frames = self.feed(b"\n\n")
        if self.reply.finish is None and not self.error:
            if self._head.lstrip().startswith(b"<"):
                message = "The server sent a web page. Should `base_url` end in /v1?"
                self.error = TurnwardError("bad_response", message)
            else:
                self.error = TurnwardError("upstream_unavailable", "The stream ended with no finish_reason.")
        return frames

    def events(self, data: bytes) -> Iterable[tuple[str, bytes]]:
        """The name and data of each event that this read completes."""
        return self._sse.feed(data)

    def read(self, name: str, payload: bytes) -> Frame | None:
        """One event of the stream as a frame, or None if it is not to be passed on."""
        raise NotImplementedError


def event_name(kind: str) -> str:
    """The kind of an event, if it can safely go into a line of our own stream."""
    return kind if kind.isprintable() else ""


class Closing(NamedTuple):
    """How a proxied turn ended."""

    reply: Completion
    usage: Usage
    """The whole turn's. That of the request which was delivered is the reply's `spend`."""
    report: Opaque
    """The reply's `turnward` field."""
    notice: str = ""
    """Ends its text, and makes it a reply that stops normally."""

    @property
    def finish(self) -> str:
        if self.notice:
            return "stop"
        return "tool_calls" if self.reply.calls else self.reply.finish or "length"

    @property
    def delivered(self) -> Spend:
        """What an agent reads as the size of its context."""
        return self.reply.spend or Spend()

    def as_the_server_ended_it(self, name: FormatName) -> bool:
        return self.reply.origin == name and self.reply.finish is not None and not self.notice


class Writer(Protocol):
    """One reply to a proxy's client. Tool calls wait for the end, so that a cut one never arrives."""

    committed: bool
    """Answer text has gone out, and cannot be taken back."""
    renamed: tuple[str, str] | None
    """The id that the client was given and the server's own, if it stores the reply under another."""

    def relay(self, frames: list[Frame], reply: Completion) -> bytes:
        """What can go out now. A new `reply` means that the model is being asked again."""

    def break_off(self, line: str) -> bytes:
        """The rest of a reply that was abandoned after its text went out, and this line. Another follows."""

    def keep_alive(self) -> bytes: ...

    def end(self, closing: Closing) -> bytes:
        """All of the reply that has not gone out, and the end of the stream."""

    def fail(self, failure: Failure) -> bytes:
        """The end of a stream that has begun."""

    def whole(self, closing: Closing) -> Opaque:
        """For a client that did not ask for a stream."""


class Format(NamedTuple):
    """All that the rest of turnward knows of one wire format."""

    path: str
    history: str
    """The field of a request that holds the conversation."""
    admit: Callable[[Original], None]
    """Raises for a client's request that the proxy cannot honour."""
    entries: Callable[[Original, slice], list[Entry]]
    """That part of a client's conversation."""
    parse: Callable[[Original], ModelRequest]
    """All of a client's request, to be put into another format. It refuses what would be lost."""
    structured: Callable[[Original], bool]
    """Whether the client will parse the answer as JSON."""
    restored: Callable[[Original, Target], Opaque]
    """The fields of a client's request, less all that we put into its copies of earlier replies."""
    render: Callable[[ModelRequest, Target], Opaque]
    headers: Callable[[ModelRequest, Target], dict[str, str]]
    """The key, what the format needs, and the route's own."""
    reader: Callable[[Target], Reader]
    writer: Callable[[Original, str, str], Writer]
    """Given the request, the turn's name and the model's."""
    error: Callable[[Failure], Opaque]
    writer_needs: bytes | None = None
    """Marks the messages of a request that its writer reads."""
    text_part: str = "text"
    """The type of a part of the user's that holds text."""


def field_of(original: Original, name: str, kind: Any = Any) -> Any:
    """A field of a client's request, or None."""
    raw = original.fields.get(name)
    if raw is None or raw == _NULL:
        return None
    try:
        return codec.decode(raw, kind)
    except TurnwardError as error:
        raise TurnwardError("bad_message", f"In `{name}`: {error}") from None


def messages_in(original: Original, name: str) -> list[Raw]:
    """The messages of a client's request, split once and not decoded."""
    if original.messages is None:
        original.messages = field_of(original, name, _Messages) or []
    return original.messages


_NULL = Raw(b"null")


def holds(original: Original, name: str, *marks: bytes) -> bool:
    """Whether the JSON of a field has one of these in it. That is far quicker to learn than to decode it."""
    text = bytes(original.fields.get(name, b""))
    return any(mark in text for mark in marks)


def refuse_the_rest(original: Original, known: str) -> None:
    """`known` names the fields that a translation carries, or that it can lose without harm."""
    for name in sorted(original.fields.keys() - {"model", "stream", *known.split()}):
        if field_of(original, name):
            raise untranslatable(f"the field `{name[:80]}`. If it can be left out, name it in `proxy.drop`")


def untranslatable(what: str) -> TurnwardError:
    return TurnwardError(
        "unsupported", f"This model's server speaks another format, which cannot carry {what}."
    )


def converted(value: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise TurnwardError("bad_message", f"In `{where}`: {error}") from None


def own_part(block: Foreign, name: FormatName) -> Opaque:
    """A block that only one format can say, as that format says it."""
    if block.origin != name:
        raise untranslatable(f"content of the type `{block.kind[:80]}`")
    return block.native


def bearer(target: Target) -> dict[str, str]:
    return {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}


def clients_headers(request: ModelRequest, format: FormatName, *prefixes: str) -> dict[str, str]:
    """Those of a client of this format that begin in one of these ways."""
    theirs = request.original.headers if request.original and request.original.format == format else {}
    return {name: value for name, value in theirs.items() if name.startswith(prefixes) and value.isascii()}


def has_tools(request: ModelRequest) -> bool:
    return bool(request.tools or (request.original and field_of(request.original, "tools", list[Raw])))


class Typed(Struct):
    """Any object, of which only the type is read."""

    type: str | None = None


def unsupported(what: str) -> TurnwardError:
    return TurnwardError("unsupported", f"The proxy cannot honour {what}.")


def tool_spec(name: str, description: str | None, parameters: Opaque | None, strict: bool | None) -> ToolSpec:
    return ToolSpec(name, description or "", **drop_none(parameters=parameters, strict=strict))
