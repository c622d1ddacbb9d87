"""What every process has done lately, for the monitor. It holds no text of any turn.

A process keeps its ended turns only until the journal has them. A reader asks the processes first and the
journal second, so it misses none that is on its way from one to the other.
"""

import logging
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Literal, NamedTuple, TypeVar

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from turnward.protocol.codec import Ask
from turnward.protocol.errors import Outcome
from turnward.protocol.records import Notice, RouteHealth, Span, TurnSummary
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.core.totals import CHARTS, Minute, Period
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.state import StoreError, StoreHealth
from turnward.runtime.state.journal import MOST_TURNS, FiledTurn, MinuteKey, TurnJournal

log = logging.getLogger("turnward")
Key = TypeVar("Key")
Row = TypeVar("Row")

MINUTES = 60
MAX_UNSTORED = 2_000
"""While the journal is down, or if there is none. The oldest go."""
WRITE_SECONDS = 1.0
FLUSH_SECONDS = 2.0
_PACK_OVER = 4_096


class Doing(Struct):
    """Something that a running turn is waiting for."""

    what: Literal["model", "verifier", "check", "tool", "approval"]
    name: str
    """Of the model, the criteria, the check or the tool."""
    candidate: int | None = None
    """Of a check: the one that it is run on."""
    failed_with: str | None = None
    """Of the verifier: the code of a request that has failed, if this judgement is being tried again."""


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
    run: str | None = None
    recovered: bool = False
    """It completed after the guard had cut a loop and had the model try again."""
    doing: list[Doing] = []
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
            run=summary.run,
            recovered=any(hit.recovered for hit in summary.hits),
            doing=[] if summary.outcome else _doing(summary.spans),
        )


def _doing(spans: list[Span]) -> list[Doing]:
    """By the spans that are still open."""
    failures = {span.parent: span.error for span in spans if span.kind == "attempt" and span.error}
    candidates = {span.id: int(span.name) for span in spans if span.kind == "candidate" and span.parent == 0}
    doing = []
    for span in spans:
        if span.end:
            continue
        if span.kind == "judgement":
            doing.append(Doing("verifier", span.name, failed_with=failures.get(span.id)))
        elif span.kind == "attempt" and span.facts["purpose"] == "generator":
            doing.append(Doing("model", span.name))
        elif span.kind == "check":
            doing.append(Doing("check", span.name, candidates.get(span.parent or 0)))
        elif span.kind in ("tool", "approval"):
            doing.append(Doing(span.kind, span.name))
    return doing


class _Owner(Struct):
    """Enough of a record to say whose it is."""

    tenant: str | None


class Summary(Struct):
    """What one process has done lately."""

    minutes: list[Minute]
    routes: list[RouteHealth]
    running: int
    node: str = ""


class _Summarise(Ask[Summary]):
    pass


class _ListTurns(Ask[list[TurnRecord]]):
    only: str | None


class _OlderMinutes(NamedTuple):
    first: int
    read_at: int
    totals: dict[MinuteKey, Minute]


class Overview(NamedTuple):
    """The totals of all processes for each minute of a period, and what each process says of itself."""

    minutes: list[Minute]
    processes: list[Summary]


class Activity:
    """Writes this process's turns to the journal, and reads everyone's. No turn waits for it."""

    def __init__(
        self,
        cluster: Cluster,
        journal: TurnJournal | None,
        health: StoreHealth,
        ttl: int,
        live: Mapping[TurnKey, LiveTurn],
        routes: Callable[[], list[RouteHealth]],
    ) -> None:
        self._cluster = cluster
        self._journal = journal
        self._health = health
        self._ttl = ttl
        self._live = live
        self._routes = routes
        self._minutes: deque[Minute] = deque(maxlen=MINUTES)
        self._unstored_from = 0
        """The start of the first minute whose totals the journal may lack."""
        self._unstored: dict[str, FiledTurn] = {}
        self._stored: dict[int, TurnRecord] = {}
        """Our copy of the journal, by number. It is brought up to date only when someone asks."""
        self._read_to = 0
        self._older = _OlderMinutes(0, 0, {})
        self._has_met_a_bad_row = False
        self._reading = trio.Lock()
        self._writing = trio.Lock()
        cluster.answer(_Summarise, self._summarise)
        cluster.answer(_ListTurns, self._list_turns)

    def note(self, notice: Notice, summary: TurnSummary | None) -> None:
        if not summary:
            return
        record = TurnRecord.of(summary)
        self._unstored[record.id] = FiledTurn(msgspec.json.encode(record), _packed(summary.spans))
        if len(self._unstored) > MAX_UNSTORED:
            del self._unstored[next(iter(self._unstored))]
        if summary.dry_run:
            return
        start = _this_minute()
        if not self._minutes or self._minutes[-1].start != start:
            self._minutes.append(Minute(start))
        minute = self._minutes[-1]
        minute.turns += 1
        if record.outcome in ("failed", "timed_out"):
            minute.failed += 1
        minute.cut += len([span for span in summary.spans if span.kind == "hit" and span.facts["cut"]])
        minute.tokens += record.tokens
        minute.cost += record.cost or 0

    async def keep_writing(self) -> None:
        while self._journal:
            await trio.sleep(WRITE_SECONDS)
            await self._write(self._journal)

    async def flush(self) -> None:
        """Write what is left, at shutdown."""
        if not self._journal:
            return
        with trio.move_on_after(FLUSH_SECONDS):
            await self._write(self._journal)
        if self._unstored:
            log.error("the summaries of some turns could not be stored", extra={"turns": len(self._unstored)})

    async def overview(self, period: Period) -> Overview:
        processes = (await self._cluster.ask_all(_Summarise())).values
        now = _this_minute()
        first = now - 60 * (CHARTS[period].minutes - 1)
        last_hour = now - 60 * (MINUTES - 1)
        each = await self._stored_minutes(last_hour)
        if first < last_hour:
            each = await self._older_minutes(first, now) | each
        each |= {MinuteKey(minute.start, one.node): minute for one in processes for minute in one.minutes}
        totals = {start: Minute(start) for start in range(first, now + 60, 60)}
        for minute in each.values():
            if minute.start in totals:
                totals[minute.start].add(minute)
        return Overview(list(totals.values()), processes)

    async def turns(self) -> list[TurnRecord]:
        """The recent turns of every process, without their spans."""
        unstored = await self._ask_for_turns(None)
        await self._catch_up()
        oldest = time.time() - self._ttl
        stored = [record for record in self._stored.values() if record.time + record.seconds > oldest]
        return list({record.id: record for record in [*unstored, *stored]}.values())

    async def turn(self, id: str) -> TurnRecord | None:
        """One turn, with its spans."""
        if unstored := await self._ask_for_turns(id):
            return unstored[0]
        await self._catch_up()
        number = next((number for number, record in self._stored.items() if record.id == id), None)
        if number is None or not self._journal:
            return None
        record = self._stored[number]
        with self._health.watching():
            spans = await self._journal.spans(number)
            return replace(record, spans=_unpacked(spans)) if spans else None

    async def forget(self, tenant: str) -> None:
        """Drop this process's own copies of a tenant's records."""
        async with self._writing, self._reading:
            unstored = self._unstored.items()
            self._unstored = {
                id: turn for id, turn in unstored if _decode_record(turn.record).tenant != tenant
            }
            self._stored = {number: one for number, one in self._stored.items() if one.tenant != tenant}

    async def erase(self, tenant: str) -> None:
        """Remove a tenant's records from the journal."""
        if not self._journal:
            return
        with self._health.watching():
            records = self._readable((await self._journal.turns_after(0)).records, _Owner)
            await self._journal.remove([number for number, one in records.items() if one.tenant == tenant])

    async def _ask_for_turns(self, only: str | None) -> list[TurnRecord]:
        lists = (await self._cluster.ask_all(_ListTurns(only))).values
        return [record for records in lists for record in records]

    async def _write(self, journal: TurnJournal) -> None:
        async with self._writing:
            turns = dict(self._unstored)
            if not turns:
                return
            now = _this_minute()
            changed = [minute for minute in self._minutes if minute.start >= self._unstored_from]
            minutes = {MinuteKey(one.start, self._cluster.node): msgspec.json.encode(one) for one in changed}
            with suppress(StoreError), self._health.watching():  # They stay, and health has the cause.
                await journal.append(list(turns.values()), minutes, self._ttl)
                self._unstored_from = now
                self._unstored = {id: turn for id, turn in self._unstored.items() if id not in turns}

    async def _catch_up(self) -> None:
        if not self._journal:
            return
        async with self._reading:
            with suppress(StoreError), self._health.watching():
                last_read = self._stored.get(self._read_to)
                new = await self._journal.turns_after(self._read_to - 1)
                records = self._readable(new.records, TurnRecord)
                is_the_same = last_read == records.get(self._read_to)
                if new.last < self._read_to or not is_the_same:  # It has been replaced, or has lost writes.
                    self._stored.clear()
                    new = await self._journal.turns_after(0)
                    records = self._readable(new.records, TurnRecord)
                self._read_to = new.last
                self._stored |= records
                for number in list(takewhile(lambda number: number <= new.last - MOST_TURNS, self._stored)):
                    del self._stored[number]

    async def _older_minutes(self, first: int, now: int) -> dict[MinuteKey, Minute]:
        """They are many and no longer change, so they are read once a minute."""
        older = self._older
        if older.read_at != now or older.first > first:
            older = _OlderMinutes(first, now, await self._stored_minutes(first))
            if not self._health.error:
                self._older = older
        return older.totals

    async def _stored_minutes(self, first: int) -> dict[MinuteKey, Minute]:
        with suppress(StoreError), self._health.watching():
            stored = await self._journal.minutes_from(first) if self._journal else {}
            return self._readable(stored, Minute)
        return {}

    def _readable(self, rows: Mapping[Key, bytes], kind: type[Row]) -> dict[Key, Row]:
        """A row that is damaged, or that a later release wrote, hides no other."""
        readable = {}
        for key, row in rows.items():
            with suppress(ValueError, msgspec.DecodeError):
                readable[key] = msgspec.json.decode(row, type=kind)
        if len(readable) < len(rows) and not self._has_met_a_bad_row:
            self._has_met_a_bad_row = True
            log.error("some stored summaries of turns cannot be read, and are left out")
        return readable

    async def _summarise(self, asked: _Summarise) -> Summary:
        return Summary(list(self._minutes), self._routes(), len(self._live), self._cluster.node)

    async def _list_turns(self, asked: _ListTurns) -> list[TurnRecord]:
        if asked.only is None:
            ended = [_decode_record(turn.record) for turn in self._unstored.values()]
            return ended + [TurnRecord.of(live.summary()) for live in self._live.values()]
        if turn := self._unstored.get(asked.only):
            return [replace(_decode_record(turn.record), spans=_unpacked(turn.spans))]
        running = [live.summary() for live in self._live.values() if live.id == asked.only]
        return [replace(TurnRecord.of(summary), spans=summary.spans) for summary in running]


_decode_record = msgspec.json.Decoder(TurnRecord).decode


def _this_minute() -> int:
    return int(time.time()) // 60 * 60


def _packed(spans: list[Span]) -> bytes:
    """JSON, which is compressed if it is long."""
    data = msgspec.json.encode(spans)
    return zlib.compress(data, 1) if len(data) > _PACK_OVER else data


def _unpacked(data: bytes) -> list[Span]:
    return msgspec.json.decode(data if data.startswith(b"[") else zlib.decompress(data), type=list[Span])
