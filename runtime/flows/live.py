"""A turn that has been admitted, as its door holds it."""

import dataclasses
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec.structs import replace

from turnward.actors.kernel.turn import CANCELLED
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Addressed, Approval, Cancel, Opening, Step, ToolResult, Track
from turnward.protocol.conversation import Completion
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.events import Ended
from turnward.protocol.formats.chat.history import messages_of, tool_call_of
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Graded, Verdict
from turnward.protocol.settings import Quota, Route, Settings
from turnward.protocol.tenancy import OPERATOR, Grant
from turnward.runtime.flows.base import Conclusion
from turnward.runtime.flows.inbox import Inbox

TurnKey = tuple[str, str]
"""A session, and a turn's name in it."""


@dataclass(frozen=True)
class Caller:
    """What a door gives a turn, beside its command."""

    may_read_files: bool = False
    grant: Grant = OPERATOR
    route: Route | None = None
    output_type: Any = None
    tools: Sequence[Callable[..., Any]] = ()
    checks: Sequence[Callable[[str], Any]] = ()
    finder: Callable[[str], Any] | None = None
    """Of a candidate's final answer."""

    def with_functions(self, adapted: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Caller":
        return dataclasses.replace(
            self,
            tools=[*map(adapted, self.tools)],
            checks=[*map(adapted, self.checks)],
            finder=self.finder and adapted(self.finder),
        )


@dataclass(eq=False)
class LiveTurn:
    command: Opening
    settings: Settings
    turn: ModelTurn
    grant: Grant
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    keep: int | None = None
    """How much of the answer its owner took in."""
    inbox: Inbox = field(default_factory=Inbox)
    ended: Ended | None = None
    reply: Completion | None = None
    """The one that `ended` tells of."""
    began: float = field(default_factory=time.time)
    began_at: float = field(default_factory=trio.current_time)
    finished: trio.Event = field(default_factory=trio.Event)

    @property
    def key(self) -> TurnKey:
        return self.turn.context.session, self.turn.context.turn

    @property
    def quota(self) -> Quota:
        return self.grant.quota or self.settings.quota

    def deliver(self, command: Addressed) -> None:
        """Take a command for the running turn, without waiting."""
        match command:
            case Cancel():
                self.keep = self.keep if command.keep is None else command.keep
                self.turn.stop(CANCELLED)
            case ToolResult() | Approval():
                self.inbox.add_result(command)
            case Step() if isinstance(self.command, Track) and self.command.online:
                self.inbox.add_step(command)
            case Step():
                raise TurnwardError("bad_message", "Only an online `track` takes steps.")

    async def stop_and_wait(self) -> None:
        """When this returns, all the turn's work has stopped."""
        self.turn.stop(CANCELLED)
        with trio.CancelScope(shield=True):
            await self.finished.wait()

    def end(self, stop: Stop, conclusion: Conclusion) -> Ended:
        hit, self.reply, usage = conclusion.hit, conclusion.reply, self.turn.meter.usage
        ended = self.ended = Ended(
            outcome=stop.outcome, text=conclusion.text, usage=usage, error=stop.error and stop.error.brief()
        )
        ended.messages, ended.output = messages_of(conclusion.exchange), conclusion.output
        self.turn.timeline.span.spend = usage
        self.turn.timeline.close(None if stop.outcome == "completed" else stop.code)
        if hit:
            ended.hit = replace(hit, turn="", seq=-1, session=None)
            ended.loop_start = hit.start if hit.stream == "answer" else None
        ended.route, ended.warnings = self.reply.route if self.reply else None, list(self.turn.meter.warnings)
        if self.reply and (stop.outcome == "completed" or conclusion.result):
            ended.finish_reason = self.reply.finish
            ended.tool_calls = [tool_call_of(call) for call in self.reply.calls]
        match result := conclusion.result:
            case Verdict():
                ended.verdict, result.output = result, conclusion.output
            case Comparison():
                ended.comparison = result
            case Curve():
                ended.curve = result
            case CriteriaListing():
                ended.criteria = result
        if isinstance(result, Graded):
            result.usage = usage
        return ended
