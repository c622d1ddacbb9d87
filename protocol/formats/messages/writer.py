"""Writes a reply in the format of Messages, for a client of the proxy."""

from contextlib import suppress

import msgspec

from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.conversation import (
    AnyBlock,
    Completion,
    Declined,
    Foreign,
    Original,
    Text,
    Thought,
    ToolUse,
)
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats.base import Closing, Frame, sse_event
from turnward.protocol.formats.blockwise import BlockWriter
from turnward.protocol.formats.failures import STATUS_OF_TYPE
from turnward.protocol.formats.messages.content import fields_of
from turnward.protocol.formats.signatures import as_signature
from turnward.protocol.message import Opaque

_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
_TYPE_OF_STATUS = {status: kind for kind, status in STATUS_OF_TYPE.items()} | {503: "overloaded_error"}


def anthropic_error(failure: Failure) -> Opaque:
    with suppress(TurnwardError):
        theirs: Opaque = codec.decode(failure.body or "", Opaque)
        if failure.api == "messages" and theirs.get("type") == "error":
            return theirs
    status = failure.status or failure.consequences.status
    message = failure.message
    if failure.code == "context_overflow":  # Clients shorten their history at these words.
        message = f"prompt is too long. {message}"
    kind = _TYPE_OF_STATUS.get(status, "invalid_request_error" if 400 <= status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": failure.code}}


class MessagesWriter(BlockWriter):
    """One reply, as events or as a whole message."""

    format = "messages"

    def __init__(self, original: Original, turn: str, model: str) -> None:
        super().__init__()
        self._head = {"id": f"msg_{turn}", "type": "message", "role": "assistant", "model": model}
        self._open: dict[int, AnyBlock] = {}

    def keep_alive(self) -> bytes:
        return sse_event({"type": "ping"}, "ping")

    def fail(self, failure: Failure) -> bytes:
        return sse_event(anthropic_error(failure), "error")

    def whole(self, closing: Closing) -> Opaque:
        content = [fields_of(block) for block in closing.reply.sendable if _is_writable(block)]
        if closing.notice and content and content[-1]["type"] == "text":
            content[-1]["text"] += closing.notice
        elif closing.notice:
            content.append({"type": "text", "text": closing.notice})
        end = _end_of(closing)
        delta: Opaque = end["delta"]
        usage = closing.reply.native_in("messages").get("usage", {}) | end["usage"]
        return (
            self._message(closing.reply)
            | delta
            | without(end, "type", "delta")
            | {"content": content, "usage": usage}
        )

    def _message(self, reply: Completion | None) -> Opaque:
        empty: Opaque = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        theirs: Opaque = reply.native_in("messages").get("message", {}) if reply else {}
        return self._head | empty | theirs

    def _event(self, kind: str, /, **fields: object) -> None:
        self._out.append(sse_event({"type": kind, **fields}, kind))

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._event("message_start", message=self._message(self._reply))

    def _pass(self, frame: Frame) -> None:
        data: object = frame.raw
        if frame.kind == "message_start":
            if self._begun:
                return
            self._begun = True
        for block, _ in frame.parts:
            self._begin()
            if frame.kind == "content_block_start":
                self._place(block)
                self._open[id(block)] = block
            elif frame.kind == "content_block_stop":
                self._open.pop(id(block), None)
            if self._renumbering:
                data = codec.decode(frame.raw, Opaque) | {"index": self._places[id(block)]}
        self._out.append(sse_event(data, frame.kind))

    def _is_open(self, block: AnyBlock) -> bool:
        return id(block) in self._open

    def _start(self, block: AnyBlock, fields: Opaque) -> None:
        self._close()
        self._open[id(block)] = block
        self._event("content_block_start", index=self._place(block), content_block=fields)

    def _delta(self, block: AnyBlock, kind: str, **fields: str) -> None:
        self._event("content_block_delta", index=self._places[id(block)], delta={"type": kind, **fields})

    def _write(self, block: Text | Thought | Declined, text: str) -> None:
        name = "thinking" if isinstance(block, Thought) else "text"
        if not self._is_open(block):
            unsigned = {"signature": ""} if isinstance(block, Thought) else {}
            self._start(block, block.native_in("messages") | {"type": name, name: ""} | unsigned)
        self._delta(block, f"{name}_delta", **{name: text})

    def _replay(self, block: AnyBlock) -> None:
        if not _is_writable(block):
            return
        fields = fields_of(block)
        if isinstance(block, Text | Thought | Declined) and fields["type"] != "redacted_thinking":
            self._write(block, block.text)
        elif "input" in fields:
            self._start(block, fields | {"input": {}})
            self._delta(block, "input_json_delta", partial_json=msgspec.json.encode(fields["input"]).decode())
        else:
            self._start(block, fields)

    def _close(self) -> None:
        for block in self._open.values():
            if isinstance(block, Thought) and (signature := fields_of(block).get("signature")):
                self._delta(block, "signature_delta", signature=signature)
            self._event("content_block_stop", index=self._places[id(block)])
        self._open.clear()

    def _finish(self, closing: Closing) -> None:
        self._out.append(sse_event(_end_of(closing), "message_delta"))
        self._event("message_stop", **without(closing.reply.native_in("messages").get("stop", {}), "type"))


def _is_writable(block: AnyBlock) -> bool:
    if block.origin == "messages" or isinstance(block, ToolUse):
        return True
    if isinstance(block, Foreign):
        return False
    return bool(block.text or (isinstance(block, Thought) and as_signature(block)))


def _end_of(closing: Closing) -> Opaque:
    """The event `message_delta`."""
    reply = closing.reply
    total = closing.usage
    reason = "refusal" if reply.text_of(Declined) and not closing.notice else _REASONS.get(closing.finish)
    usage = {
        "input_tokens": max(0, total.input_tokens - total.cached_tokens - total.cache_write_tokens),
        "output_tokens": total.output_tokens,
        "cache_read_input_tokens": total.cached_tokens,
        "cache_creation_input_tokens": total.cache_write_tokens,
    }
    end: Opaque = {
        "type": "message_delta",
        "delta": {"stop_reason": reason, "stop_sequence": None},
        "usage": usage,
    }
    if closing.as_the_server_ended_it("messages"):
        end |= reply.native["end"]
        if total.calls != 1 or not reply.spend:  # The server's own count is then not the turn's.
            end["usage"] = usage
    return end | {"turnward": closing.report}
