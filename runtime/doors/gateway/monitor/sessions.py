"""The list of sessions: what each did in a period, and what it is doing now."""

import hashlib
import math
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from msgspec import UNSET, Struct

from turnward.protocol.records import HitRecord, SessionState
from turnward.protocol.settings import GuardSettings
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.core.activity import TurnRecord
from turnward.runtime.core.services import Admin, Sessions, Turns
from turnward.runtime.doors.gateway.monitor.query import Orders, Page, Query
from turnward.runtime.state.journal import MOST_TURNS

ACTIVE_SECONDS = 15
"""For so long after a turn, a session may be an agent between two steps."""
Watching = Literal["watched", "partly", "unwatched", "paused", "guard_off"]


class SessionRow(Struct):
    """Its times and counts are those of the period that was asked for."""

    id: str
    session: str
    tenant: str | None
    state: SessionState
    time: float = 0
    """Of its first turn that is remembered, so that it keeps its place."""
    last: float = 0
    turns: int = 0
    hits: int = 0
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


@lru_cache(2 * MOST_TURNS)
def _id_of(key: SessionKey) -> str:
    return hashlib.sha256(key.stored.encode()).hexdigest()[:16]


def _key_of(record: TurnRecord | HitRecord) -> SessionKey:
    return SessionKey(record.tenant, record.session)


async def list_sessions(query: Query, turns: Turns, sessions: Sessions, admin: Admin) -> Page[SessionRow]:
    settings = admin.settings()
    records = await admin.activity.turns()
    hits = await sessions.hits()
    now = time.time()
    lately = {_key_of(record) for record in records if record.time + record.seconds > now - ACTIVE_SECONDS}
    known = {*map(_key_of, records), *map(_key_of, hits)}
    if query.running or query.active:  # The overview asks this every second, so the others are not looked at.
        held = query.held_ids
        states = await sessions.states(also=[key for key in known if key in lately or _id_of(key) in held])
    else:
        states = await sessions.states(settings.limits.sessions, list(known))
    rows = {
        state.key: SessionRow(_id_of(state.key), state.session, state.key.tenant, state) for state in states
    }
    _count(rows, records, hits, query)
    for key, row in rows.items():
        row.watching = _watching(row.state, settings.guard)
        row.running_seconds = max(0, now - (row.state.since or now)) if row.state.running else None
        row.stopped_until = turns.stops.stopped_until(key)

    def matches(row: SessionRow) -> bool:
        is_for_all_time = not query.since and query.until == math.inf
        is_in_the_period = is_for_all_time or row.last or (row.is_running and query.covers(now))
        if not is_in_the_period or (query.rule and not row.hits):
            return False
        if not row.is_running and (query.running or (query.active and row.state.key not in lately)):
            return False
        return query.finds(row.tenant, row.session)

    matching = list(filter(matches, rows.values()))
    page = query.page(rows.values(), matching, _ORDERS)
    page.running = len([row for row in matching if row.is_running])
    return page


def _count(
    rows: Mapping[SessionKey, SessionRow], records: list[TurnRecord], hits: list[HitRecord], query: Query
) -> None:
    for record in records:
        row = rows.get(_key_of(record))
        if row and not record.outcome:  # Another worker's states are a second old, and are only so many.
            row.state.note_running(record.turn, record.time)
        if row and query.covers(record.time):
            row.note(record.time)
            row.turns += 1
    for hit in hits:
        row = rows.get(_key_of(hit))
        if row and query.covers(hit.time):
            row.note(hit.time)
            if query.rule in (None, hit.rule):
                row.hits += 1


def _watching(state: SessionState, guard: GuardSettings) -> Watching:
    """A turn's own `guard` option wins over the session's and the gateway's."""
    is_enabled = guard.enabled if state.guard_enabled is UNSET else state.guard_enabled
    by_default = state.watched and is_enabled
    own = state.guarded or {}
    each = [own.get(turn, by_default) for turn in state.running] or [by_default]
    if all(each):
        return "watched"
    if any(each):
        return "partly"
    if not state.watched and guard.scope_default == "all":
        return "paused"
    return "unwatched" if is_enabled else "guard_off"
