"""Writes a reply in Chat Completions, for a client of the proxy."""

import time

from turnward.protocol import codec
from turnward.protocol.codec import drop_none, without
from turnward.protocol.conversation import Block, Completion, Declined, Original, Text, Thought, ToolUse
from turnward.protocol.errors import Failure
from turnward.protocol.formats.base import Closing, Frame, field_of, sse_event
from turnward.protocol.formats.chat.reader import CLOSE, OPEN, settled
from turnward.protocol.formats.failures import openai_error
from turnward.protocol.message import Opaque


class ChatWriter:
    """One reply, as chunks or whole. Its tool calls, finish and usage wait for the end."""

    def __init__(self, original: Original, turn: str, model: str) -> None:
        self.committed = False
        self.renamed: tuple[str, str] | None = None
        self._wants_usage = bool((field_of(original, "stream_options", Opaque) or {}).get("include_usage"))
        self._head = {"id": f"chatcmpl-{turn}", "created": int(time.time()), "model": model}
        self._introduced = False
        self._reply = Completion()
        self._needs_a_gap = False
        """The text of two replies would otherwise run together."""

    def relay(self, frames: list[Frame], reply: Completion) -> bytes:
        self._reply = reply
        events = []
        for frame in frames:
            if self._needs_a_gap and any(text and isinstance(block, Text) for block, text in frame.parts):
                self._needs_a_gap = False
                events.append(self._delta(reply, {"content": "\n\n"}))
            if frame.kind == "content" and self._introduced:
                self.committed = True
                events.append(sse_event(frame.raw))
            elif frame.raw and reply.origin == "chat":
                events.append(self._without_the_end(codec.decode(frame.raw, Opaque)))
            elif frame.kind != "held":
                events += [
                    self._delta(reply, {_field(block): text}) for block, text in frame.parts if _field(block)
                ]
        return b"".join(events)

    def break_off(self, line: str) -> bytes:
        self._needs_a_gap = not line
        return self._delta(self._reply, {"content": line})

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self, closing: Closing) -> bytes:
        reply = closing.reply
        delta: Opaque = {}
        logprobs = None
        if not self._introduced:  # Nothing has been streamed, so all of it goes now.
            delta = _message(reply)
            logprobs = _logprobs(reply)
        if closing.notice:
            delta["content"] = delta.get("content", "") + closing.notice
        if reply.calls:
            delta["tool_calls"] = [{"index": index, **_call(call)} for index, call in enumerate(reply.calls)]
        head = self._head_of(reply)
        events = [
            self._delta(reply, delta, logprobs),
            sse_event(head | {"choices": [_finish(closing) | {"delta": {}}], "turnward": closing.report}),
            sse_event(head | {"choices": [], "usage": _usage(closing)}) if self._wants_usage else b"",
            sse_event(b"[DONE]"),
        ]
        return b"".join(events)

    def fail(self, failure: Failure) -> bytes:
        return sse_event(openai_error(failure))

    def whole(self, closing: Closing) -> Opaque:
        reply = closing.reply
        message = _message(reply)
        message["content"] += closing.notice
        if reply.calls:
            message |= {"content": message["content"] or None, "tool_calls": [*map(_call, reply.calls)]}
        choice = _finish(closing) | {"message": message, "logprobs": _logprobs(reply)}
        rest = {"choices": [choice], "usage": _usage(closing), "turnward": closing.report}
        return self._head_of(reply) | {"object": "chat.completion"} | rest

    def _head_of(self, reply: Completion) -> Opaque:
        theirs: Opaque = reply.native_in("chat").get("head", {})
        return self._head | theirs | {"object": "chat.completion.chunk"}

    def _without_the_end(self, chunk: Opaque) -> bytes:
        """A server's chunk, less its tool calls, finish and usage."""
        usage = chunk.pop("usage", None)
        choices = chunk.pop("choices", None)
        if not choices:
            return b"" if usage else sse_event(chunk | {"choices": []})
        delta = without(choices[0].get("delta") or {}, "tool_calls")
        return self._chunk(chunk, choices[0] | {"delta": delta})

    def _delta(self, reply: Completion, delta: Opaque, logprobs: Opaque | None = None) -> bytes:
        return self._chunk(self._head_of(reply), {"index": 0, "delta": delta, "logprobs": logprobs})

    def _chunk(self, head: Opaque, choice: Opaque) -> bytes:
        delta = choice["delta"]
        if not (choice.get("logprobs") or any(delta.values())):
            return b""
        if delta.get("content"):
            self.committed = True
        if not self._introduced:
            self._introduced = True
            delta["role"] = delta.get("role") or "assistant"
        return sse_event(head | {"choices": [choice | {"finish_reason": None}]})


def _field(block: Block) -> str:
    match block:
        case Text():
            return "content"
        case Thought():
            return str(block.native_in("chat").get("field", "reasoning_content"))
    return "refusal" if isinstance(block, Declined) else ""


def _message(reply: Completion) -> Opaque:
    message: Opaque = settled(reply.native_in("chat").get("message", {}))
    message |= {"role": "assistant", "content": ""}
    for block in reply.blocks:
        name = _field(block)
        text = block.text
        if isinstance(block, Thought):
            details = None if block.cut else block.native_in("chat").get("reasoning_details")
            message |= drop_none(reasoning_details=details)
            if name == "content":
                text = f"{OPEN}{text}{CLOSE}"
        if name and text:
            message[name] = message.get(name, "") + text
    return message


def _call(call: ToolUse) -> Opaque:
    function = {"name": call.name, "arguments": call.text}
    return call.native_in("chat") | {"id": call.id, "type": "function", "function": function}


def _logprobs(reply: Completion) -> Opaque | None:
    others: Opaque = settled(reply.native_in("chat").get("logprobs", {}))
    return others | drop_none(content=reply.logprobs or None) or None


def _finish(closing: Closing) -> Opaque:
    theirs: Opaque = closing.reply.native_in("chat").get("choice", {})
    return theirs | {"index": 0, "finish_reason": closing.finish}


def _usage(closing: Closing) -> Opaque:
    """The server's own account, if its one request was all there was."""
    total = closing.usage
    theirs = closing.reply.native_in("chat").get("usage")
    if isinstance(theirs, dict) and total.calls == 1 and not total.estimated:
        return theirs
    return {
        "prompt_tokens": total.input_tokens,
        "completion_tokens": total.output_tokens,
        "total_tokens": total.input_tokens + total.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": total.cached_tokens,
            "cache_write_tokens": total.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }
