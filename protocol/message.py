"""A conversation as our own API takes it, which is in the shape of OpenAI's Chat Completions."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from turnward.protocol.plain import PlainData

# JSON that someone else defines (a schema, a content part, a vendor's field). It is only carried.
Opaque = dict[str, Any]


MAX_MESSAGES = 20_000


class Function(Struct, PlainData):
    """The name of the tool that a model called, and its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(Struct, PlainData, tag_field="type", tag="function", omit_defaults=True):
    """One call that a model made. `extra_content` is what its vendor wants sent back with it."""

    id: str
    function: Function
    extra_content: Opaque | None = None


class Message(Struct, PlainData, omit_defaults=True):
    """One message of a conversation, in the shape of OpenAI's Chat Completions."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Opaque] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Opaque] | None = None

    @property
    def text(self) -> str:
        """Its content as plain text, with a mark such as `[image_url]` for each other part."""
        if isinstance(self.content, list):
            return "\n".join(map(_text_of_part, self.content))
        return self.content or ""


class ToolSpec(Struct, forbid_unknown_fields=True):
    """A tool as a model is told of it. `parameters` is a JSON Schema."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}\Z")]
    description: str = ""
    parameters: Opaque = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool | UnsetType | None = UNSET


def _text_of_part(part: Opaque) -> str:
    text = part.get("text")
    return f"[{part.get('type')}]" if text is None else str(text)
