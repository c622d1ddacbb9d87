"""Other processes that share our store: other gateways, or an MCP server beside this one."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import trio

from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.protocol.calls import ListSessions
from turnward.protocol.commands import Cancel, Generating
from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import Presence, SessionState, StoredCancel
from turnward.runtime.flows.live import LiveTurn, TurnKey
from turnward.runtime.settings.per_turn import switch

SHOWN_SESSIONS = 200
MAX_CANCELS = 1_000
PRESENCE_SECONDS = 1.0
REFRESH_SECONDS, STALE_SECONDS, FORGET_SECONDS = 5.0, 15.0, 600.0
CLOCK_SKEW = 2.0


class Peers:
    def __init__(
        self,
        node: str,
        live: Mapping[TurnKey, LiveTurn],
        ledger: Ledger,
        guard: Ref[Turn | None],
        cut_history: Callable[[TurnKey, int, float], None],
    ) -> None:
        self.node, self._live, self._ledger, self._guard = node, live, ledger, guard
        self._cut_history = cut_history
        self._obeyed: set[str] = set()
        self._told: list[SessionState] = []

    def cancel(self, session: str, turn: str, keep: int | None = None) -> None:
        """Stop a turn, wherever it runs. The cancel is stored, so a broker's outage only delays it."""
        cancel = StoredCancel(session, turn, time.time(), keep)
        if not self._obey(cancel):
            if len(waiting := self._ledger.rows("cancels")) >= MAX_CANCELS:
                self._ledger.delete("cancels", min(waiting, key=lambda key: waiting[key].time))
            key = uuid.uuid4().hex
            self._obeyed = (self._obeyed & waiting.keys()) | {key}
            self._ledger.put("cancels", key, cancel)

    def forget(self, node: str) -> None:
        if node in self._ledger.rows("presence"):
            self._ledger.delete("presence", node)

    def obey_cancels(self) -> None:
        """Each once, and not on a later turn that happens to have the same name."""
        cancels = self._ledger.rows("cancels")
        for cancel in (cancels[key] for key in cancels.keys() - self._obeyed):
            with suppress(TurnwardError):  # Too many changes are waiting. The turn has still been stopped.
                self._obey(cancel)
        self._obeyed = set(cancels)

    def _obey(self, cancel: StoredCancel) -> bool:
        """Whether the turn was running here."""
        running = self._live.get(key := (cancel.session, cancel.turn))
        if running and running.began <= cancel.time + CLOCK_SKEW:
            running.deliver(Cancel(turn=cancel.turn, keep=cancel.keep))
        if cancel.keep is not None:
            self._cut_history(key, cancel.keep, cancel.time)
        return running is not None

    async def sessions(self, most: int = SHOWN_SESSIONS, also: Sequence[str] = ()) -> list[SessionState]:
        """Ours, then theirs. Those with a running turn come first."""
        theirs, now = [], time.time()
        for node, presence in self._ledger.rows("presence").items():
            if node != self.node:
                alive = now - presence.time < STALE_SECONDS
                theirs += [
                    SessionState(s.session, s.watched, s.readings, s.running * alive, guarded=s.guarded)
                    for s in presence.sessions
                ]
        return await self._with(theirs, most, also)

    async def keep_announcing(self) -> None:
        while True:
            await trio.sleep(PRESENCE_SECONDS)
            with suppress(TurnwardError):  # StreamGuard crashed, which its supervisor has reported.
                await self.announce()

    async def announce(self) -> None:
        """Tell the others of our sessions, and tidy away what nobody needs any more."""
        now, told = time.time(), self._ledger.rows("presence").get(self.node) or Presence(0, [])
        sessions = [state for state in await self._with([]) if state.readings or state.running]
        busy = any(state.running for state in sessions)
        if sessions != self._told or (busy and now - told.time > REFRESH_SECONDS):
            self._told = sessions
            self._ledger.put("presence", self.node, Presence(now, sessions))
        for table in ("presence", "cancels"):
            for key, row in list(self._ledger.rows(table).items()):
                if now - row.time > FORGET_SECONDS:
                    self._ledger.delete(table, key)

    async def _with(
        self, theirs: list[SessionState], most: int = SHOWN_SESSIONS, also: Sequence[str] = ()
    ) -> list[SessionState]:
        live = dict(self._live)
        named = [session for session, _ in live] + [state.session for state in theirs]
        ours = await self._guard.ask(ListSessions(most, [*named, *also]), None)
        states = {state.session: state for state in ours}
        for state in theirs:
            states[state.session].readings = states[state.session].readings or state.readings
            states[state.session].running += state.running
            states[state.session].guarded = states[state.session].guarded or state.guarded
        for (session, turn), running in live.items():
            states[session].running.append(turn)
            if isinstance(running.command, Generating) and "enabled" in (
                own := switch(running.command.guard)
            ):
                states[session].guarded = (states[session].guarded or {}) | {turn: own["enabled"]}
        return sorted(states.values(), key=lambda state: not state.running)[: most + len(also)]
