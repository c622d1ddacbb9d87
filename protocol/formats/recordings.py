"""Conversations as people keep them: a request or its history in any of the formats, or ATIF."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from turnward.protocol.conversation import Entry, Original, Text, Thought, ToolOutput, ToolUse
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.base import converted
from turnward.protocol.message import Message, Opaque
from turnward.protocol.settings import FormatName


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


def recorded(document: Any) -> list[Entry] | None:
    """The entries of a decoded document, or None if it is no conversation."""
    if isinstance(document, list):
        document = {"messages": document}
    if not isinstance(document, dict):
        return None
    if isinstance(history := document.get("messages", document.get("input")), list):
        format = _format_of(converted(history, list[Opaque], "messages"))
        fields = {FORMATS[format].history: Raw(msgspec.json.encode(history))}
        return FORMATS[format].entries(Original(format, fields, {}), slice(None))
    atif = document.get("trajectory", document)
    if isinstance(atif, dict) and str(atif.get("schema_version")).startswith("ATIF"):
        steps = converted(atif.get("steps"), list[_AtifStep], "steps")
        return [entry for step in steps for entry in _from_atif(step)]
    return None


def _format_of(history: list[Opaque]) -> FormatName:
    parts = (part for item in history if isinstance(item.get("content"), list) for part in item["content"])
    kinds = {str(part.get("type")) for part in parts if isinstance(part, dict)}
    has_items = any("role" not in item and "type" in item for item in history)
    if has_items or kinds & {"input_text", "output_text"}:
        return "responses"
    return "messages" if kinds & {"tool_use", "tool_result", "thinking", "image"} else "chat"


def _from_atif(step: _AtifStep) -> list[Entry]:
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
    if not step.tool_calls:
        return [said, *(Entry.of("user", result) for result in results)]
    return [said, Entry("user", [ToolOutput(call_id="", blocks=[Text(text=result)]) for result in results])]
