"""A vault in a SQLite file of its own, which processes on one machine may share."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import trio

from turnward.protocol.errors import TurnwardError

T = TypeVar("T")

FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS vault (key TEXT PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_expiry ON vault (expires);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class SqliteVault:
    def __init__(self, home: str, name: str) -> None:
        self._path = Path(os.path.expanduser(home)) / f"{name}.sqlite3"
        self._one_thread = trio.CapacityLimiter(1)

    async def get(self, key: str) -> bytes | None:
        return await self._run(lambda db: _value(db, key))

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        def swap(db: sqlite3.Connection) -> bool:
            db.execute("BEGIN IMMEDIATE")
            if _value(db, key) != old:
                return False
            if new is None:
                db.execute("DELETE FROM vault WHERE key = ?", [key])
            else:
                db.execute("REPLACE INTO vault VALUES (?, ?, ?)", [key, time.time() + ttl, new])
            return True

        return await self._run(swap)

    async def values(self) -> dict[str, bytes]:
        query = "SELECT key, value FROM vault WHERE expires > ?"
        return await self._run(lambda db: dict(db.execute(query, [time.time()])))

    async def sweep(self) -> None:
        if await trio.Path(self._path).exists():
            await self._run(lambda db: db.execute("DELETE FROM vault WHERE expires <= ?", [time.time()]))

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await trio.to_thread.run_sync(self._transact, work, limiter=self._one_thread)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if not self._path.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._path.touch(0o600)
            with closing(sqlite3.connect(self._path, timeout=5)) as db:
                db.execute("PRAGMA secure_delete = ON")  # With no WAL, so that deleted text is in no file.
                [(found,)] = db.execute("PRAGMA user_version")
                if found > FORMAT:
                    raise sqlite3.DatabaseError(f"it has format {found}, from a newer turnward")
                if not found:
                    db.executescript(_SCHEMA)
                with db:
                    return work(db)
        except (sqlite3.Error, OSError) as error:
            raise TurnwardError("store_failed", f"{self._path.name} cannot be used: {error}.") from None


def _value(db: sqlite3.Connection, key: str) -> bytes | None:
    row = db.execute("SELECT value FROM vault WHERE key = ? AND expires > ?", [key, time.time()]).fetchone()
    return bytes(row[0]) if row else None
