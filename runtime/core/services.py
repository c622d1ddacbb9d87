"""What a door may do, in three parts: `Turns`, `Sessions` and `Admin`.

A door takes these, and never the node.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import trio
from msgspec.structs import replace

from turnward.actors.turn.sink import Outlet, Sink
from turnward.actors.upstream.client import Upstream
from turnward.actors.upstream.pacer import Pacer
from turnward.protocol.actor_messages import Acknowledge, Clear, ListHits, Monitor
from turnward.protocol.codec import Ask
from turnward.protocol.commands import Addressed, Cancel, Opening
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import ToolCalled
from turnward.protocol.formats.chat.history import messages_of
from turnward.protocol.message import Message
from turnward.protocol.records import HitRecord, Notice, SessionState
from turnward.protocol.settings import Patch, Quota, Settings
from turnward.protocol.tenancy import OPERATOR, Grant, SessionKey, TurnKey
from turnward.runtime.cluster.cluster import Answers, Cluster
from turnward.runtime.cluster.leases import DetachedTurns
from turnward.runtime.cluster.presence import SHOWN_SESSIONS, PeerSessions
from turnward.runtime.cluster.session_stops import SessionStops
from turnward.runtime.cluster.stops import Cancels, Revocations
from turnward.runtime.core.activity import Activity
from turnward.runtime.core.actors import Actors
from turnward.runtime.core.admission import Admission
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.engine import SHUTDOWN, Engine
from turnward.runtime.core.notifier import Notifier
from turnward.runtime.core.observers import Observers
from turnward.runtime.core.plan import Planner
from turnward.runtime.core.storage import Storage
from turnward.runtime.core.tenants import Tenants
from turnward.runtime.flows.live import Caller, LiveTurn
from turnward.runtime.flows.live_run import LiveRun, RunPart
from turnward.runtime.settings.overrides import Overrides
from turnward.runtime.settings.secrets import KnownSecrets


class _Claim(Ask[ToolCalled | None]):
    key: TurnKey
    call_id: str


@dataclass(frozen=True)
class Turns:
    """What a door may do with turns: launch them, reach them, and see them all to their end."""

    live: Mapping[TurnKey, LiveTurn]
    """Those of this process."""
    detached: DetachedTurns
    settings: Callable[[], Settings]
    runs: set[LiveRun]
    """Those that are going on in this process. They show on the page, and a cancel reaches them."""
    stops: SessionStops
    _admission: Admission
    _planner: Planner
    _engine: Engine
    _cancels: Cancels
    _conversations: Conversations
    _pacer: Pacer
    _cluster: Cluster

    def __post_init__(self) -> None:
        self._cluster.answer(_Claim, self._claim_here)

    @property
    def draining(self) -> bool:
        return self._admission.closed

    def launch(self, command: Opening, session: SessionKey, caller: Caller, sink: Sink) -> LiveTurn:
        """Start a turn, or refuse it by raising. It never waits, so no reader waits on a turn."""
        if caller.run_part:
            caller.run_part.require_running()
        else:
            self.stops.require_allowed(session)
        earlier = self._admission.admit(command, session, caller.grant)
        live, flow = self._planner.plan(command, session, caller, sink)
        self._engine.start(live, flow, earlier.make_way())  # Only now: a refused command changes nothing.
        return live

    def replaces_one(self, command: Opening, session: SessionKey) -> bool:
        return self._admission.replaced_by(session, command.replaces) is not None

    def require_room(self) -> None:
        """A gateway that is behind refuses newcomers before it reads them, so that its turns stay alive."""
        lag = self._pacer.lag
        if lag > self.settings().limits.lag_ms / 1000:
            message = f"The gateway is {lag:.1f} s behind its streams (limits.lag_ms). Try again soon."
            raise TurnwardError.of(Failure("busy", message, retry_after=math.ceil(2 * lag)))

    def outlet_for(self, command: Opening, session: SessionKey) -> Outlet:
        """The sink of an owner who reads events."""
        named = session.name if command.detach else command.session
        return Outlet(command.turn, named, self.settings().limits)

    def deliver(self, session: SessionKey, command: Addressed) -> None:
        """Give a command to a turn of this process. A cancel's `keep` also reaches one that has ended."""
        key = TurnKey(session, command.turn)
        if live := self.live.get(key):
            live.deliver(command)
        if isinstance(command, Cancel) and command.keep is not None:
            self._conversations.cut(key, command.keep)

    def cancel(self, key: TurnKey, keep: int | None, grant: Grant) -> None:
        """Stop a turn, wherever it runs."""
        self._cancels.cancel(key, keep, grant)

    async def claim(self, key: TurnKey, call_id: str) -> ToolCalled:
        """Take a waiting call, wherever its turn runs, for one who does not hold that turn."""
        asked = _Claim(key, call_id)
        if key in self.live:
            answers = Answers([await self._claim_here(asked)], complete=True)
        else:
            answers = await self._cluster.ask_others(asked)
        call = next(filter(None, answers.values), None)
        if not call and not answers.complete:
            raise TurnwardError("busy", "A worker or node that may hold the call did not answer. Try again.")
        if not call:
            message = "No such call waits to be run: it is unknown, not approved, claimed already, or over."
            raise TurnwardError("not_found", message)
        return replace(call, turn=key.name, session=key.session.name, tenant=key.session.tenant)

    async def _claim_here(self, asked: _Claim) -> ToolCalled | None:
        live = self.live.get(asked.key)
        return live.claim(asked.call_id, "operator") if live else None

    def stop_all(self, reason: Stop) -> None:
        for live in self.live.values():
            live.stop(reason)

    async def wait_for_those_of(self, part: RunPart) -> None:
        """Until the turns of a part that has stopped have all ended."""
        for live in [live for live in self.live.values() if live.turn.parent is part.work]:
            await live.life.wait_for_the_end()

    async def drain(self, grace: float) -> None:
        """Take no more turns, give the running ones `grace` seconds, then end them."""
        self._admission.closed = True
        with trio.move_on_after(grace):
            await self._quiet()
        self.stop_all(SHUTDOWN)
        await self._quiet()

    async def _quiet(self) -> None:
        while self.live:
            oldest = next(iter(self.live.values()))
            await oldest.life.wait_for_the_end()


class _RequireQuiet(Ask[None]):
    session: SessionKey


class _Erase(Ask[None]):
    session: SessionKey


class Sessions:
    """What a door may do with sessions: their histories, their hits, and whether they are watched."""

    def __init__(
        self,
        conversations: Conversations,
        detached: DetachedTurns,
        actors: Actors,
        peers: PeerSessions,
        cluster: Cluster,
        revocations: Revocations,
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        """`flush` brings the ledger and the store into step."""
        self._conversations = conversations
        self._detached = detached
        self._alarm = actors.alarm
        self._guard = actors.guard
        self._peers = peers
        self._cluster = cluster
        self._revocations = revocations
        self._flush = flush
        cluster.answer(_RequireQuiet, lambda asked: conversations.require_quiet(asked.session))
        cluster.answer(_Erase, lambda asked: self._erase(asked.session))

    async def messages(self, session: SessionKey) -> list[Message]:
        return messages_of(await self._conversations.entries(session))

    async def replace(
        self, session: SessionKey, messages: Sequence[Message], grant: Grant, quota: Quota
    ) -> None:
        """Replace a history. It is refused while a turn is adding to it, in any process."""
        theirs = await self._cluster.ask_others(_RequireQuiet(session))
        await self._conversations.require_quiet(session)
        self._revocations.require_current(grant)  # Its tenant may have been erased while it waited.
        await self._conversations.replace(session, messages, quota)
        if not messages:  # Nothing is left to show a silent process's turn that it has been overtaken.
            _require_gone_everywhere(theirs)

    async def delete(self, session: SessionKey) -> None:
        """Every process stops the turn that would write the text back, and erases what it holds of it."""
        theirs = await self._cluster.ask_all(_Erase(session))
        await self._flush()  # A process that only shares the store may have recorded hits too.
        await self._clear_hits_of(session)
        await self._flush()
        _require_gone_everywhere(theirs)

    def forget(self, session: SessionKey) -> None:
        """Drop the history of a connection's own session. It does not wait."""
        self._conversations.forget(session)

    async def states(self, most: int = SHOWN_SESSIONS, also: Sequence[SessionKey] = ()) -> list[SessionState]:
        return await self._peers.sessions(most, also)

    async def watch(self, session: SessionKey, watched: bool) -> None:
        await self._guard.ask(Monitor(session, watched), None)

    async def hits(self, grant: Grant = OPERATOR) -> list[HitRecord]:
        return await self._alarm.ask(ListHits(grant), None)

    async def acknowledge(self, ids: list[str] | None, grant: Grant = OPERATOR) -> int:
        return await self._alarm.ask(Acknowledge(ids, grant), None)

    async def clear(self, ids: list[str] | None, grant: Grant = OPERATOR) -> int:
        return await self._alarm.ask(Clear(ids, grant), None)

    async def _erase(self, session: SessionKey) -> None:
        await self._conversations.silence(session)
        self._detached.forget(lambda other: other == session)
        await self._clear_hits_of(session)
        await self._conversations.erase(session)

    async def _clear_hits_of(self, session: SessionKey) -> None:
        await self.clear([hit.id for hit in await self.hits() if (hit.tenant, hit.session) == session])


def _require_gone_everywhere(theirs: Answers[None]) -> None:
    if not theirs.complete:
        message = "It is deleted here, but a worker or node that may hold it did not answer. Try again."
        raise TurnwardError("busy", message)


@dataclass(frozen=True)
class Admin:
    """What a door may do for the operator: change settings, manage tenants, and see how the runtime is."""

    observers: Observers
    tenants: Tenants
    cluster: Cluster
    activity: Activity
    notifier: Notifier
    secrets: KnownSecrets
    _overrides: Overrides
    _storage: Storage
    _upstream: Upstream
    _live: Mapping[TurnKey, LiveTurn]

    def settings(self) -> Settings:
        return self._overrides.settings()

    def changed_settings(self) -> Mapping[str, Any]:
        """The settings that were changed at run time, by dotted key."""
        return self._overrides.changes()

    def configure(self, patch: Patch) -> None:
        """Change settings for every turn from now on. If any part is invalid, nothing changes."""
        self._overrides.change(patch)
        self.observers.announce(Notice("changed"))

    async def flush(self) -> None:
        await self._storage.flush()

    def count_running(self) -> int:
        return len(self._live)

    def lag(self) -> float:
        return self._upstream.pacer.lag

    def store_status(self) -> dict[str, str]:
        return self._storage.status()

    def problems(self) -> list[str]:
        problems = [*self._storage.problems(), self.cluster.problem, self._overrides.problem]
        if self.lag() > self.settings().limits.lag_ms / 4000:
            problems.append(f"Streams are {self.lag():.1f} s behind. Add workers.")
        return [problem for problem in problems if problem]
