"""Reads a server's stream in the format of Messages."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from turnward.protocol.codec import drop_none
from turnward.protocol.conversation import AnyBlock, ToolUse
from turnward.protocol.formats.base import Frame, Part, Reader, TokenCount, event_name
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


class _Event(Struct):
    type: str = ""
    index: int = 0
    delta: Raw = Raw(b"{}")
    content_block: Opaque = {}
    message: Any = None
    usage: Opaque | None = None
    error: Any = None


class _Usage(Struct):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None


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
        spend = _spend_of({"output_tokens": 0} | drop_none(**usage))
        if spend and spend.input_tokens:  # Some servers send 0 here, and the real count at the end.
            self.opening_spend = spend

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
        self.reply.spend = _spend_of(native["usage"])


def _spend_of(fields: Opaque) -> Spend | None:
    usage = msgspec.convert(fields, _Usage)
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    read = usage.cache_read_input_tokens or 0
    written = usage.cache_creation_input_tokens or 0
    spend = Spend(
        calls=1,
        input_tokens=usage.input_tokens + read + written,
        output_tokens=usage.output_tokens,
        cached_tokens=read,
        cache_write_tokens=written,
    )
    return spend if min(spend.input_tokens, spend.output_tokens) >= 0 else None
