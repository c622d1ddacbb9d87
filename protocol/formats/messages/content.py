"""Turns the content blocks of Messages into ours and back."""

import re

import msgspec
from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.codec import drop_none, without
from turnward.protocol.conversation import (
    AnyBlock,
    Declined,
    Foreign,
    Image,
    Text,
    Thought,
    ToolOutput,
    ToolUse,
)
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import converted, own_part
from turnward.protocol.formats.signatures import as_signature, from_signature
from turnward.protocol.message import Opaque

_DATA_URL = re.compile(r"data:([^;,]+);base64,")


def blocks_of(content: object) -> list[AnyBlock]:
    if isinstance(content, str):
        return [Text(text=content)]
    return [block_of(fields) for fields in converted(content or [], list[Opaque], "content")]


def block_of(fields: Opaque) -> AnyBlock:
    block: AnyBlock
    match fields:
        case {"type": "text", "text": str(text)}:
            block = Text(text=text)
        case {"type": "thinking" | "redacted_thinking"}:
            thought = Thought(
                text=str(fields.get("thinking") or ""), origin="messages", native=without(fields, "thinking")
            )
            return from_signature(thought, fields.get("signature"))
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return Image(url=f"data:{kind};base64,{data}")
        case {"type": "image", "source": {"url": str(url)}}:
            return Image(url=url)
        case {"type": "tool_use", "id": str(name), "name": str(tool)}:
            block = ToolUse(id=name, name=tool, text=msgspec.json.encode(fields.get("input") or {}).decode())
        case {"type": "tool_result", "tool_use_id": str(name)}:
            inner = [b for b in blocks_of(fields.get("content")) if isinstance(b, Text | Image | Foreign)]
            return ToolOutput(call_id=name, blocks=inner, error=bool(fields.get("is_error")))
        case _:
            return Foreign(kind=str(fields.get("type")), origin="messages", native=fields)
    return replace(block, origin="messages", native=without(fields, "text", "input"))


def fields_of(block: AnyBlock) -> Opaque:
    native = block.native_in("messages")
    match block:
        case Text() | Declined():
            return native | {"type": "text", "text": block.text}
        case Thought() if native.get("type") == "redacted_thinking":
            return native
        case Thought():
            signature = native.get("signature", "") if native else as_signature(block)
            return native | {"type": "thinking", "thinking": block.text, "signature": signature}
        case Image() if found := _DATA_URL.match(block.url):
            source = {"type": "base64", "media_type": found[1], "data": block.url[found.end() :]}
            return {"type": "image", "source": source}
        case Image():
            return {"type": "image", "source": {"type": "url", "url": block.url}}
        case ToolUse():
            return native | {
                "type": "tool_use",
                "id": _safe(block.id),
                "name": block.name,
                "input": _input(block.text),
            }
        case ToolOutput():
            content = [
                fields_of(inner) for inner in block.blocks if inner.text or not isinstance(inner, Text)
            ]
            result = {"type": "tool_result", "tool_use_id": _safe(block.call_id), "content": content}
            return result | drop_none(is_error=block.error or None)
    return own_part(block, "messages") | drop_none(input=_input(block.text) if block.text else None)


def _safe(call_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _input(arguments: str) -> Opaque:
    """A call's arguments, which must be an object. A model that wrote something else is shown that."""
    try:
        parsed: Opaque = codec.decode(arguments.strip() or "{}", Opaque)
    except TurnwardError:
        return {"invalid_json": arguments}
    return parsed
