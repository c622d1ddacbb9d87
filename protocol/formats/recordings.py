"""Conversations that are kept as one JSON document: a request or its history, ATIF, or an agent's export."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from turnward.protocol.conversation import Entry, Original, Text, Thought, ToolOutput, ToolUse
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.base import converted
from turnward.protocol.formats.chat.history import entry_of
from turnward.protocol.formats.logs import opencode
from turnward.protocol.formats.logs.base import Logged
from turnward.protocol.message import Message, Opaque
from turnward.protocol.settings import FormatName


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    @property
    def total(self) -> int:
        return (self.prompt_tokens or 0) + (self.completion_tokens or 0)


class _AtifCall(Struct):
    function_name: str
    arguments: Any = None


class _AtifResult(Struct):
    content: str | list[Opaque] | None = None


class _AtifObservation(Struct):
    results: list[_AtifResult] = []


class _AtifStep(Struct):
    source: str
    message: str | list[Opaque] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_AtifCall] | None = None
    observation: _AtifObservation | None = None
    metrics: _Usage | None = None


class _MiniResponse(Struct):
    usage: _Usage | None = None


class _MiniExtra(Struct):
    response: _MiniResponse | str | None = None


class _MiniMessage(Struct):
    role: str
    extra: _MiniExtra | None = None


class Recording(NamedTuple):
    """A conversation that was read from a document."""

    logged: list[Logged]
    is_an_agents_log: bool = True

    @property
    def entries(self) -> list[Entry]:
        return [logged.entry for logged in self.logged]


def recorded(document: Any) -> Recording | None:
    """None if the decoded document is no conversation."""
    if isinstance(document, list):
        document = {"messages": document}
    match document:
        case {"messages": [{"info": _, "parts": _}, *_] as messages}:
            return Recording(list(opencode.exported(messages)))
        case {"messages": list(messages), "trajectory_format": str()} | {
            "messages": [*_, {"role": "exit"}] as messages
        }:
            return Recording(list(_from_mini(messages)))
        case {"messages": list(history)} | {"input": list(history)}:
            format = _format_of(converted(history, list[Opaque], "messages"))
            fields = {FORMATS[format].history: Raw(msgspec.json.encode(history))}
            entries = FORMATS[format].entries(Original(format, fields, {}), slice(None))
            return Recording(list(map(Logged, entries)), is_an_agents_log=False)
        case {"trajectory": {"schema_version": str(version)} as atif} | (
            {"schema_version": str(version)} as atif
        ):
            if version.startswith("ATIF"):
                steps = converted(atif.get("steps"), list[_AtifStep], "steps")
                return Recording([logged for step in steps for logged in _from_atif(step)])
    return None


def _from_mini(messages: list[Any]) -> Iterator[Logged]:
    """mini-swe-agent keeps each response beside its message, even one that it could not use."""
    for fields, message in zip(messages, converted(messages, list[_MiniMessage], "messages"), strict=True):
        response = message.extra and message.extra.response
        usage = response.usage if isinstance(response, _MiniResponse) else None
        if message.role != "exit":
            yield Logged(entry_of(converted(fields, Message, "messages")), usage.total if usage else 0)


def _format_of(history: list[Opaque]) -> FormatName:
    parts = (part for item in history if isinstance(item.get("content"), list) for part in item["content"])
    kinds = {str(part.get("type")) for part in parts if isinstance(part, dict)}
    has_items = any("role" not in item and "type" in item for item in history)
    if has_items or kinds & {"input_text", "output_text"}:
        return "responses"
    return "messages" if kinds & {"tool_use", "tool_result", "thinking", "image"} else "chat"


def _from_atif(step: _AtifStep) -> list[Logged]:
    text = Message("user", step.message).text
    observation = step.observation or _AtifObservation()
    results = [Message("tool", result.content).text for result in observation.results]
    if step.source != "agent":
        said = Entry.of("user" if step.source == "user" else "system", text)
    else:
        calls = [
            ToolUse(id="", name=c.function_name, text=msgspec.json.encode(c.arguments).decode())
            for c in step.tool_calls or ()
        ]
        said = Entry("assistant", [Thought(text=step.reasoning_content or ""), Text(text=text), *calls])
    if step.tool_calls:
        seen = [Entry("user", [ToolOutput(call_id="", blocks=[Text(text=result)]) for result in results])]
    else:
        seen = [Entry.of("user", result) for result in results]
    return [Logged(said, step.metrics.total if step.metrics else 0), *map(Logged, seen)]
