"""The journal: the summaries of ended turns, and each process's totals by the minute.

All the processes that share a store add to one journal, and read each other's from it.
"""

import sqlite3
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from turnward.runtime.state.sqlite import SqliteFile

MOST_TURNS = 10_000
"""The oldest go."""

_TABLES = """
CREATE TABLE IF NOT EXISTS turns (
    number INTEGER PRIMARY KEY AUTOINCREMENT, expires REAL NOT NULL, record BLOB NOT NULL, spans BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS minutes (
    start INTEGER, node TEXT, expires REAL NOT NULL, totals BLOB NOT NULL, PRIMARY KEY (start, node)
);
CREATE INDEX IF NOT EXISTS turns_by_expiry ON turns (expires);
CREATE INDEX IF NOT EXISTS minutes_by_expiry ON minutes (expires);
"""


class FiledTurn(NamedTuple):
    """One turn, encoded. Its spans are apart, since a list does not need them."""

    record: bytes
    spans: bytes


class MinuteKey(NamedTuple):
    """One minute of one process."""

    start: int
    node: str


class NewTurns(NamedTuple):
    """The records that a reader has yet to see, by their numbers."""

    last: int
    """The highest number that has been given."""
    records: dict[int, bytes]


class TurnJournal(Protocol):
    """Its calls end within a bounded time, and raise StoreError."""

    async def append(self, turns: Sequence[FiledTurn], minutes: Mapping[MinuteKey, bytes], ttl: int) -> None:
        """Give each turn the next number, and replace the totals of these minutes."""

    async def turns_after(self, number: int) -> NewTurns: ...

    async def spans(self, number: int) -> bytes | None: ...

    async def remove(self, numbers: Sequence[int]) -> None: ...

    async def minutes_from(self, start: int) -> dict[MinuteKey, bytes]: ...

    async def sweep(self) -> None:
        """Remove what has expired. It also shows whether the journal can be used."""


class SqliteJournal:
    """A journal in a file."""

    def __init__(self, home: str) -> None:
        self._file = SqliteFile(home, "turns.sqlite3", _TABLES, lock_seconds=1)

    async def append(self, turns: Sequence[FiledTurn], minutes: Mapping[MinuteKey, bytes], ttl: int) -> None:
        expires = time.time() + ttl

        def append(db: sqlite3.Connection) -> None:
            db.executemany("INSERT INTO turns VALUES (NULL, ?, ?, ?)", [(expires, *turn) for turn in turns])
            rows = [(*key, expires, totals) for key, totals in minutes.items()]
            db.executemany("REPLACE INTO minutes VALUES (?, ?, ?, ?)", rows)
            db.execute("DELETE FROM turns WHERE number <= (SELECT max(number) FROM turns) - ?", [MOST_TURNS])

        await self._file.run(append)

    async def turns_after(self, number: int) -> NewTurns:
        def read(db: sqlite3.Connection) -> NewTurns:
            db.execute("BEGIN")
            [(last,)] = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")
            query = "SELECT number, record FROM turns WHERE number > ? AND expires > ?"
            return NewTurns(last, dict(db.execute(query, [number, time.time()])))

        return await self._file.run(read)

    async def spans(self, number: int) -> bytes | None:
        query = "SELECT spans FROM turns WHERE number = ?"
        row = await self._file.run(lambda db: db.execute(query, [number]).fetchone())
        return bytes(row[0]) if row else None

    async def remove(self, numbers: Sequence[int]) -> None:
        rows = [[number] for number in numbers]
        await self._file.run(lambda db: db.executemany("DELETE FROM turns WHERE number = ?", rows).rowcount)

    async def minutes_from(self, start: int) -> dict[MinuteKey, bytes]:
        query = "SELECT start, node, totals FROM minutes WHERE start >= ? AND expires > ?"
        rows = await self._file.run(lambda db: db.execute(query, [start, time.time()]).fetchall())
        return {MinuteKey(start, node): totals for start, node, totals in rows}

    async def sweep(self) -> None:
        def sweep(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM turns WHERE expires <= ?", [time.time()])
            db.execute("DELETE FROM minutes WHERE expires <= ?", [time.time()])

        if await self._file.exists():
            await self._file.run(sweep)
