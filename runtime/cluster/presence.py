"""The sessions of every process that shares our store, such as other gateways or an MCP server."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import trio
from msgspec import UNSET
from msgspec.structs import replace

from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.protocol.actor_messages import ListSessions
from turnward.protocol.commands import Generating
from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import Presence, SessionState
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.cluster.cluster import Cluster, Left
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.flows.live_run import LiveRun
from turnward.runtime.settings.overrides import section_patch

SHOWN_SESSIONS = 200
PRESENCE_SECONDS = 1.0
REFRESH_SECONDS = 5.0
STALE_SECONDS = 15.0
FORGET_SECONDS = 600.0


class PeerSessions:
    """Tells the others of our sessions through the ledger, and lists theirs with ours."""

    def __init__(
        self,
        cluster: Cluster,
        live: Mapping[TurnKey, LiveTurn],
        runs: Collection[LiveRun],
        ledger: Ledger,
        guard: Ref[Turn | None],
        settings: Callable[[], Settings],
    ) -> None:
        self.node = cluster.node
        self._live = live
        self._runs = runs
        self._ledger = ledger
        self._guard = guard
        self._settings = settings
        self._told: list[SessionState] = []
        cluster.hear(Left, self._forget)

    def _forget(self, left: Left) -> None:
        if left.node in self._ledger.rows("presence"):
            self._ledger.delete("presence", left.node)

    async def sessions(
        self, most: int = SHOWN_SESSIONS, also: Sequence[SessionKey] = ()
    ) -> list[SessionState]:
        """The sessions of every process, ours first. Those with a running turn come before the rest."""
        theirs = []
        for node, presence in self._ledger.rows("presence").items():
            if node != self.node:
                alive = time.time() - presence.time < STALE_SECONDS
                theirs += [_from_stored(state, alive) for state in presence.sessions]
        return await self._with(theirs, most, also)

    async def keep_announcing(self) -> None:
        while True:
            await trio.sleep(PRESENCE_SECONDS)
            with suppress(TurnwardError):  # StreamGuard crashed, which its supervisor has reported.
                await self.announce()

    async def announce(self) -> None:
        """Tell the others of our sessions, and tidy away what nobody needs any more."""
        now = time.time()
        told = self._ledger.rows("presence").get(self.node) or Presence(0, [])
        sessions = [state for state in await self._with([]) if state.readings or state.running]
        for state in sessions:
            state.guard_enabled = self._settings().guard.enabled
        busy = any(state.running for state in sessions)
        if sessions != self._told or (busy and now - told.time > REFRESH_SECONDS):
            self._told = sessions
            self._ledger.put("presence", self.node, Presence(now, [*map(_as_stored, sessions)]))
        for table in ("presence", "cancels"):
            for key, row in list(self._ledger.rows(table).items()):
                if now - row.time > FORGET_SECONDS:
                    self._ledger.delete(table, key)

    async def _with(
        self, theirs: list[SessionState], most: int = SHOWN_SESSIONS, also: Sequence[SessionKey] = ()
    ) -> list[SessionState]:
        live = dict(self._live)
        of_runs = {key: (run.id, since) for run in self._runs for key, since in run.standing_turns().items()}
        named = [key.session for key in [*live, *of_runs]] + [state.key for state in theirs]
        ours = await self._guard.ask(ListSessions(most, [*named, *also]), None)
        states = {state.key: state for state in ours}
        for other in theirs:
            state = states[other.key]
            state.readings = state.readings or other.readings
            for name in other.running:
                state.note_running(name, other.since or None)
            state.guarded = state.guarded or other.guarded
            for run in other.runs or ():
                state.note_run(run)
            if other.running and state.guard_enabled is not False:
                state.guard_enabled = other.guard_enabled
        for key, running in live.items():
            state = states[key.session]
            state.note_running(key.name, running.began)
            state.note_run(running.turn.context.run)
            own = section_patch(running.command.guard) if isinstance(running.command, Generating) else {}
            if "enabled" in own:
                state.guarded = (state.guarded or {}) | {key.name: own["enabled"]}
        for key, (run, since) in of_runs.items():
            states[key.session].note_running(key.name, since)
            states[key.session].note_run(run)
        longest_first = sorted(states.values(), key=lambda state: (not state.running, state.since or 0))
        return longest_first[: most + len(also)]


def _as_stored(state: SessionState) -> SessionState:
    return replace(state, session=state.key.stored, tenant=UNSET)


def _from_stored(state: SessionState, alive: bool) -> SessionState:
    tenant, name = SessionKey.from_stored(state.session)
    state = replace(state, session=name, tenant=tenant or UNSET)
    return state if alive else replace(state, running=[], runs=UNSET)
