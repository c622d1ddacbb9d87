"""Turns the items of Responses into our entries and back."""

from collections.abc import Iterator

import msgspec

from turnward.protocol.conversation import (
    AnyBlock,
    Declined,
    Entry,
    Foreign,
    Image,
    Text,
    Thought,
    ToolOutput,
    ToolUse,
    readable,
)
from turnward.protocol.formats.base import converted, drop_none, own_part, without
from turnward.protocol.formats.responses.tools import flat_name
from turnward.protocol.formats.seals import from_signature
from turnward.protocol.message import Opaque


def entry_of_item(item: Opaque) -> Entry | None:
    match item.get("type", "message"), item:
        case "message", {"role": "user" | "assistant" | "system" | "developer" as role}:
            return Entry("system" if role == "developer" else role, [*_content(item.get("content"))])
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id)}:
            return Entry("user", [ToolOutput(call_id=call_id, blocks=_content(item.get("output")))])
        case "additional_tools", _:
            return None
    block = block_of_item(item)
    if isinstance(block, ToolUse):
        block.name = flat_name(item.get("namespace"), block.name)
        if item["type"] == "custom_tool_call":
            block.text = msgspec.json.encode({"input": block.text}).decode()
    answers_a_call = isinstance(block, Foreign) and block.kind.endswith("_output")
    return Entry("user" if answers_a_call else "assistant", [block])


def block_of_item(item: Opaque) -> AnyBlock:
    """An item that a model wrote."""
    text = text_of_item(item)
    match item:
        case {"type": "message"}:
            return Text(text=text, origin="responses", native=item)
        case {"type": "reasoning"}:
            return from_signature(
                Thought(text=text, origin="responses", native=item), item.get("encrypted_content")
            )
        case {"type": "function_call" | "custom_tool_call", "call_id": str(call_id), "name": str(name)}:
            return ToolUse(id=call_id, name=name, text=text, origin="responses", native=item)
    return Foreign(kind=str(item.get("type")), origin="responses", native=item)


def text_of_item(item: Opaque) -> str:
    if item.get("type") in ("message", "reasoning"):
        parts = [*_parts(item.get("summary")), *_parts(item.get("content"))]
        return "".join(str(part.get("text") or "") for part in parts)
    if item.get("type") not in ("function_call", "custom_tool_call"):
        return ""
    text = item.get("arguments", item.get("input"))
    return text if isinstance(text, str) else ""


def _parts(content: object) -> list[Opaque]:
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return converted(content or [], list[Opaque], "content")


def _content(content: object) -> list[Text | Image | Foreign]:
    blocks: list[Text | Image | Foreign] = []
    for part in _parts(content):
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                blocks.append(Text(text=text))
            case {"type": "input_image", "image_url": str(url)}:
                blocks.append(Image(url=url))
            case _:
                blocks.append(Foreign(kind=str(part.get("type")), origin="responses", native=part))
    return blocks


def items_of(entry: Entry) -> Iterator[Opaque]:
    if entry.role == "assistant":
        yield from filter(None, map(_written, entry.blocks))
        return
    for output in entry.outputs:
        plain = all(isinstance(block, Text) for block in output.blocks)
        content = readable(output.blocks) if plain else [_part(block) for block in output.blocks]
        yield {"type": "function_call_output", "call_id": output.call_id, "output": content}
    if content := [_part(block) for block in entry.blocks if isinstance(block, Text | Image | Foreign)]:
        yield {"type": "message", "role": entry.role, "content": content}


def _written(block: AnyBlock) -> Opaque | None:
    """A block of the model's as an item. It has no id: the server stores nothing, and would not find it."""
    native = block.native_in("responses")
    match block:
        case Text() | Declined() if block.text:
            content = [{"type": "output_text", "text": block.text, "annotations": []}]
            return drop_none(type="message", role="assistant", content=content, phase=native.get("phase"))
        case Thought() if native.get("encrypted_content"):
            return without(native, "status")
        case Thought() if native.get("content"):
            return without(native, "status", "id")
        case ToolUse():
            return {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
        case Foreign():
            return own_part(block, "responses")
    return None


def _part(block: Text | Image | Foreign) -> Opaque:
    match block:
        case Text():
            return {"type": "input_text", "text": block.text}
        case Image():
            return {"type": "input_image", "image_url": block.url, "detail": "auto"}
    return own_part(block, "responses")
