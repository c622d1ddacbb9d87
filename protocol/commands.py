"""What a client may ask for. Commands refuse unknown fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from turnward.protocol.codec import validated
from turnward.protocol.conversation import Original
from turnward.protocol.message import MAX_MESSAGES, Message, Opaque, ToolSpec
from turnward.protocol.settings import (
    MAX_STEPS,
    BuiltinName,
    Count,
    CriteriaSpec,
    Evaluations,
    Marker,
    Millis,
    Names,
    Patch,
    Pivots,
    Steps,
    StrategyName,
    Temperature,
    check_params,
)

Name = Annotated[str, Meta(min_length=1, max_length=200)]


class Addressed(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"):
    turn: Name
    session: Name | None = None


class Opening(Addressed, kw_only=True):
    """What every command that opens a turn takes."""

    model: Name | None = None
    timeout_ms: Millis | None = None
    max_output_tokens: Count | None = None
    deadline_ms: Millis | None = None
    max_calls: Count | None = None
    max_tokens: Count | None = None
    dry_run: bool = False
    detach: bool = False
    replaces: Name | None = None
    """A turn of the same session to stop. This one starts when that has ended."""
    tags: Annotated[dict[Name, Name], Meta(max_length=32)] = {}
    traceparent: Name | None = None


class Generating(Opening, kw_only=True):
    """What every command that has a model answer takes."""

    auto_verify: bool | None = None
    guard: Annotated[Patch, Meta(description="Keys of GuardSettings")] | bool | None = None
    verify: Annotated[Patch, Meta(description="Keys of VerifySettings")] | bool | None = None


class Start(Generating, tag="start", kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    message: str | Message | None = None
    system: str | None = None
    preset: Literal["deep_verifier"] | None = None
    tools: Annotated[
        list[Opaque], Meta(max_length=128, description="ToolSpec, bare or as OpenAI wraps it")
    ] = []
    builtin_tools: tuple[BuiltinName, ...] | None = None
    approve: Annotated[
        list[Name], Meta(max_length=256, description="Tools whose calls wait for approval")
    ] = []
    output: Annotated[Opaque, Meta(description="A JSON Schema that the answer must fit")] | None = None
    max_steps: Steps | None = None
    tool_timeout_ms: Millis | None = None
    track: Annotated[Patch, Meta(description="Keys of TrackSettings")] | bool | None = None
    temperature: Temperature | None = None
    params: Annotated[Opaque, Meta(description="More fields for each request, such as top_p")] = {}

    def __post_init__(self) -> None:
        check_params(self.params)
        if (self.messages is None) == (self.message is None):
            raise ValueError("give either `messages`, the whole conversation, or `message`, its next part")
        if isinstance(self.message, Message) and self.message.role != "user":
            raise ValueError("`message` must be the user's")
        for message in [*(self.messages or ()), self.message]:
            if isinstance(message, Message) and message.role == "user" and message.content is None:
                raise ValueError("a user's message has no `content`")

    def tool_specs(self) -> list[ToolSpec]:
        return [validated(tool.get("function", tool), ToolSpec, "bad_tool") for tool in self.tools]


class Forward(Generating, tag="forward", kw_only=True):
    """One request of an agent outside turnward."""

    original: Original | None = None


class Invoke(Opening, tag="invoke", kw_only=True):
    """One built-in tool, called by an agent outside turnward. Its result is the turn's text, as JSON."""

    tool: BuiltinName
    arguments: str


class Assessing(Opening, kw_only=True):
    problem: Annotated[str, Meta(pattern=r"\S")]
    context: str | None = None
    n_evaluations: Evaluations | None = None
    engine: Literal["turnward", "official"] = "turnward"

    def __post_init__(self) -> None:
        if self.engine == "official" and (
            self.max_calls or self.max_tokens or getattr(self, "online", False)
        ):
            raise ValueError("`engine: official` cannot honour `max_calls`, `max_tokens` or `online`")


class Select(Assessing, tag="select", kw_only=True):
    candidates: Annotated[list[str], Meta(min_length=1, max_length=64)]
    criteria: CriteriaSpec | None = None
    strategy: StrategyName | None = None
    pivots: Pivots | None = None
    seed: int | None = None
    answer_after: Marker | None = None
    checks: Names | None = None


class Compare(Assessing, tag="compare", kw_only=True):
    trajectory_a: str
    trajectory_b: str
    criteria: CriteriaSpec | None = None
    n_evaluations: Annotated[int, Meta(ge=1, le=8)] | None = None
    """Each is made in both orders."""


class Track(Assessing, tag="track", kw_only=True):
    steps: Annotated[list[str], Meta(max_length=MAX_STEPS)] = []
    checkpoint_steps: Annotated[list[int], Meta(min_length=1)] | None = None
    online: bool = False
    """Stay open for `step` commands."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.steps and not self.online:
            raise ValueError("`steps` is empty")
        marks = self.checkpoint_steps or []
        if marks != sorted(set(marks)) or any(not 1 <= mark <= len(self.steps) for mark in marks):
            raise ValueError(f"`checkpoint_steps` must rise, from 1 to at most {len(self.steps)}")


class Criteria(Opening, tag="criteria", kw_only=True):
    name: str | None = None
    template: bool = False


class Step(Addressed, tag="step", kw_only=True):
    """The next step of an online `track`. One with no `text` completes the turn."""

    text: str | None = None


class ToolResult(Addressed, tag="tool_result", kw_only=True):
    id: str
    content: Any = ""
    """Text, or any JSON."""
    error: bool = False
    fatal: bool = False
    """Fail the turn, in place of telling the model."""


class Approval(Addressed, tag="approval", kw_only=True):
    id: str
    allow: bool
    reason: Annotated[str, Meta(max_length=10_000)] = ""
    """What the model is told of a denial."""


class Resume(Addressed, tag="resume", kw_only=True):
    after: Annotated[int, Meta(ge=-1, le=2**53)] = -1
    """The last `seq` that the client saw."""


class Cancel(Addressed, tag="cancel", kw_only=True):
    keep: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    """How many characters of the answer the history keeps. It also works after the turn has ended."""


class Ping(Struct, tag_field="type", tag="ping", forbid_unknown_fields=True):
    """For a browser, which cannot see the WebSocket's own pings."""


def kind_of_command(command: Addressed) -> str:
    return str(command.__struct_config__.tag)


Command = Start | Select | Compare | Track | Criteria | Step | ToolResult | Approval | Resume | Cancel
