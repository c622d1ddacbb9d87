"""The request of Chat Completions."""

import re
from collections.abc import Iterator

from msgspec import Raw
from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.conversation import Entry, ModelRequest, Original
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import Typed, extended, given, has_tools, unsupported
from turnward.protocol.formats.chat.dialects import Dialect, dialect_of
from turnward.protocol.formats.chat.history import entry_of, split
from turnward.protocol.message import Message, Opaque
from turnward.protocol.settings import Target


def admit(original: Original) -> None:
    if not given(original, "messages", list[Raw]):
        raise TurnwardError("bad_message", "`messages` is missing or empty.")
    if given(original, "n", int) not in (None, 1):
        raise unsupported('an `n` other than 1. For the best of n, send {"turnward": {"verify": {"n": 3}}}')
    if given(original, "functions"):
        raise unsupported("`functions`. Use `tools`")
    if any(tool.type == "custom" for tool in given(original, "tools", list[Typed]) or ()):
        raise unsupported("custom `tools`, only functions")
    if "audio" in (given(original, "modalities", list[str]) or ()):
        raise unsupported("audio in `modalities`")


def entries(original: Original, window: slice) -> list[Entry]:
    messages = given(original, "messages", list[Raw]) or []
    return [entry_of(codec.decode(message, Message)) for message in messages[window]]


def render(request: ModelRequest, target: Target) -> Opaque:
    dialect, original = dialect_of(target), request.original
    body: Opaque = dict(original.fields) if original else {}
    options = given(original, "stream_options", Opaque) if original else None
    body |= {
        "model": target.model,
        "stream": True,
        "stream_options": (options or {}) | {"include_usage": True},
    }
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    with_tools = has_tools(request)
    extended(
        body, "messages", [m for entry in request.entries for m in _messages(entry, dialect, with_tools)]
    )
    if request.tool_choice and with_tools:
        body["tool_choice"] = request.tool_choice
    if request.temperature is not None:
        body.setdefault("temperature", request.temperature)
    if request.max_output_tokens and not {"max_tokens", "max_completion_tokens"} & body.keys():
        body[dialect.output_limit] = request.max_output_tokens
    if request.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": request.top_logprobs, **dialect.grading}
    if dialect.thinking_models:
        if request.top_logprobs and re.match(dialect.thinking_models, target.model):
            body |= dialect.no_thinking
    elif request.brief:
        body |= dialect.no_thinking
    if request.prefill:
        extended(body, "messages", [Message("assistant", request.prefill)])
        body |= dialect.prefill or {}
    return body


def _messages(entry: Entry, dialect: Dialect, with_tools: bool) -> Iterator[Message]:
    """Reasoning goes back only in a conversation with tools, and only in the field that the server reads."""
    keep = dialect.reasoning_back if with_tools else None
    for message in split(entry):
        if message.role == "assistant" and not message.reasoning_content:
            message.reasoning_content = dialect.no_reasoning
        yield replace(message, **dict.fromkeys({"reasoning_content", "reasoning_details"} - {keep}))
