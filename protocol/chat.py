"""A conversation with a model, in the shape of OpenAI's Chat Completions."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from turnward.protocol.settings import Route

Stream = Literal["answer", "reasoning", "tool"]
Purpose = Literal["generator", "verifier"]
# JSON that someone else defines (a schema, a content part, a vendor's field). It is only carried.
Opaque = dict[str, Any]


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag_field="type", tag="function", omit_defaults=True):
    id: str
    function: Function
    extra_content: Opaque | None = None


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Opaque] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Opaque] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(str(part.get("text", f"[{part.get('type')}]")) for part in self.content)
        return self.content or ""


class ToolSpec(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}\Z")]
    description: str = ""
    parameters: Opaque = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool | UnsetType | None = UNSET


class ChatRequest(Struct, kw_only=True):
    """One streamed completion, before it is put into a server's dialect."""

    route: Route
    purpose: Purpose
    messages: list[Message]
    tools: list[ToolSpec] = []
    forbid_tool_calls: bool = False
    temperature: float | None = None
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    prefill: str = ""
    brief: bool = False
    """Ask the server not to think first."""
    timeout_ms: int | None = None
    idle_timeout_ms: int = 120_000
    relayed: Opaque | None = None
    """A proxy client's own body. It is sent as it came, followed by `appended`."""
    appended: list[Message] = []


class Alternative(Struct):
    token: str
    logprob: float | None


class Token(Alternative):
    top_logprobs: list[Alternative] | None = None


class Completion(Struct, kw_only=True):
    text: str
    finish_reason: str
    reasoning: str = ""
    reasoning_details: list[Opaque] = []
    tool_calls: list[ToolCall] = []
    tokens: list[Token] = []

    def as_message(self) -> Message:
        return Message(
            "assistant",
            self.text,
            tool_calls=self.tool_calls or None,
            reasoning_content=self.reasoning or None,
            reasoning_details=self.reasoning_details or None,
        )


def transcript(messages: list[Message]) -> str:
    """A conversation as text for a verifier to read. A lone question is left as it is."""
    if len(messages) == 1 and messages[0].role == "user":
        return messages[0].text
    lines = []
    for message in messages:
        if message.text:
            lines.append(f"[{message.role}] {message.text}")
        for call in message.tool_calls or ():
            lines.append(f"[call] {call.function.name}({call.function.arguments})")
    return "\n\n".join(lines)
