"""The tools of Responses as plain functions, and their calls as its items again."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.conversation import Original, ToolUse
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import converted, drop_none, field_of, tool_spec, untranslatable
from turnward.protocol.message import Opaque, ToolSpec

MAX_NAME = 64
_SERVER_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Opaque | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: "list[_Tool]" = []


class Declared(NamedTuple):
    """A client's tool as a plain function, and what is needed to give its calls back."""

    spec: ToolSpec
    name: str
    namespace: str | None
    free_text: bool


def flat_name(namespace: str | None, name: str) -> str:
    flat = re.sub(r"[^A-Za-z0-9_-]", "_", f"{namespace}__{name}") if namespace else name
    if len(flat) <= MAX_NAME:
        return flat
    return f"{flat[: MAX_NAME - 9]}_{hashlib.sha256(flat.encode()).hexdigest()[:8]}"


def declared_in(original: Original) -> dict[str, Declared]:
    """A request's tools, by the name that a server of another format knows each under."""
    tools = field_of(original, "tools", list[_Tool]) or []
    if b"additional_tools" in bytes(original.fields.get("input", b"")):
        for item in field_of(original, "input", str | list[Opaque]):
            if isinstance(item, dict) and item.get("type") == "additional_tools":
                tools += converted(item.get("tools"), list[_Tool], "additional_tools")
    return {tool.spec.name: tool for tool in _flattened(tools, None)}


def _flattened(tools: list[_Tool], namespace: str | None) -> Iterator[Declared]:
    for tool in tools:
        name = flat_name(namespace, tool.name)
        if tool.type == "namespace":
            yield from _flattened(tool.tools, tool.name)
        elif tool.type == "function":
            yield Declared(
                tool_spec(name, tool.description, tool.parameters, tool.strict), tool.name, namespace, False
            )
        elif tool.type == "custom":
            description = tool.description or ""
            if tool.format and tool.format.definition:
                description += (
                    f"\n\n`input` follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
                )
            yield Declared(ToolSpec(name, description, _FREE_TEXT), tool.name, namespace, True)
        elif not tool.type.startswith(_SERVER_TOOLS):
            raise untranslatable(f"a tool of the type `{tool.type[:80]}`")


def call_item(call: ToolUse, tool: Declared | None) -> Opaque:
    item = {"type": "function_call", "call_id": call.id, "name": call.name}
    if tool:
        item |= drop_none(name=tool.name, namespace=tool.namespace)
    if not (tool and tool.free_text):
        return item | {"arguments": call.text or "{}"}
    text = call.text
    with suppress(TurnwardError):
        text = str(codec.decode(call.text, Opaque).get("input", text))
    return item | {"type": "custom_tool_call", "input": text}
