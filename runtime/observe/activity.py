"""What this process has done lately, for the monitor. It holds no text of any turn."""

import time
from collections import deque
from collections.abc import Mapping

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from turnward.actors.upstream.completions import Upstream
from turnward.protocol.codes import Outcome
from turnward.protocol.errors import Failure
from turnward.protocol.records import Notice, Span
from turnward.protocol.tenancy import bare, tenant_of
from turnward.runtime.flows.live import LiveTurn, TurnKey

MINUTES = 60
MAX_TURNS, MAX_SPANS_KEPT = 2_000, 50_000


class Minute(Struct):
    """Turns count in the minute in which they ended."""

    start: int
    turns: int = 0
    cut: int = 0
    failed: int = 0
    tokens: int = 0
    cost: float = 0


class TurnRecord(Struct, kw_only=True, omit_defaults=True):
    id: str
    time: float
    tenant: str | None
    session: str
    turn: str
    kind: str
    seconds: float
    tokens: int
    cost: float | None
    outcome: Outcome | None
    """None while it runs."""
    error: str | None = None
    tags: dict[str, str] = {}
    spans: list[Span] = []

    @classmethod
    def of(cls, live: LiveTurn) -> "TurnRecord":
        (session, turn), usage, root = live.key, live.turn.meter.usage, live.turn.timeline.span
        return cls(
            id=live.id,
            time=live.began,
            tenant=tenant_of(session),
            session=bare(session),
            turn=turn,
            kind=root.name,
            seconds=(root.end or time.time()) - root.start,
            tokens=usage.input_tokens + usage.output_tokens,
            cost=usage.cost,
            outcome=live.ended.outcome if live.ended else None,
            error=root.error,
            tags=live.command.tags,
        )


class RouteHealth(Struct):
    name: str
    failure: Failure | None = None
    """Of its latest request."""


class Summary(Struct):
    minutes: list[Minute]
    routes: list[RouteHealth]
    running: int


class Activity:
    def __init__(self, live: Mapping[TurnKey, LiveTurn], upstream: Upstream) -> None:
        self._live, self._upstream = live, upstream
        self._minutes: deque[Minute] = deque(maxlen=MINUTES)
        self._ended: deque[TurnRecord] = deque(maxlen=MAX_TURNS)
        self._spans: LRUCache[str, list[Span]] = LRUCache(MAX_SPANS_KEPT, lambda spans: len(spans) + 20)

    def note(self, notice: Notice, live: LiveTurn | None) -> None:
        if not (live and live.ended):
            return
        record, spans, start = TurnRecord.of(live), live.turn.timeline.spans, int(time.time()) // 60 * 60
        self._ended.append(record)
        self._spans[record.id] = spans
        if not self._minutes or self._minutes[-1].start != start:
            self._minutes.append(Minute(start))
        minute = self._minutes[-1]
        minute.turns += 1
        minute.failed += record.outcome in ("failed", "timed_out")
        minute.cut += sum(span.kind == "hit" and bool(span.facts["cut"]) for span in spans)
        if not live.command.dry_run:
            minute.tokens += record.tokens
            minute.cost += record.cost or 0

    async def summary(self, detail: bytes) -> bytes:
        routes = [RouteHealth(server.name, server.failure) for server in self._upstream.servers.values()]
        return msgspec.json.encode(Summary(list(self._minutes), routes, len(self._live)))

    async def turns(self, only: bytes) -> bytes:
        """All of them, or with an id, that one and its spans."""
        records = [*self._ended, *map(TurnRecord.of, self._live.values())]
        if only:
            running = (live.turn.timeline.spans for live in self._live.values() if live.id == only.decode())
            spans = next(running, None) or self._spans.get(only.decode(), [])
            records = [replace(record, spans=spans) for record in records if record.id == only.decode()]
        return msgspec.json.encode(records)
