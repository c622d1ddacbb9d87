"""Reads a server's stream in the format of Responses."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from turnward.protocol.codec import without
from turnward.protocol.conversation import AnyBlock, Declined, ToolUse
from turnward.protocol.formats.base import Frame, Part, Reader, TokenCount, event_name
from turnward.protocol.formats.charges import charges_in
from turnward.protocol.formats.chat.dialects import DIALECTS, dialect_of
from turnward.protocol.formats.failures import stream_failure
from turnward.protocol.formats.responses.items import block_of_item, text_of_item
from turnward.protocol.message import Opaque
from turnward.protocol.results import Spend
from turnward.protocol.settings import Target

_TEXT_DELTAS = {
    f"response.{name}.delta"
    for name in (
        "output_text",
        "reasoning_text",
        "reasoning_summary_text",
        "function_call_arguments",
        "custom_tool_call_input",
    )
}
_INCOMPLETE = {"max_output_tokens": "length"}


class _Event(Struct):
    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    delta: Any = None
    logprobs: list[Raw] | None = None
    item: Opaque | None = None
    response: Opaque | None = None
    error: Any = None


class _Details(Struct):
    cached_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None


class _Usage(Struct):
    input_tokens: TokenCount
    output_tokens: TokenCount
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Why(Struct):
    reason: str = "max_output_tokens"


class _Response(Struct):
    status: str | None = None
    incomplete_details: _Why | None = None
    output: list[Opaque] | None = None


_decode = msgspec.json.Decoder(_Event).decode


class ResponsesReader(Reader):
    """Makes a block of each item. It keeps the latest `response` and the closing event in `native`."""

    format = "responses"

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.reply.forgiving = dialect_of(target) is DIALECTS["openai"]
        self._blocks: dict[int | str | None, AnyBlock] = {}
        """By index and by id: llama.cpp sends no index, and some servers change the id."""
        self._streamed: set[int] = set()
        self._declined = Declined()

    def read(self, name: str, payload: bytes) -> Frame | None:
        if payload == b"[DONE]":
            return None
        event = _decode(payload)
        parts = []
        kind = event.type or name
        key = event.item_id or str((event.item or {}).get("id"))
        block = self._blocks.get(key if event.output_index is None else event.output_index)
        if event.response:
            self.reply.native["response"] = event.response
        match kind:
            case _ if kind in _TEXT_DELTAS and block and isinstance(event.delta, str):
                self._streamed.add(id(block))
                self.reply.logprobs += event.logprobs or ()
                parts = [Part(block, event.delta)]
            case _ if kind in ("error", "response.failed") or event.error:
                cause = (event.response or {}).get("error")
                self._count((event.response or {}).get("usage"))
                raise stream_failure(msgspec.json.encode({"error": cause}) if cause else payload)
            case "response.refusal.delta" if block:
                parts = [Part(block, ""), Part(self._declined, str(event.delta))]
            case "response.output_item.added" if event.item:
                block = self._add(event.item, event.output_index)
                parts = [Part(block, "")]
            case "response.output_item.done" if event.item:
                parts = [self._finish(block or self._add(event.item, event.output_index), event.item)]
            case "response.completed" | "response.incomplete":
                return self._end(kind, event.response or {}, payload)
            case _ if block:
                parts = [Part(block, "")]
        return Frame(parts, payload, event_name(kind))

    def _add(self, item: Opaque, index: int | None) -> AnyBlock:
        block = block_of_item(item)
        self._blocks[index] = block
        self._blocks[str(item.get("id"))] = block
        return block

    def _finish(self, block: AnyBlock, item: Opaque) -> Part:
        """The end of an item, with its text if none of that came as deltas."""
        block.native = item
        text = "" if id(block) in self._streamed else text_of_item(item)
        self._streamed.add(id(block))
        return Part(block, text)

    def _end(self, kind: str, fields: Opaque, payload: bytes) -> Frame:
        response = msgspec.convert(fields, _Response)
        reply = self.reply
        reply.native["end"] = without(msgspec.json.decode(payload), "response")
        self.done = True
        parts = []
        if not self._blocks:  # Some servers send nothing else.
            parts = [self._finish(self._add(item, None), item) for item in response.output or ()]
        if kind == "response.incomplete" or response.status == "incomplete":
            reason = (response.incomplete_details or _Why()).reason
            reply.finish = _INCOMPLETE.get(reason, reason)
        elif any(isinstance(block, ToolUse) for block in self._blocks.values()):
            reply.finish = "tool_calls"
        else:
            reply.finish = "stop"
        self._count(fields.get("usage"))
        return Frame(parts)

    def _count(self, fields: object) -> None:
        if fields and (spend := spend_in(fields)):
            self.reply.spend = spend
            self.charges = charges_in(fields, self.reply.native.get("response", {}).get("service_tier"))


def spend_in(fields: object) -> Spend | None:
    usage = msgspec.convert(fields, _Usage)
    if min(usage.input_tokens, usage.output_tokens) < 0:
        return None
    read = usage.input_tokens_details or _Details()
    written = usage.output_tokens_details or _Details()
    return Spend(
        calls=1,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=read.cached_tokens or 0,
        reasoning_tokens=written.reasoning_tokens or 0,
        cache_write_tokens=read.cache_write_tokens or 0,
    )
