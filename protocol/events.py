"""What a turn tells its owner. Events tolerate unknown fields, so that old clients keep working."""

from typing import TYPE_CHECKING, Generic

from msgspec import Struct

from turnward.protocol.conversation import Stream
from turnward.protocol.errors import Failure, Outcome
from turnward.protocol.message import Message, ToolCall
from turnward.protocol.plain import PlainData
from turnward.protocol.results import Advice, Comparison, CriteriaListing, Curve, OutputT, Usage, Verdict


class Event(Struct, PlainData, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base of a turn's events. Its fields are filled in on delivery."""

    turn: str = ""
    """The turn's name."""
    seq: int = -1
    """The event's place in its turn, from 0, with no gaps."""
    session: str | None = None
    """The session's name, if the command gave one."""
    tenant: str | None = None
    """Over a connection, the one that the command named."""


class StreamEvent(Event, kw_only=True):
    """The base of the events about one stream, of one step, of one candidate."""

    stream: Stream
    """Whether it is about the answer, the reasoning or a tool call's arguments."""
    candidate: int | None = None
    """The candidate's place, from 0, in a turn that draws several."""
    step: int = 0
    """How many replies with tool calls came before this one."""


class Started(Event, tag="started", kw_only=True):
    """The first event of every turn."""


class Delta(StreamEvent, tag="delta", kw_only=True):
    """More text of one stream. With `candidate` it is a preview, and only `ended.text` is the answer."""

    text: str


class Hit(StreamEvent, tag="hit", kw_only=True):
    """The guard fired after `offset` characters of the stream. Its repetition began at `start`."""

    rule: str
    """The name of the rule that fired."""
    unit: str
    """The text that was repeated."""
    repeats: int
    """How many times it came."""
    offset: int
    start: int
    cancelled: bool
    """The stream was cut. False if the guard only reports."""
    alarm: bool = True
    """It raises a card on the web page."""
    summary: str = ""
    """In plain words, where `unit` alone does not say what was repeated."""
    tool: str | None = None
    """The built-in tool inside which it happened. Then only that tool's own stream was cut."""


class Discard(StreamEvent, tag="discard", kw_only=True):
    """The stream is being sampled again: keep its first `keep` characters and drop the rest."""

    keep: int


class CandidateEnded(Event, tag="candidate", kw_only=True):
    """One candidate has been written and checked, or has been dropped."""

    candidate: int
    outcome: Outcome
    error: Failure | None = None
    model: str | None = None
    """The model or route that wrote it, if that was not the default."""
    passed: bool | None = None
    """Whether it passed the checks. None if it was not checked."""
    fault: str = ""
    """What the check that it failed said."""
    truncated: bool = False
    """The output limit cut it."""


class Scores(Event, tag="scores", kw_only=True):
    """Each candidate's score so far."""

    scores: list[float | None]
    calls: int
    """How many judgements the scores rest on."""


class Progress(Event, tag="progress", kw_only=True):
    """Whether the steps up to `step` would already complete the task. No `score` means `error`."""

    step: int
    score: float | None
    advice: Advice
    """Whether the agent should go on, is done, or should give up."""
    candidate: int | None = None
    reason: str = ""
    error: Failure | None = None


class ToolEvent(Event, kw_only=True):
    """The base of the events about one call of a tool."""

    id: str
    """What an answer to the call must name."""
    name: str
    """The tool's name."""
    candidate: int | None = None
    step: int = 0


class ToolCalled(ToolEvent, tag="tool_call", kw_only=True):
    """The model has called a tool. If `client` is true, the turn waits for a `tool_result` with this `id`."""

    arguments: str
    """As JSON text."""
    client: bool
    answered: bool = False
    """It no longer waits, as may be when a resume replays it. Do not run it."""
    traceparent: str | None = None
    """The call's span, if the turn is traced."""


class ToolClaimed(ToolEvent, tag="tool_claimed", kw_only=True):
    """`claimant` was the first to claim this call, and nobody else may run it."""

    claimant: str


class ApprovalNeeded(ToolEvent, tag="approval_needed", kw_only=True):
    """A call waits for an `approval` with this `id`."""

    arguments: str
    """As JSON text."""
    answered: bool = False
    """It no longer waits, as may be when a resume replays it. Do not ask anyone."""


class CheckNeeded(Event, tag="check_needed", kw_only=True):
    """Under `check_output`, an answer waits for a `tool_result` with this `id`. An `error` turns it down."""

    id: str
    text: str


class ToolReturned(ToolEvent, tag="tool_result", kw_only=True):
    """A call is over. If the client is still working on it, it should stop."""

    content: str
    """The result, as the model is shown it."""
    error: bool
    """The call failed, and `content` says why."""


class Ended(Event, Generic[OutputT], tag="ended", kw_only=True):
    """The last event of every turn, sent once all of its work has stopped."""

    outcome: Outcome
    text: str
    """The answer, or as much of it as there was when the turn stopped."""
    usage: Usage
    """All that the turn spent, with its candidates, retries and judgements."""
    error: Failure | None = None
    """Why the turn failed or was stopped, if the outcome alone does not say."""
    finish_reason: str | None = None
    """Why the model ended its reply, such as `stop` or `length`."""
    route: str | None = None
    """The one that answered."""
    warnings: list[str] = []
    """What went less than well, though the turn could go on."""
    tool_calls: list[ToolCall] = []
    """Whole calls that the turn had no tools to run."""
    hit: Hit | None = None
    """The hit that ended the turn, if one did."""
    loop_start: int | None = None
    """In a guarded turn, `text[:loop_start]` is the good part."""
    if TYPE_CHECKING:
        verdict: Verdict[OutputT] | None = None
    else:  # With its parameter, it would have another name in the protocol's schema.
        verdict: Verdict | None = None
    comparison: Comparison | None = None
    """The result of `compare`."""
    curve: Curve | None = None
    """The result of `track`."""
    criteria: CriteriaListing | None = None
    """The result of `criteria`."""
    messages: list[Message] = []
    """What the turn added to the conversation."""
    output: OutputT = None  # type: ignore[assignment]
    """The answer's value, of the type that `output` named. Only a completed turn has one, so check that."""


class Error(Struct, tag_field="type", tag="error", omit_defaults=True):
    """One command was refused. The connection and its other turns go on."""

    code: str
    message: str
    turn: str | None = None
    session: str | None = None
    retry_after: float | None = None
    tenant: str | None = None


class Authorized(Struct, tag_field="type", tag="authorized", omit_defaults=True):
    """The answer to an `authorize`: what the connection's token is bound to, and how long it lasts."""

    session: str | None = None
    preset: str | None = None
    expires_in_s: float | None = None
    error: Failure | None = None
    """Why the new token was refused, so that the old one stays, or why the old one is no longer good."""


class Pong(Struct, tag_field="type", tag="pong"):
    """The answer to a `ping`."""


MidTurnEvent = (
    Started
    | Delta
    | Hit
    | Discard
    | CandidateEnded
    | Scores
    | Progress
    | ToolCalled
    | ApprovalNeeded
    | ToolClaimed
    | ToolReturned
    | CheckNeeded
)
TurnEvent = MidTurnEvent | Ended
"""Any event of a turn."""
