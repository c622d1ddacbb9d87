"""A turn that has been launched, as its door holds it."""

import dataclasses
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec.structs import replace

from turnward.actors.kernel.turn import CANCELLED
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import (
    Addressed,
    Approval,
    Cancel,
    ClaimCall,
    Opening,
    Start,
    Step,
    ToolResult,
    Track,
)
from turnward.protocol.conversation import Completion, Entry
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.events import Ended, ToolCalled, ToolClaimed
from turnward.protocol.formats.chat.history import messages_of, tool_call_of
from turnward.protocol.message import Message
from turnward.protocol.records import TurnSummary, with_recoveries
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Graded, Usage, Verdict
from turnward.protocol.settings import Quota, Route, Settings
from turnward.protocol.tenancy import OPERATOR, Grant, TurnKey
from turnward.runtime.flows import Conclusion, Flow
from turnward.runtime.flows.inbox import Inbox
from turnward.runtime.flows.live_batch import BatchRow
from turnward.runtime.flows.live_run import RunPart
from turnward.runtime.flows.states import Lifecycle
from turnward.runtime.flows.verification import Verification
from turnward.runtime.state.history import HistoryEnd

STOPPED_STORE_SECONDS = 0.25
"""How long the `ended` of a stopped turn waits for the store. The writes then go on without it."""
CLOCK_SKEW = 2.0
"""How far apart the clocks of two machines may be."""
HOST = socket.gethostname()


@dataclass(frozen=True)
class Caller:
    """What a door gives a turn, beside its command."""

    trusted: bool = False
    grant: Grant = OPERATOR
    account: str | None = None
    """The account whose quota the turn is under, if it has no tenant."""
    route: Route | None = None
    output_type: Any = None
    tools: Sequence[Callable[..., Any]] = ()
    checks: Sequence[Callable[[str], Any]] = ()
    finder: Callable[[str], Any] | None = None
    """Of a candidate's final answer."""
    run_part: RunPart | None = None
    batch_row: BatchRow | None = None
    flow: Callable[[Verification], Flow] | None = None
    """Makes the flow of `Attempts`, whose candidates only a run can make."""

    def with_grant(self, grant: Grant) -> "Caller":
        return dataclasses.replace(self, grant=grant)

    def with_functions(self, adapted: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Caller":
        return dataclasses.replace(
            self,
            tools=[*map(adapted, self.tools)],
            checks=[*map(adapted, self.checks)],
            finder=self.finder and adapted(self.finder),
        )


@dataclass
class SaveSoFar:
    """One write of a running turn's exchange."""

    exchange: list[Entry]
    has_begun: bool = False
    done: trio.Event = field(default_factory=trio.Event)

    @property
    def is_waiting(self) -> bool:
        return not (self.has_begun or self.done.is_set())


@dataclass(eq=False)
class LiveTurn:
    """A turn from its launch to its `ended`. Its door delivers commands to it, and the engine runs it."""

    command: Opening
    settings: Settings
    turn: ModelTurn
    account: str | None = None
    """The account whose quota it is under."""
    keep: int | None = None
    """How much of the answer its owner took in."""
    inbox: Inbox = field(default_factory=Inbox)
    ended: Ended | None = None
    reply: Completion | None = None
    """The one that `ended` tells of."""
    began: float = field(default_factory=time.time)
    began_at: float = field(default_factory=trio.current_time)
    follows: HistoryEnd = None
    """The end of the history that it read."""
    save: SaveSoFar | None = None
    """The latest write of its exchange so far."""
    is_replaced: bool = False
    """A turn that replaces it has taken its place under `limits.turns`."""
    life: Lifecycle = field(default_factory=Lifecycle)
    stored: trio.Event = field(default_factory=trio.Event)
    """Set when it will write no more history, which may be after it has ended."""
    store_wait: trio.CancelScope = field(default_factory=lambda: trio.CancelScope(shield=True))
    """Its ending waits for the store in this."""
    told_to_stop: bool = False
    """Even after its work was done. Its ending then waits only briefly for the store."""

    @property
    def id(self) -> str:
        return self.turn.context.turn_id

    @property
    def key(self) -> TurnKey:
        return TurnKey(self.turn.context.session, self.turn.context.turn)

    @property
    def grant(self) -> Grant:
        return self.turn.context.grant

    @property
    def quota(self) -> Quota:
        return self.grant.quota_under(self.settings)

    def deliver(self, command: Addressed) -> None:
        """Take a command for the running turn, without waiting."""
        match command:
            case Cancel():
                if command.keep is not None:
                    self.keep = command.keep
                self.stop(CANCELLED)
            case ToolResult() | Approval():
                self.inbox.add_answer(command)
            case ClaimCall():
                self.claim(command.id, command.claimant)
            case Step() if isinstance(self.command, Track) and self.command.online:
                self.inbox.add_step(command)
            case Step():
                raise TurnwardError("bad_message", "Only an online `track` takes steps.")

    def claim(self, call_id: str, claimant: str) -> ToolCalled | None:
        """Give a waiting call to the first who asks to run it, and tell the owner who that was."""
        call = None if self.turn.stopped else self.inbox.claim(call_id)
        if call:
            claimed = ToolClaimed(
                id=call.id, name=call.name, candidate=call.candidate, step=call.step, claimant=claimant
            )
            self.turn.sink.put(claimed)
        return call

    def began_by(self, moment: float, host: str) -> bool:
        """Whether it had begun at `moment`, by the clock of `host`. In doubt it had, so no stop is missed."""
        return self.began <= moment + (0 if host == HOST else CLOCK_SKEW)

    def stop(self, reason: Stop) -> None:
        """Stop its work. If that is done already, its ending waits no longer for the store."""
        self.turn.stop(reason)
        self.told_to_stop = True
        if self.ended:
            soon = trio.current_time() + STOPPED_STORE_SECONDS
            self.store_wait.deadline = min(self.store_wait.deadline, soon)

    async def stop_and_wait(self) -> None:
        """When this returns, all the turn's work has stopped."""
        self.stop(CANCELLED)
        with trio.CancelScope(shield=True):  # Its work is cancelled, and its ending is bounded.
            await self.life.wait_for_the_end()

    def summary(self) -> TurnSummary:
        turn = self.turn
        root = self.turn.timeline.span
        ended = self.ended
        first_token = turn.meter.first_output_at
        was_stopped = ended and ended.outcome not in ("completed", "failed")
        return TurnSummary(
            id=self.id,
            key=self.key,
            kind=root.name,
            began=self.began,
            seconds=(root.end or time.time()) - root.start,
            outcome=ended.outcome if ended else None,
            error=root.error,
            tags=self.command.tags,
            traceparent=self.command.traceparent,
            spans=turn.timeline.spans,
            dry_run=turn.upstream.is_dry_run,
            billed=self.billed,
            warnings=list(turn.meter.warnings),
            run=turn.context.run,
            hits=with_recoveries(turn.hits, turn.timeline.spans) if root.end else list(turn.hits),
            first_token_seconds=first_token - self.began_at if first_token else None,
            stop_seconds=trio.current_time() - turn.stopped_at if was_stopped else None,
            conversation=self._conversation() if self.settings.trace_text else None,
        )

    @property
    def billed(self) -> Usage:
        return Usage() if self.turn.upstream.is_dry_run else self.turn.meter.usage

    def _conversation(self) -> list[Message] | None:
        if not self.ended:
            return None
        asked = []
        if isinstance(command := self.command, Start):
            asked = [Message("system", command.system)] if command.system else []
            asked += command.messages or ()
        answer = Message("assistant", self.ended.text, tool_calls=self.ended.tool_calls or None)
        return [*asked, *self.ended.messages[:-1], answer]

    def conclude(self, stop: Stop, conclusion: Conclusion) -> Ended:
        """Write its `ended`, which the engine sends once the store has had its chance."""
        reply = conclusion.reply
        ended = Ended(
            outcome=stop.outcome,
            text=conclusion.text,
            usage=self.turn.meter.usage,
            error=stop.error and stop.error.brief(),
            route=reply.route if reply else None,
            warnings=list(self.turn.meter.warnings),
            messages=messages_of(conclusion.exchange),
            output=conclusion.output,
        )
        ended.warnings += conclusion.revision.warnings
        if hit := conclusion.hit:
            ended.hit = replace(hit, turn="", seq=-1, session=None)
            ended.loop_start = hit.start if hit.stream == "answer" else None
        if reply and (stop.outcome == "completed" or conclusion.result):
            ended.finish_reason = reply.finish
            ended.tool_calls = [tool_call_of(call) for call in reply.calls]
        match result := conclusion.result:
            case Verdict():
                result.output = conclusion.output
                ended.verdict = result
            case Comparison():
                ended.comparison = result
            case Curve():
                ended.curve = result
            case CriteriaListing():
                ended.criteria = result
        if isinstance(result, Graded):
            result.usage = ended.usage
        self.reply = reply
        self.ended = ended
        return ended
