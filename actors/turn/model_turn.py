"""What a model's turn adds to the kernel's: a context, a timeline, and the completions it asks for."""

import dataclasses
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.budget import Purpose
from turnward.actors.turn.meter import Meter, estimate_prompt
from turnward.actors.turn.sink import Sink
from turnward.protocol.actor_messages import Deadlines
from turnward.protocol.conversation import Completion, ModelRequest
from turnward.protocol.draft import Draft
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import TurnEvent
from turnward.protocol.formats.base import Frame
from turnward.protocol.records import HitRecord, Span, SpanKind
from turnward.protocol.settings import Target
from turnward.protocol.tenancy import Grant, SessionKey

MAX_SPANS = 1_000
"""Later ones are only counted."""
MAX_HITS = 100


Tracer = Callable[[Span], str | None]
"""Gives the `traceparent` of a span that is still open, if its turn is traced."""


class Timeline:
    """A place in the tree of a turn's spans."""

    def __init__(self, span: Span, spans: list[Span], tracer: Tracer) -> None:
        self.span = span
        self.spans = spans
        self._tracer = tracer

    @classmethod
    def begin(cls, name: str, tracer: Tracer = lambda span: None) -> "Timeline":
        root = Span("turn", name, time.time(), 0)
        return cls(root, [root], tracer)

    def traceparent(self) -> str | None:
        """What lets a tool's own spans go inside this one. If it had no room, they go inside the turn's."""
        return self._tracer(self.span if self.span.id < MAX_SPANS else self.spans[0])

    def open(self, kind: SpanKind, name: str) -> "Timeline":
        span = Span(kind, name, time.time(), len(self.spans), self.span.id)
        root = self.spans[0]
        if len(self.spans) < MAX_SPANS:
            self.spans.append(span)
        else:
            root.unlisted += 1
        return Timeline(span, self.spans, self._tracer)

    def close(self, error: str | None = None) -> None:
        self.span.end = time.time()
        self.span.error = error or self.span.error

    @contextmanager
    def during(self, kind: SpanKind, name: str) -> Iterator["Timeline"]:
        inner = self.open(kind, name)
        try:
            yield inner
        except TurnwardError as error:
            inner.close(error.code)
            raise
        except BaseException as error:
            inner.close(type(error).__name__ if isinstance(error, Exception) else "cancelled")
            raise
        inner.close()


class Listener(Protocol):
    """Whoever is given the frames of a completion as they are read."""

    def begin(self, reply: Completion) -> None:
        """A server has accepted the request. The frames that follow are of this reply."""

    def take(self, frames: list[Frame]) -> bool:
        """Called with everything from one read. Raising closes the stream. True asks for `room`."""

    async def room(self) -> None:
        """Wait until the listener can take more."""


@dataclass
class CompletionJob:
    """A completion that is wanted, from whichever server."""

    request: ModelRequest
    deadlines: Deadlines
    purpose: Purpose
    session: SessionKey
    meter: Meter
    timeline: Timeline
    listener: Listener
    quirks_to_try: frozenset[str] = frozenset()
    """The quirks that its caller wants, beside those that the server is known to need."""
    answered_with: frozenset[str] = frozenset()
    """The quirks of the request that was answered."""
    deadline: float = math.inf
    published: bool = False
    """Output has gone out, so another attempt would repeat it."""
    heard_at: float | None = None
    """When the request that is under way last gave output."""

    def __post_init__(self) -> None:
        self.prompt_tokens = estimate_prompt(self.request)  # Now, since the request may be let go.


class Completer(Protocol):
    """Where completions come from: the upstream, or a dry run's stand-in."""

    is_dry_run: bool
    """It asks no model, so what it meters was not spent and what it says means nothing."""

    async def complete(self, targets: list[Target], job: CompletionJob) -> None:
        """Stream one reply to the listener, from the first of these servers that gives it."""


@dataclass(frozen=True)
class Context:
    """Where in a turn some work is."""

    grant: Grant
    session: SessionKey
    turn: str
    candidate: int | None = None
    tool: str | None = None
    """The built-in tool that it is inside. The owner is not shown a tool's inner workings."""
    depth: int = 0
    """How many sub-agents it is inside."""
    run: str | None = None
    """The id of the run that it is part of."""
    turn_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:16])
    """Unlike its name, no other turn has it."""


class ModelTurn(Turn):
    """The kernel's turn, with a context, a sink, a meter, a timeline and a source of completions."""

    def __init__(
        self,
        context: Context,
        sink: Sink,
        meter: Meter,
        timeline: Timeline,
        upstream: Completer,
        parent: Turn | None = None,
    ) -> None:
        """`parent` is the turn that it is a part of, or a run's work."""
        super().__init__(parent, context.grant.tenant)
        self.context = context
        self.sink = sink
        self.meter = meter
        self.timeline = timeline
        self.upstream = upstream
        self.root: ModelTurn = parent.root if isinstance(parent, ModelTurn) else self
        self.hits: deque[HitRecord] = deque(maxlen=MAX_HITS) if self.root is self else self.root.hits

    def emit(self, event: TurnEvent) -> None:
        if not self.context.tool:
            self.sink.put(event)

    def stream(self, frames: list[Frame], draft: Draft) -> None:
        if not self.context.tool:
            self.sink.stream(frames, draft)

    def for_candidate(self, candidate: int, *, is_subagent: bool) -> "ModelTurn":
        """A turn that can be stopped alone, and that stops when this one does."""
        depth = self.context.depth + 1 if is_subagent else self.context.depth
        context = dataclasses.replace(self.context, candidate=candidate, depth=depth)
        return self._child(context, self.timeline.open("candidate", str(candidate)))

    def for_tool(self, name: str, timeline: Timeline) -> "ModelTurn":
        return self._child(dataclasses.replace(self.context, tool=name), timeline)

    def _child(self, context: Context, timeline: Timeline) -> "ModelTurn":
        return ModelTurn(context, self.sink, self.meter, timeline, self.upstream, self)
