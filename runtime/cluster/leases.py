"""A connection's hold on a turn, and the turns that outlive their connection."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from typing import Protocol, TypeVar

import msgspec
import trio
from msgspec.structs import replace

from turnward.actors.turn.sink import Outlet
from turnward.protocol.codec import packed
from turnward.protocol.commands import Addressed
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import ApprovalNeeded, Ended, Error, ToolCalled, TurnEvent
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import Grant, SessionKey, TurnKey
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.flows.states import TurnState

NO_SUCH_TURN = "No such detached turn: it never was one, or its grace ran out."
_GONE = Stop.of(Failure("disconnected", "The turn's connection closed."))
_ABANDONED = Stop.of(Failure("not_resumed", "Nobody resumed the turn within limits.detach_ms."))


_UNSENDABLE = Failure("bad_output", "The result holds a value that this connection's encoding cannot carry.")

E = TypeVar("E")


class Lease(Protocol):
    """A connection's hold on one turn: it takes the turn's events, and delivers commands to it."""

    finished: bool
    """Nothing more will come."""

    def take(self) -> list[TurnEvent | Error]: ...

    def deliver(self, command: Addressed) -> None: ...

    def release(self) -> None:
        """The owner has gone."""


Notify = Callable[[Lease], None]
"""Tells a lease's owner that there is something to take."""


def refusal(error: TurnwardError, key: TurnKey) -> Error:
    return Error(error.code, str(error), key.name, key.session.name)


def without_values(event: E) -> E:
    """A failed `ended` for one that cannot be encoded. Only its messages and output hold others' values."""
    if not isinstance(event, Ended):
        return event
    verdict = event.verdict and replace(event.verdict, output=None)
    return replace(
        event, outcome="failed", error=_UNSENDABLE, messages=[], tool_calls=[], output=None, verdict=verdict
    )


class AttachedLease:
    """The hold on an ordinary turn, which ends with its owner."""

    def __init__(self, live: LiveTurn, outlet: Outlet, notify: Notify) -> None:
        self.finished = False
        self._live = live
        self._outlet = outlet
        outlet.on_ready = lambda: notify(self)

    def take(self) -> list[TurnEvent | Error]:
        events: list[TurnEvent | Error] = list(iter(self._outlet.take, None))
        self.finished = self._outlet.drained
        return events

    def deliver(self, command: Addressed) -> None:
        self._live.deliver(command)

    def release(self) -> None:
        self._outlet.on_ready = lambda: None
        self._live.stop(_GONE)


class _Kept:
    """A detached turn, and the events that have gone out for it."""

    def __init__(self, live: LiveTurn, outlet: Outlet, limit: int) -> None:
        self.live = live
        self.outlet = outlet
        self.holder: DetachedLease | None = None
        self.expiry = trio.CancelScope()
        self.last = -1
        self._sent: deque[tuple[int, TurnEvent]] = deque()
        self._size = 0
        self._limit = limit
        live.inbox.on_approval_needed = self.wait_for_approvals

    def wait_for_approvals(self) -> None:
        """A person may take longer than the grace, so it lasts for as long as a call can be approved."""
        self.expiry.deadline = max(self.expiry.deadline, self.live.inbox.approval_deadline)

    @property
    def oldest(self) -> int:
        return self._sent[0][1].seq if self._sent else self.last + 1

    def since(self, after: int) -> list[TurnEvent]:
        """The events after that `seq`. Older ones are dropped once they are over the limit."""
        for event in iter(self.outlet.take, None):
            try:
                size = len(packed(event, msgspec.json.encode))
            except TurnwardError:
                event = without_values(event)
                size = len(msgspec.json.encode(event))
            self._sent.append((size, event))
            self._size = self._size + size
            self.last = event.seq
        while self._size > self._limit and self.oldest <= after:
            self._size -= self._sent.popleft()[0]
        newest_first = islice(reversed(self._sent), max(0, self.last - after))
        return [self._as_it_stands(event) for _, event in newest_first][::-1]

    def _as_it_stands(self, event: TurnEvent) -> TurnEvent:
        """A later owner must not ask again for an approval that was given, or run a call a second time."""
        match event:
            case ApprovalNeeded() | ToolCalled(client=True) if self.live.inbox.is_answered(event):
                return replace(event, answered=True)
        return event


class DetachedLease:
    """The hold on a detached turn. A later `resume` takes it away."""

    def __init__(self, kept: _Kept, after: int, notify: Notify, grace: float) -> None:
        self.finished = False
        self.after = after
        self._kept = kept
        self._notify = notify
        self._grace = grace
        earlier = kept.holder
        kept.holder = self
        kept.outlet.on_ready = lambda: notify(self)
        kept.expiry.deadline = float("inf")
        if earlier:
            earlier._notify(earlier)

    def take(self) -> list[TurnEvent | Error]:
        kept = self._kept
        (session, name) = self._kept.live.key
        if kept.holder is not self:
            self.finished = True
            return [Error("superseded", "The turn was resumed elsewhere.", name, session.name)]
        events = kept.since(self.after)
        self.after = kept.last
        self.finished = kept.outlet.drained
        return [*events]

    def deliver(self, command: Addressed) -> None:
        self._kept.live.deliver(command)

    def release(self) -> None:
        if (kept := self._kept).holder is self:
            kept.holder = None
            kept.outlet.on_ready = lambda: None
            kept.expiry.deadline = trio.current_time() + self._grace
            kept.wait_for_approvals()


class DetachedTurns:
    """The detached turns of this process. Each is kept until it has had no owner for the grace period."""

    def __init__(self, nursery: trio.Nursery, limits: Limits) -> None:
        self.turns: dict[TurnKey, _Kept] = {}
        self._nursery = nursery
        self._limits = limits

    def keep(self, live: LiveTurn, outlet: Outlet, notify: Notify) -> DetachedLease:
        if len(self.turns) >= self._limits.turns:
            self._make_room()
        key = live.key
        kept = _Kept(live, outlet, self._limits.replay_bytes)
        if earlier := self.turns.get(key):
            earlier.expiry.cancel()
        self.turns[key] = kept
        self._changed(key)
        self._nursery.start_soon(self._expire, key, kept)
        return DetachedLease(kept, -1, notify, self._limits.detach_ms / 1000)

    def forget(self, is_erased: Callable[[SessionKey], bool]) -> None:
        """Drop some sessions' turns that have ended, so that their text cannot be resumed."""
        for key, kept in list(self.turns.items()):
            if is_erased(key.session) and kept.live.ended:
                self.turns.pop(key).expiry.cancel()

    def resume(self, key: TurnKey, after: int, grant: Grant, notify: Notify) -> Lease:
        return self.hold(key, after, grant, notify)

    def hold(self, key: TurnKey, after: int, grant: Grant, notify: Notify) -> DetachedLease:
        kept = self.turns.get(key)
        if kept is None:
            raise TurnwardError("cannot_resume", NO_SUCH_TURN)
        grant.require_turn_of(kept.live.grant)
        if after > kept.last or (after == kept.last and kept.outlet.drained):
            raise TurnwardError(
                "cannot_resume", f"Nothing follows seq {after}. The last sent was {kept.last}."
            )
        if after + 1 < kept.oldest:
            raise TurnwardError(
                "cannot_resume", f"Events before {kept.oldest} are gone (limits.replay_bytes)."
            )
        lease = DetachedLease(kept, after, notify, self._limits.detach_ms / 1000)
        notify(lease)
        return lease

    def _make_room(self) -> None:
        """A result that was delivered goes first. Failing that, the oldest of the tenant that has most."""
        leaving = next((key for key, kept in self.turns.items() if kept.outlet.drained), None)
        if leaving is None:
            held = Counter(key.session.tenant for key in self.turns)
            ended = (key for key, kept in self.turns.items() if kept.live.life.state is TurnState.ENDED)
            leaving = max(ended, key=lambda key: held[key.session.tenant], default=None)
        if leaving:
            self.turns.pop(leaving).expiry.cancel()

    def _changed(self, key: TurnKey) -> None:
        """A turn has come or gone, which matters only where other processes can resume it."""

    async def _expire(self, key: TurnKey, kept: _Kept) -> None:
        with kept.expiry:
            await trio.sleep_forever()
        kept.live.stop(_ABANDONED)
        if self.turns.get(key, kept) is kept:
            self.turns.pop(key, None)
            self._changed(key)
