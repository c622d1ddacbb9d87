"""The list of sessions: what each did in a period, and what it is doing now."""

import hashlib
import math
import time
from typing import Literal

from msgspec import Struct

from turnward.protocol.records import SessionState
from turnward.protocol.settings import GuardSettings
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.core.services import Admin, Sessions, Turns
from turnward.runtime.doors.gateway.monitor.query import Orders, Page, Query

ACTIVE_SECONDS = 15
"""For so long after a turn, a session may be an agent between two steps."""
Watching = Literal["watched", "partly", "unwatched", "paused", "guard_off"]


class SessionRow(Struct):
    """Its times and counts are those of the period that was asked for."""

    id: str
    session: str
    tenant: str | None
    time: float = 0
    """Of its first turn that is remembered, so that it keeps its place."""
    last: float = 0
    turns: int = 0
    hits: int = 0
    state: SessionState | None = None
    watching: Watching = "watched"
    running_seconds: float | None = None
    """Of the turn or run that has been going longest. None if nothing is."""
    stopped_until: float | None = None

    @property
    def is_running(self) -> bool:
        return self.running_seconds is not None

    def note(self, moment: float) -> None:
        self.time = min(self.time or moment, moment)
        self.last = max(self.last, moment)


_ORDERS: Orders[SessionRow] = {
    "last": lambda row: row.last,
    "turns": lambda row: row.turns,
    "hits": lambda row: row.hits,
    "longest": lambda row: -1 if row.running_seconds is None else row.running_seconds,
}


class _Rows(dict[SessionKey, SessionRow]):
    def __missing__(self, key: SessionKey) -> SessionRow:
        id = hashlib.sha256(key.stored.encode()).hexdigest()[:16]
        return self.setdefault(key, SessionRow(id, key.name, key.tenant))


async def list_sessions(query: Query, turns: Turns, sessions: Sessions, admin: Admin) -> Page[SessionRow]:
    settings = admin.settings()
    records = await admin.activity.turns()
    rows = _Rows()
    now = time.time()
    lately = set[str]()
    for record in records:
        row = rows[SessionKey(record.tenant, record.session)]
        if query.covers(record.time):
            row.note(record.time)
            row.turns += 1
        if record.time + record.seconds > now - ACTIVE_SECONDS:
            lately.add(row.id)
    for hit in await sessions.hits():
        row = rows[SessionKey(hit.tenant, hit.session)]
        if query.covers(hit.time):
            row.note(hit.time)
            if query.rule in (None, hit.rule):
                row.hits += 1
    states = {state.key: state for state in await sessions.states(settings.limits.sessions, list(rows))}
    for record in records:  # Another worker's states are a second old, and it tells of only so many.
        if not record.outcome and (state := states.get(SessionKey(record.tenant, record.session))):
            state.note_running(record.turn, record.time)
    for key, state in states.items():
        row = rows[key]
        row.state = state
        row.watching = _watching(state, settings.guard)
        row.running_seconds = max(0, now - (state.since or now)) if state.running else None
        row.stopped_until = turns.stops.stopped_until(key)

    def matches(row: SessionRow) -> bool:
        is_for_all_time = not query.since and query.until == math.inf
        is_in_the_period = is_for_all_time or row.last or (row.is_running and query.covers(now))
        if not is_in_the_period or (query.rule and not row.hits):
            return False
        if not row.is_running and (query.running or (query.active and row.id not in lately)):
            return False
        return query.finds(row.tenant, row.session)

    matching = list(filter(matches, rows.values()))
    page = query.page(rows.values(), matching, _ORDERS)
    page.running = len([row for row in matching if row.is_running])
    return page


def _watching(state: SessionState, guard: GuardSettings) -> Watching:
    """A turn's own `guard` option wins over the session's and the gateway's."""
    by_default = state.watched and guard.enabled
    own = state.guarded or {}
    each = [own.get(turn, by_default) for turn in state.running] or [by_default]
    if all(each):
        return "watched"
    if any(each):
        return "partly"
    if not state.watched and guard.scope_default == "all":
        return "paused"
    return "unwatched" if guard.enabled else "guard_off"
