"""Reads a client's request in Messages, and writes ours to a server of that format."""

import re
from typing import Literal

from msgspec import Raw, Struct

from turnward.protocol import codec
from turnward.protocol.codec import drop_none
from turnward.protocol.conversation import (
    AnyBlock,
    Entry,
    ModelRequest,
    Original,
    Schema,
    Text,
    Thought,
    ToolOutput,
)
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import signatures
from turnward.protocol.formats.base import (
    NOTICE_MARK,
    Typed,
    bearer,
    extended,
    field_of,
    has_tools,
    joined,
    messages_in,
    refuse_the_rest,
    tool_spec,
    untranslatable,
)
from turnward.protocol.formats.messages.content import blocks_of, fields_of
from turnward.protocol.message import Opaque
from turnward.protocol.settings import Target

VERSION = "2023-06-01"
NO_SAMPLING_FROM = "2026-10-21"
"""From this version on, `temperature` and `top_p` are refused."""
DEFAULT_MAX_TOKENS = 16_384
_CARRIED = (
    "messages system tools tool_choice max_tokens temperature top_p stop_sequences output_config "
    "output_format"
)
_HARMLESS = "metadata top_k thinking cache_control context_management service_tier speed inference_geo"
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}
_EFFORTS = {"minimal": "low", "none": "low"}


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Opaque]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Opaque | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Output(Struct):
    effort: str | None = None
    format: Schema | None = None


def admit(original: Original) -> None:
    if not messages_in(original, "messages"):
        raise TurnwardError("bad_message", "`messages` is missing or empty.")


def entries(original: Original, window: slice) -> list[Entry]:
    raw = messages_in(original, "messages")
    messages = (codec.decode(message, _Message) for message in raw[window])
    found = [Entry(message.role, blocks_of(message.content)) for message in messages]
    if window.indices(len(raw))[0] == 0 and (system := field_of(original, "system")):
        found.insert(0, Entry("system", blocks_of(system)))
    return found


def parse(original: Original) -> ModelRequest:
    refuse_the_rest(original, f"{_CARRIED} {_HARMLESS}")
    choice = field_of(original, "tool_choice", _Choice)
    output = _output(original)
    request = ModelRequest(
        entries=entries(original, slice(None)),
        temperature=field_of(original, "temperature", float),
        top_p=field_of(original, "top_p", float),
        stop=field_of(original, "stop_sequences", list[str]) or [],
        max_output_tokens=field_of(original, "max_tokens", int),
        output=output.format,
        effort="high" if output.effort == "max" else output.effort,
        no_thinking=(field_of(original, "thinking", Typed) or Typed()).type == "disabled",
    )
    for tool in field_of(original, "tools", list[_Tool]) or ():
        if tool.type in (None, "custom"):
            request.tools.append(tool_spec(tool.name, tool.description, tool.input_schema, tool.strict))
        elif not tool.type.startswith(_SERVER_TOOLS) or (choice and choice.name == tool.name):
            raise untranslatable(f"a tool of the type `{tool.type[:80]}`")
    if choice:
        request.tool_choice = _CHOICES.get(choice.type)
        request.forced_tool = choice.name
        request.parallel_calls = False if choice.disable_parallel_tool_use else None
    return request


def structured(original: Original) -> bool:
    return _output(original).format is not None


def _output(original: Original) -> _Output:
    output: _Output = field_of(original, "output_config", _Output) or _Output()
    output.format = output.format or field_of(original, "output_format", Schema)
    return output


def headers(request: ModelRequest, target: Target) -> dict[str, str]:
    sent = (
        {"anthropic-version": VERSION} | bearer(request, target) | drop_none(**{"x-api-key": target.api_key})
    )
    if request.original and request.original.format == "messages":
        sent |= {
            name: value for name, value in request.original.headers.items() if name.startswith("anthropic-")
        }
    return sent


def render(request: ModelRequest, target: Target) -> Opaque:
    original = request.original
    merged = joined(request.entries)
    body: Opaque = dict(original.fields) if original else {}
    body |= {"model": target.model, "stream": True}
    if original:
        _drop_unsigned_thinking(body, target)
    elif merged and merged[0].role == "system":
        body["system"] = merged.pop(0).text
    spoken = joined(
        [Entry("assistant" if entry.role == "assistant" else "user", entry.blocks) for entry in merged]
    )
    extended(body, "messages", [message for message in map(_message, spoken) if message["content"]])
    if request.no_thinking and "thinking" in body.keys() | target.params.keys():
        body["thinking"] = {"type": "disabled"}
    if has_tools(request):
        body |= _tools(request)
    limit = request.max_output_tokens or target.params.get("max_tokens", DEFAULT_MAX_TOKENS)
    return {"max_tokens": limit} | _sampling(request, target) | body


def _message(entry: Entry) -> Opaque:
    def sendable(block: AnyBlock) -> bool:
        if isinstance(block, Thought):  # Another vendor's has no signature that this one would take.
            return block.origin == "messages"
        return bool(block.text.strip()) or not isinstance(block, Text)

    blocks = sorted(filter(sendable, entry.blocks), key=lambda block: not isinstance(block, ToolOutput))
    return {"role": entry.role, "content": [fields_of(block) for block in blocks]}


def _tools(request: ModelRequest) -> Opaque:
    tools = [
        drop_none(
            name=tool.name,
            description=tool.description,
            input_schema=tool.parameters,
            strict=tool.strict is True or None,
        )
        for tool in request.tools
    ]
    choice: Opaque = {}
    if request.forced_tool:
        choice = {"type": "tool", "name": request.forced_tool}
    elif request.tool_choice:
        choice = {"type": "any" if request.tool_choice == "required" else request.tool_choice}
    if request.parallel_calls is False and request.tool_choice != "none":
        choice = {"type": "auto", "disable_parallel_tool_use": True} | choice
    return drop_none(tools=tools or None, tool_choice=choice or None)


def _sampling(request: ModelRequest, target: Target) -> Opaque:
    fields = drop_none(stop_sequences=request.stop or None)
    version = (headers(request, target) | target.headers)["anthropic-version"]
    if version < NO_SAMPLING_FROM and "no_temperature" not in target.quirks:
        below_the_default = request.temperature is not None and request.temperature < 1  # 1 is also the most.
        fields |= drop_none(
            temperature=request.temperature if below_the_default else None, top_p=request.top_p
        )
    if request.output and not request.output.schema:
        raise untranslatable("a `response_format` of `json_object`, with no schema")
    shape = request.output and {"type": "json_schema", "schema": request.output.schema}
    output = drop_none(format=shape, effort=_EFFORTS.get(request.effort or "", request.effort))
    return fields | drop_none(output_config=output or None)


def _drop_unsigned_thinking(body: Opaque, target: Target) -> None:
    """Thinking that we cut never got its signature, and a server that signs would refuse it for ever."""
    history = bytes(body["messages"])
    if b'"thinking"' not in history:
        return
    signs = "signs_reasoning" in target.quirks or bool(re.search(rb'"signature":\s*"(?!"|turnward)', history))

    def cleaned(raw: Raw) -> Raw | Opaque | None:
        if b'"thinking"' not in (text := bytes(raw)):
            return raw
        message = codec.decode(raw, Opaque)
        was_cut = NOTICE_MARK.encode() in text
        content = message.get("content")
        if not isinstance(content, list):
            return raw
        kept = [block for block in content if not _is_refused(block, signs or was_cut)]
        if len(kept) == len(content):
            return raw
        return message | {"content": kept} if kept else None

    messages = map(cleaned, codec.decode(history, list[Raw]))
    body["messages"] = [message for message in messages if message is not None]


def _is_refused(block: object, signs: bool) -> bool:
    if not (isinstance(block, dict) and block.get("type") == "thinking"):
        return False
    signature = str(block.get("signature") or "")
    return signature.startswith(signatures.PREFIX) or (signs and not signature)
