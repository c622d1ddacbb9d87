"""What a turn tells its owner. Events tolerate unknown fields, so that old clients keep working."""

from typing import Any

from msgspec import Struct

from turnward.protocol.codes import Outcome
from turnward.protocol.conversation import Stream
from turnward.protocol.errors import Failure
from turnward.protocol.message import Message, ToolCall
from turnward.protocol.results import Advice, Comparison, CriteriaListing, Curve, Usage, Verdict


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    """`turn`, `seq` and `session` are filled in on delivery."""

    turn: str = ""
    seq: int = -1
    session: str | None = None


class StreamEvent(Event, kw_only=True):
    stream: Stream
    candidate: int | None = None
    step: int = 0


class Started(Event, tag="started", kw_only=True):
    pass


class Delta(StreamEvent, tag="delta", kw_only=True):
    text: str


class Hit(StreamEvent, tag="hit", kw_only=True):
    """The guard fired after `offset` characters of the stream. Its repetition began at `start`."""

    rule: str
    unit: str
    repeats: int
    offset: int
    start: int
    cancelled: bool
    alarm: bool = True
    summary: str = ""
    """In plain words, where `unit` alone does not say what was repeated."""
    tool: str | None = None
    """The built-in tool inside which it happened. Then only that tool's own stream was cut."""


class Discard(StreamEvent, tag="discard", kw_only=True):
    """The stream is being sampled again: keep its first `keep` characters and drop the rest."""

    keep: int


class CandidateEnded(Event, tag="candidate", kw_only=True):
    candidate: int
    outcome: Outcome
    error: Failure | None = None
    model: str | None = None
    passed: bool | None = None
    fault: str = ""
    """What the check that it failed said."""
    truncated: bool = False


class Scores(Event, tag="scores", kw_only=True):
    """Each candidate's score so far."""

    scores: list[float | None]
    calls: int


class Progress(Event, tag="progress", kw_only=True):
    """Whether the steps up to `step` would already complete the task. No `score` means `error`."""

    step: int
    score: float | None
    advice: Advice
    candidate: int | None = None
    reason: str = ""
    error: Failure | None = None


class ToolEvent(Event, kw_only=True):
    id: str
    name: str
    candidate: int | None = None
    step: int = 0


class ToolCalled(ToolEvent, tag="tool_call", kw_only=True):
    """If `client` is true, the turn waits for the client's `tool_result` with this `id`."""

    arguments: str
    client: bool


class ApprovalNeeded(ToolEvent, tag="approval_needed", kw_only=True):
    """The call waits for an `approval` with this `id`."""

    arguments: str


class ToolReturned(ToolEvent, tag="tool_result", kw_only=True):
    """The call is over. If the client is still working on it, it should stop."""

    content: str
    error: bool


class Ended(Event, tag="ended", kw_only=True):
    """The last event of every turn, sent once all of its work has stopped."""

    outcome: Outcome
    text: str
    usage: Usage
    error: Failure | None = None
    finish_reason: str | None = None
    route: str | None = None
    """The one that answered."""
    warnings: list[str] = []
    tool_calls: list[ToolCall] = []
    """Whole calls that the turn had no tools to run."""
    hit: Hit | None = None
    loop_start: int | None = None
    """In a guarded turn, `text[:loop_start]` is the good part."""
    verdict: Verdict | None = None
    comparison: Comparison | None = None
    curve: Curve | None = None
    criteria: CriteriaListing | None = None
    messages: list[Message] = []
    """What the turn added to the conversation."""
    output: Any = None
    """The answer's value, if the turn was given an `output`."""


class Error(Struct, tag_field="type", tag="error", omit_defaults=True):
    """One command was refused. The connection and its other turns go on."""

    code: str
    message: str
    turn: str | None = None
    session: str | None = None
    retry_after: float | None = None


class Pong(Struct, tag_field="type", tag="pong"):
    pass


TurnEvent = (
    Started
    | Delta
    | Hit
    | Discard
    | CandidateEnded
    | Scores
    | Progress
    | ToolCalled
    | ApprovalNeeded
    | ToolReturned
    | Ended
)
