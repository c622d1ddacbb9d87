"""The kernel's turn, with what a model's turn adds: a place, an owner and a meter."""

import dataclasses
from dataclasses import dataclass

from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.meter import Meter
from turnward.actors.turn.order import Completer
from turnward.actors.turn.sink import Sink
from turnward.actors.turn.timeline import Timeline
from turnward.protocol.draft import Draft
from turnward.protocol.events import TurnEvent
from turnward.protocol.formats.base import Frame
from turnward.protocol.tenancy import Grant, SessionKey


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


class ModelTurn(Turn):
    """The kernel's turn, with a context, a sink, a meter, a timeline and a source of completions."""

    def __init__(
        self,
        context: Context,
        sink: Sink,
        meter: Meter,
        timeline: Timeline,
        upstream: Completer,
        parent: "ModelTurn | None" = None,
    ) -> None:
        super().__init__(parent, context.grant.tenant)
        self.context = context
        self.sink = sink
        self.meter = meter
        self.timeline = timeline
        self.upstream = upstream
        self.root: ModelTurn = parent.root if parent else self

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
