"""Reads a server's stream in the format of Messages."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from turnward.protocol.codec import drop_none, without
from turnward.protocol.conversation import AnyBlock, ToolUse
from turnward.protocol.formats.base import Frame, Part, Reader, TokenCount, event_name
from turnward.protocol.formats.charges import charges_in
from turnward.protocol.formats.failures import stream_failure
from turnward.protocol.formats.messages.content import block_of
from turnward.protocol.message import Opaque
from turnward.protocol.results import Spend

_FINISHES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


class _Delta(Struct):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Opaque | None = None
    stop_reason: str | None = None
    type: str = ""


class _Event(Struct):
    type: str = ""
    index: int = 0
    delta: Raw = Raw(b"{}")
    content_block: Opaque = {}
    message: Any = None
    usage: Opaque | None = None
    error: Any = None
    incomplete: bool | None = None


class _Thinking(Struct):
    thinking_tokens: TokenCount | None = None


class _Usage(Struct):
    type: str | None = None
    """Of one of the `iterations`."""
    iterations: "list[_Usage] | None" = None
    output_tokens_details: _Thinking | None = None
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None


_BILLED_APART = ("compaction", "advisor_message")
"""The kinds of iteration whose tokens are not among the reply's own."""
_decode = msgspec.json.Decoder(_Event).decode
_decode_delta = msgspec.json.Decoder(_Delta).decode


class MessagesReader(Reader):
    """Keeps the opening `message` and the two closing events in `native`, for the writer to send last."""

    format = "messages"

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, AnyBlock] = {}
        self._inputs: dict[int, str] = {}
        """What a call opened with, which stands if no piece of its input follows."""

    def events(self, data: bytes) -> Iterator[tuple[str, bytes]]:
        for name, payload in super().events(data):
            if "message" in self.reply.native:
                yield name, payload
            else:
                yield from _unpacked(name, payload)

    def read(self, name: str, payload: bytes) -> Frame | None:
        if payload == b"[DONE]":
            return None
        event = _decode(payload)
        parts = []
        kind = event.type or name
        block = self._blocks.get(event.index)
        match kind:
            case _ if kind == "error" or event.error:
                raise stream_failure(payload)
            case "content_block_delta" if block:
                parts = [Part(block, self._text(event, block))]
            case "content_block_start":
                parts = [self._start(event)]
            case "content_block_stop" if block:
                parts = [Part(block, self._inputs.pop(event.index, ""))]
                if event.incomplete:
                    self.reply.withdrawn.append(block)
            case "message_start":
                self._begin(msgspec.convert(event.message, Opaque))
            case "message_delta":
                self._end(event, payload)
                return None
            case "message_stop":
                self.reply.native["stop"] = msgspec.json.decode(payload)
                self.done = True
                return None
        return Frame(parts, payload, event_name(kind))

    def _begin(self, message: Opaque) -> None:
        self.reply.native["message"] = message
        usage = msgspec.convert(message.get("usage") or {}, Opaque)
        spend = _spend_of(msgspec.convert({"output_tokens": 0} | drop_none(**usage), _Usage))
        if spend and spend.input_tokens:  # Some servers send 0 here, and the real count at the end.
            self.opening_spend = spend
            self.charges = charges_in(usage)._replace(cost=None)  # A cost so early is not the reply's.

    def _start(self, event: _Event) -> Part:
        block = block_of(event.content_block)
        self._blocks[event.index] = block
        if isinstance(block, ToolUse):
            self._inputs[event.index] = block.text
            return Part(block, "")
        return Part(block, block.text)

    def _text(self, event: _Event, block: AnyBlock) -> str:
        delta = _decode_delta(event.delta)
        if delta.signature:
            block.native["signature"] = delta.signature
        if delta.citation:
            block.native["citations"] = [*(block.native.get("citations") or ()), delta.citation]
        if delta.type == "compaction_delta":
            block.native |= without(msgspec.json.decode(event.delta), "type")
        if delta.partial_json:
            self._inputs.pop(event.index, None)
        return delta.text or delta.thinking or delta.partial_json or ""

    def _end(self, event: _Event, payload: bytes) -> None:
        native = self.reply.native
        reason = _decode_delta(event.delta).stop_reason
        native["end"] = msgspec.json.decode(payload)
        if reason:
            self.reply.finish = _FINISHES.get(reason, reason)
        opening = msgspec.convert(native.get("message", {}).get("usage") or {}, Opaque)
        native["usage"] = opening | drop_none(**event.usage or {})
        usage = msgspec.convert(native["usage"], _Usage)
        self.reply.spend = _spend_of(usage)
        self.charges = charges_in(native["usage"])
        self.side_spend = Spend()
        for iteration in usage.iterations or ():
            if iteration.type in _BILLED_APART and (spend := _spend_of(iteration)):
                self.side_spend.add(replace(spend, calls=0))


def _unpacked(name: str, payload: bytes) -> list[tuple[str, bytes]]:
    """An event, or the usual events for a reply that came whole in its `message_start`."""
    start = _decode(payload) if b"message_start" in name.encode() + payload else _Event()
    message = msgspec.convert(start.message or {}, Opaque)
    if not (message.get("content") or message.get("stop_reason")):
        return [(name, payload)]
    events: list[Opaque] = [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    ]
    for index, block in enumerate(msgspec.convert(message.get("content") or [], list[Opaque])):
        events += [event | {"index": index} for event in _events_of(block)]
    if message.get("stop_reason"):
        ending = {key: message.get(key) for key in ("stop_reason", "stop_sequence")}
        events.append({"type": "message_delta", "delta": ending, "usage": message.get("usage") or {}})
    return [(event["type"], msgspec.json.encode(event)) for event in events]


def _events_of(block: Opaque) -> list[Opaque]:
    """Some clients read a block's text and input only from its deltas."""
    deltas = []
    if "input" in block:
        deltas.append(
            {"type": "input_json_delta", "partial_json": msgspec.json.encode(block["input"]).decode()}
        )
        block = block | {"input": {}}
    for name in ("text", "thinking", "signature"):
        if name in block:
            deltas.append({"type": f"{name}_delta", name: block[name]})
            block = block | {name: ""}
    return [
        {"type": "content_block_start", "content_block": block},
        *({"type": "content_block_delta", "delta": delta} for delta in deltas),
        {"type": "content_block_stop"},
    ]


def _spend_of(usage: _Usage) -> Spend | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    read = usage.cache_read_input_tokens or 0
    written = usage.cache_creation_input_tokens or 0
    spend = Spend(
        calls=1,
        input_tokens=usage.input_tokens + read + written,
        output_tokens=usage.output_tokens,
        cached_tokens=read,
        reasoning_tokens=(usage.output_tokens_details or _Thinking()).thinking_tokens or 0,
        cache_write_tokens=written,
    )
    return spend if min(spend.input_tokens, spend.output_tokens) >= 0 else None
