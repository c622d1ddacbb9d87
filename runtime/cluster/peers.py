"""Other processes that share our store: other gateways, or an MCP server beside this one."""

import time
import uuid
from collections.abc import Mapping
from contextlib import suppress

import trio

from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import CANCELLED, Turn
from turnward.actors.ledger import Ledger
from turnward.protocol.calls import ListSessions
from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import Presence, SessionState, StoredCancel
from turnward.runtime.flows.live import LiveTurn, TurnKey

SHOWN_SESSIONS = 200
MAX_CANCELS = 1_000
PRESENCE_SECONDS = 1.0
REFRESH_SECONDS, STALE_SECONDS, FORGET_SECONDS = 5.0, 15.0, 600.0
CLOCK_SKEW = 2.0


class Peers:
    def __init__(self, live: Mapping[TurnKey, LiveTurn], ledger: Ledger, guard: Ref[Turn | None]) -> None:
        self.node = uuid.uuid4().hex[:12]
        self._live, self._ledger, self._guard = live, ledger, guard
        self._obeyed: set[str] = set()
        self._told: list[SessionState] = []

    def cancel(self, session: str, turn: str) -> None:
        """Stop a turn, wherever it runs. The cancel is stored, so a broker's outage only delays it."""
        if running := self._live.get((session, turn)):
            running.turn.stop(CANCELLED)
        else:
            if len(waiting := self._ledger.rows("cancels")) >= MAX_CANCELS:
                self._ledger.delete("cancels", min(waiting, key=lambda key: waiting[key].time))
            key = uuid.uuid4().hex
            self._obeyed = (self._obeyed & waiting.keys()) | {key}
            self._ledger.put("cancels", key, StoredCancel(session, turn, time.time()))

    def obey_cancels(self) -> None:
        """Each once, and not on a later turn that happens to have the same name."""
        cancels = self._ledger.rows("cancels")
        for cancel in (cancels[key] for key in cancels.keys() - self._obeyed):
            running = self._live.get((cancel.session, cancel.turn))
            if running and running.began <= cancel.time + CLOCK_SKEW:
                running.turn.stop(CANCELLED)
        self._obeyed = set(cancels)

    async def sessions(self) -> list[SessionState]:
        """Ours, then theirs. Those with a running turn come first."""
        theirs, now = [], time.time()
        for node, presence in self._ledger.rows("presence").items():
            if node != self.node:
                alive = now - presence.time < STALE_SECONDS
                theirs += [
                    SessionState(s.session, s.watched, s.readings, s.running * alive)
                    for s in presence.sessions
                ]
        return await self._with(theirs)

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

    async def _with(self, theirs: list[SessionState]) -> list[SessionState]:
        live = list(self._live)
        named = [session for session, _ in live] + [state.session for state in theirs]
        ours = await self._guard.ask(ListSessions(SHOWN_SESSIONS, named), None)
        states = {state.session: state for state in ours}
        for state in theirs:
            states[state.session].readings = states[state.session].readings or state.readings
            states[state.session].running += state.running
        for session, turn in live:
            states[session].running.append(turn)
        return sorted(states.values(), key=lambda state: not state.running)[:SHOWN_SESSIONS]
