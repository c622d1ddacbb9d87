"""Stops a whole session. An agent is often between two requests, so its next ones are refused as well."""

import math
import time
from collections.abc import Collection, Mapping

from cachetools import LRUCache

from turnward.actors.kernel.turn import CANCELLED
from turnward.actors.ledger import Ledger
from turnward.protocol.codec import Ask
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.records import SessionStop
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.flows.live_run import LiveRun

REFUSED_SECONDS = 600
MAX_STOPPED = 10_000


class _SessionStopped(Ask[None]):
    session: str
    stop: SessionStop


class SessionStops:
    """A stop goes straight to the other processes, and to the store for those that cannot be reached.

    A run is ended instead, and its turns are never refused: the same task, run again, has the same session.
    """

    def __init__(
        self, cluster: Cluster, ledger: Ledger, live: Mapping[TurnKey, LiveTurn], runs: Collection[LiveRun]
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._live = live
        self._runs = runs
        self._heard: LRUCache[str, SessionStop] = LRUCache(MAX_STOPPED)
        self._obeyed: LRUCache[str, SessionStop] = LRUCache(MAX_STOPPED)
        cluster.hear(_SessionStopped, self._hear)
        ledger.when_adopted("stopped", self._obey_stored)

    def stop(self, session: SessionKey) -> None:
        now = time.time()
        self._announce(session, SessionStop(now, until=now + REFUSED_SECONDS))

    def allow(self, session: SessionKey) -> None:
        self._announce(session, SessionStop(time.time(), until=0))

    def stopped_until(self, session: SessionKey) -> float | None:
        stop = self._in_force(session)
        return stop.until if stop else None

    def require_allowed(self, session: SessionKey) -> None:
        if stop := self._in_force(session):
            seconds = math.ceil(stop.until - time.time())
            message = (
                f"An operator stopped this session. It takes no turns for {seconds} s more, "
                "unless it is allowed again on the monitor."
            )
            raise TurnwardError.of(Failure("session_stopped", message))

    def forget(self, tenant: str) -> None:
        prefix = SessionKey.prefix_of(tenant)
        for known in (self._heard, self._obeyed):
            for stored in [stored for stored in known if stored.startswith(prefix)]:
                del known[stored]
        for stored in [stored for stored in self._ledger.rows("stopped") if stored.startswith(prefix)]:
            self._ledger.delete("stopped", stored)

    def _announce(self, session: SessionKey, stop: SessionStop) -> None:
        rows = self._ledger.rows("stopped")
        for stored in [stored for stored, old in rows.items() if old.time + REFUSED_SECONDS < stop.time]:
            self._ledger.delete("stopped", stored)
        if len(rows) >= MAX_STOPPED and session.stored not in rows:
            raise TurnwardError("busy", f"{MAX_STOPPED} sessions have been stopped lately. Try again later.")
        self._ledger.put("stopped", session.stored, stop)
        self._cluster.tell_others(_SessionStopped(session.stored, stop))
        self._obey_once(session)

    def _hear(self, told: _SessionStopped) -> None:
        self._heard[told.session] = told.stop
        self._obey_once(SessionKey.from_stored(told.session))

    def _in_force(self, session: SessionKey) -> SessionStop | None:
        known = [self._ledger.rows("stopped").get(session.stored), self._heard.get(session.stored)]
        latest = max(filter(None, known), key=lambda stop: stop.time, default=None)
        return latest if latest and latest.until > time.time() else None

    def _obey_stored(self) -> None:
        for stored in list(self._ledger.rows("stopped")):
            self._obey_once(SessionKey.from_stored(stored))

    def _obey_once(self, session: SessionKey) -> None:
        """Once, so that a run which comes to the session later is not ended when some other stop arrives."""
        stop = self._in_force(session)
        if not stop or self._obeyed.get(session.stored) == stop:
            return
        self._obeyed[session.stored] = stop
        turns = [live for key, live in self._live.items() if key.session == session]
        for run in self._runs:
            is_in_it = run.has_used(session) or any(live.turn.context.run == run.id for live in turns)
            if is_in_it and run.began <= stop.time:
                run.obey(TurnKey(session, run.name_on_the_page))
        for live in turns:
            if not live.turn.context.run:
                live.stop(CANCELLED)
