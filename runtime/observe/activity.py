"""What this process has done lately, for the monitor. It holds no text of any turn."""

import time
from collections import deque

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from turnward.protocol.codec import Ask
from turnward.protocol.errors import Outcome
from turnward.protocol.records import Notice, RouteHealth, Span, TurnSummary
from turnward.runtime.core.services import Admin

MINUTES = 60
MAX_TURNS = 2_000
MAX_SPANS_KEPT = 50_000


class Minute(Struct):
    """Turns count in the minute in which they ended."""

    start: int
    turns: int = 0
    cut: int = 0
    failed: int = 0
    tokens: int = 0
    cost: float = 0


class TurnRecord(Struct, kw_only=True, omit_defaults=True):
    """One turn, as the page lists it."""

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
    def of(cls, summary: TurnSummary) -> "TurnRecord":
        session, turn = summary.key
        return cls(
            id=summary.id,
            time=summary.began,
            tenant=session.tenant,
            session=session.name,
            turn=turn,
            kind=summary.kind,
            seconds=summary.seconds,
            tokens=summary.billed.input_tokens + summary.billed.output_tokens,
            cost=summary.billed.cost,
            outcome=summary.outcome,
            error=summary.error,
            tags=summary.tags,
        )


class Summary(Struct):
    """What one process has done lately."""

    minutes: list[Minute]
    routes: list[RouteHealth]
    running: int


class _Summarise(Ask[Summary]):
    pass


class _ListTurns(Ask[list[TurnRecord]]):
    only: str | None


class Activity:
    """Keeps this process's recent turns, and gathers those of the others."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._minutes: deque[Minute] = deque(maxlen=MINUTES)
        self._ended: deque[TurnRecord] = deque(maxlen=MAX_TURNS)
        self._spans: LRUCache[str, list[Span]] = LRUCache(MAX_SPANS_KEPT, lambda spans: len(spans) + 20)
        admin.observers.add(self._note)
        admin.cluster.answer(_Summarise, self._summarise)
        admin.cluster.answer(_ListTurns, self._list_turns)

    async def summaries(self) -> list[Summary]:
        """The summary of each worker and node."""
        return (await self._admin.cluster.ask_all(_Summarise())).values

    async def turns(self, only: str | None = None) -> list[TurnRecord]:
        """The recent turns of every worker and node. With an id, only that one, with its spans."""
        lists = (await self._admin.cluster.ask_all(_ListTurns(only))).values
        return [record for records in lists for record in records]

    def _note(self, notice: Notice, summary: TurnSummary | None) -> None:
        if not summary:
            return
        record = TurnRecord.of(summary)
        self._ended.append(record)
        self._spans[record.id] = summary.spans
        if summary.dry_run:
            return
        start = int(time.time()) // 60 * 60
        if not self._minutes or self._minutes[-1].start != start:
            self._minutes.append(Minute(start))
        minute = self._minutes[-1]
        minute.turns += 1
        if record.outcome in ("failed", "timed_out"):
            minute.failed += 1
        minute.cut += len([span for span in summary.spans if span.kind == "hit" and span.facts["cut"]])
        minute.tokens += record.tokens
        minute.cost += record.cost or 0

    async def _summarise(self, asked: _Summarise) -> Summary:
        return Summary(list(self._minutes), self._admin.routes(), self._admin.count_running())

    async def _list_turns(self, asked: _ListTurns) -> list[TurnRecord]:
        running = {summary.id: summary for summary in self._admin.running()}
        records = [*self._ended, *map(TurnRecord.of, running.values())]
        if asked.only is None:
            return records
        spans = running[asked.only].spans if asked.only in running else self._spans.get(asked.only, [])
        return [replace(record, spans=spans) for record in records if record.id == asked.only]
