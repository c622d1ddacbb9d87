"""What a client may ask for, and so every option of a turn. Commands refuse unknown fields.

`options.py` explains the marks such as `TO_PROXY`. After a change here, run `python -m tools.generate`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from turnward.protocol.codec import validated
from turnward.protocol.conversation import Original
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import MAX_MESSAGES, Message, Opaque, ToolSpec
from turnward.protocol.options import PER_TURN, TO_MCP, TO_PROXY, TO_SELECT, also_takes
from turnward.protocol.settings import (
    MAX_STEPS,
    BuiltinName,
    Count,
    CriteriaSpec,
    Evaluations,
    GuardSettings,
    Millis,
    Patch,
    Section,
    Settings,
    TrackSettings,
    VerifySettings,
    check_params,
)

Name = Annotated[str, Meta(min_length=1, max_length=200)]
TenantName = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+\Z")]
GuardPatch = Annotated[Patch, Meta(description="Keys of GuardSettings")]
VerifyPatch = Annotated[Patch, Meta(description="Keys of VerifySettings")]
Candidate = str | list[Opaque] | Opaque
"""A text, or a run of an agent: its messages, a request that holds them, or an ATIF trajectory."""
SECTIONS: dict[str, type[Section]] = {
    "guard": GuardSettings,
    "verify": VerifySettings,
    "track": TrackSettings,
}
"""The options that hold keys of the settings' section of the same name."""


class Addressed(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"):
    """A command about one turn."""

    turn: Name
    """The turn's name, which the client chooses. Python's calls make one up."""
    session: Name | None = None
    """The session that the turn is in. By default it is the connection's own."""
    tenant: TenantName | None = None
    """The tenant that the operator acts for. The turn is in that tenant's sessions, and under its quota."""


class Opening(Addressed, kw_only=True):
    """What every command that opens a turn takes."""

    model: Annotated[Name | None, TO_MCP] = None
    """The name of a route, or a model on the top-level server."""
    timeout_ms: Annotated[Millis | None, TO_PROXY, TO_MCP] = None
    """The time for each request to a model."""
    max_output_tokens: Annotated[Count | None, TO_MCP] = None
    """The output limit of each request to the model."""
    deadline_ms: Annotated[Millis | None, TO_PROXY, TO_MCP] = None
    """The time for the whole turn."""
    max_calls: Annotated[Count | None, TO_PROXY, TO_MCP] = None
    """The most requests of the whole turn."""
    max_tokens: Annotated[Count | None, TO_PROXY, TO_MCP] = None
    """The most tokens of the whole turn, prompts and judgements included."""
    dry_run: Annotated[bool, TO_PROXY, TO_MCP] = False
    """Call no model, and estimate what the turn would spend."""
    detach: bool = False
    """Let the turn outlive its connection, so that it can be resumed."""
    replaces: Name | None = None
    """A turn of the same session to stop first. `*` means whichever turn is adding to its history."""
    tags: Annotated[dict[Name, Name], Meta(max_length=32), TO_PROXY] = {}
    """Labels for the turn's trace, and for searching the page."""
    tenant_quota: Annotated[Patch, Meta(description="Keys of Quota")] = {}
    """With `tenant`, keys of the settings under `quota` that hold for this turn, as a token's own would."""
    traceparent: Name | None = None
    """A W3C `traceparent`. The turn's spans become part of that trace."""


@also_takes(Settings, PER_TURN)
class Generating(Opening, kw_only=True):
    """What every command that has a model answer takes."""

    guard: Annotated[GuardPatch | bool | None, TO_PROXY] = None
    """Keys of the settings under `guard`, or whether the turn is guarded."""
    verify: Annotated[VerifyPatch | bool | None, TO_PROXY] = None
    """Keys of the settings under `verify`, or whether the answer is the best of several."""


class Start(Generating, tag="start", kw_only=True):
    """Answer a conversation, with tools if there are any."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    """The whole conversation. It is not stored in the session's history."""
    message: str | Message | None = None
    """The user's next message in the session, whose history the turn reads and adds to."""
    system: str | None = None
    """The system prompt."""
    preset: Name | None = None
    """One of the operator's `presets`, or `deep_verifier`. It gives the options that the turn leaves out."""
    tools: Annotated[
        list[Opaque], Meta(max_length=128, description="ToolSpec, bare or as OpenAI wraps it")
    ] = []
    """The tools that the model may call. Their calls are sent to the turn's owner."""
    approve: Annotated[
        list[Name], Meta(max_length=256, description="Tools whose calls wait for approval")
    ] = []
    """The tools whose calls wait for approval."""
    output: Annotated[Opaque, Meta(description="A JSON Schema that the answer must fit")] | None = None
    """The shape that the answer must have, as a JSON Schema."""
    check_output: bool = False
    """Send each answer that fits `output` to the client in a `check_needed`, for checks of its own."""
    track: Annotated[Patch, Meta(description="Keys of TrackSettings")] | bool | None = None
    """Keys of the settings under `track`, or whether the stop-loss watches the turn."""
    params: Annotated[Opaque, Meta(description="More fields for each request, such as top_p")] = {}
    """More fields for each request, such as `top_p`, named as in Chat Completions."""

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
        specs = []
        for place, tool in enumerate(self.tools):
            try:
                specs.append(validated(tool.get("function", tool), ToolSpec, "bad_tool"))
            except TurnwardError as error:
                raise TurnwardError("bad_tool", f"In `tools[{place}]`: {error}") from None
        return specs


class Forward(Generating, tag="forward", kw_only=True):
    """One request of an agent outside turnward."""

    original: Original | None = None


class Invoke(Opening, tag="invoke", kw_only=True):
    """One built-in tool, called by an agent outside turnward. Its result is the turn's text, as JSON."""

    tool: BuiltinName
    arguments: str


class Attempts(Opening, tag="attempts", kw_only=True):
    """Draw whole runs of an agent, and settle on one. Only `turnward run` sends it."""


class Assessing(Opening, kw_only=True):
    """What every command that judges text which the caller already has takes."""

    problem: Annotated[str, Meta(pattern=r"\S")]
    """The task, stated in full."""
    context: str | None = None
    """Facts that the verifier should know."""
    n_evaluations: Evaluations | None = None
    """How often each judgement is made."""
    engine: Literal["turnward", "official"] = "turnward"
    """`official` hands the operation to the llm-verifier package."""

    def __post_init__(self) -> None:
        is_bounded = self.max_calls or self.max_tokens
        if self.engine == "official" and (is_bounded or getattr(self, "online", False)):
            raise ValueError("`engine: official` cannot honour `max_calls`, `max_tokens` or `online`")


@also_takes(VerifySettings, TO_SELECT)
class Select(Assessing, tag="select", kw_only=True):
    """Choose the best of some candidates."""

    candidates: Annotated[list[Candidate], Meta(min_length=1, max_length=64)]
    """The texts, conversations or ATIF trajectories to choose among."""
    criteria: CriteriaSpec | None = None
    """What the verifier judges by. By default it is `verify.criteria`, or `agent_run` for runs."""


class Compare(Assessing, tag="compare", kw_only=True):
    """Score two attempts at one task against each other."""

    trajectory_a: Candidate
    """The first attempt: a text, a conversation or an ATIF trajectory."""
    trajectory_b: Candidate
    """The second attempt."""
    criteria: CriteriaSpec | None = None
    """What the verifier judges by. By default it is `verify.criteria`, or `agent_run` for runs."""
    n_evaluations: Annotated[int, Meta(ge=1, le=8)] | None = None
    """How often each judgement is made. Each is made in both orders."""


class Track(Assessing, tag="track", kw_only=True):
    """Score how far a task has come after each of its steps."""

    steps: Annotated[list[str], Meta(max_length=MAX_STEPS)] = []
    """Each step so far, with what it showed."""
    checkpoint_steps: Annotated[list[int], Meta(min_length=1)] | None = None
    """The steps to score, from 1. By default all are."""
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
    """List the rubrics, and show one."""

    name: str | None = None
    """The rubric to show."""
    template: bool = False
    """Show a blank rubric, to be filled in."""


class Step(Addressed, tag="step", kw_only=True):
    """The next step of an online `track`. One with no `text` completes the turn."""

    text: str | None = None


class ToolResult(Addressed, tag="tool_result", kw_only=True):
    """The result of a `tool_call` that the turn's owner ran."""

    id: str
    content: Any = ""
    """Text, or any JSON."""
    error: bool = False
    fatal: bool = False
    """Fail the turn, in place of telling the model."""


class ClaimCall(Addressed, tag="claim", kw_only=True):
    """Ask to be the only one who runs a `tool_call`. A `tool_claimed` says who was first."""

    id: str
    claimant: Name
    """A name that the client makes up for itself."""


class Approval(Addressed, tag="approval", kw_only=True):
    """The answer to an `approval_needed`."""

    id: str
    allow: bool
    reason: Annotated[str, Meta(max_length=10_000)] = ""
    """What the model is told of a denial."""


class Resume(Addressed, tag="resume", kw_only=True):
    """Take up a detached turn."""

    after: Annotated[int, Meta(ge=-1, le=2**53)] = -1
    """The last `seq` that the client saw."""


class Cancel(Addressed, tag="cancel", kw_only=True):
    """Stop a turn. It is harmless at any time, and any number of times."""

    keep: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    """How many characters of the answer the history keeps. It also works after the turn has ended."""


class Ping(Struct, tag_field="type", tag="ping", forbid_unknown_fields=True):
    """For a browser, which cannot see the WebSocket's own pings."""


class Authorize(Struct, tag_field="type", tag="authorize", forbid_unknown_fields=True, omit_defaults=True):
    """Ask what the connection's token allows, after putting `token` in its place if one is given."""

    token: str | None = None


def kind_of_command(command: Addressed) -> str:
    return str(command.__struct_config__.tag)


ToARunningTurn = Step | ToolResult | ClaimCall | Approval | Cancel
Command = Start | Select | Compare | Track | Criteria | Resume | ToARunningTurn
