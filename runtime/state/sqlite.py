"""The store of one machine. Several processes may share it."""

import logging
import os
import sqlite3
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import trio

from turnward.actors.ledger import Table
from turnward.runtime.state.store import Changes, Snapshot, StoreError

log = logging.getLogger("turnward")
T = TypeVar("T")

FILE = "turnward.sqlite3"
FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS rows (tab TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (tab, key));
CREATE TABLE IF NOT EXISTS revisions (tab TEXT PRIMARY KEY, revision TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Sqlite:
    name = "sqlite"
    poll_seconds = 0.5

    def __init__(self, home: str) -> None:
        self.notice: str | None = None
        self._path = Path(os.path.expanduser(home)) / FILE

    async def start(self, nursery: trio.Nursery, on_change: Callable[[], None]) -> None:
        """It is only polled."""

    async def read(self, known: Mapping[Table, str | None]) -> dict[Table, Snapshot]:
        def read(db: sqlite3.Connection) -> dict[Table, Snapshot]:
            db.execute("BEGIN")
            now = dict(db.execute("SELECT tab, revision FROM revisions"))
            query = "SELECT key, value FROM rows WHERE tab = ? ORDER BY rowid"
            changed = [table for table in known if now.get(table) != known[table]]
            return {table: Snapshot(now.get(table), dict(db.execute(query, [table]))) for table in changed}

        return await trio.to_thread.run_sync(self._transact, read)

    async def write(self, changes: Changes) -> None:
        def write(db: sqlite3.Connection) -> None:
            for (table, key), value in changes.items():
                if value is None:
                    db.execute("DELETE FROM rows WHERE tab = ? AND key = ?", [table, key])
                else:
                    db.execute("REPLACE INTO rows VALUES (?, ?, ?)", [table, key, value])
            for table in {table for table, _ in changes}:
                db.execute("REPLACE INTO revisions VALUES (?, ?)", [table, uuid.uuid4().hex])

        await trio.to_thread.run_sync(self._transact, write)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """A connection each time, so that a file that was moved, mended or replaced is simply picked up."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with closing(sqlite3.connect(self._path, timeout=1)) as db:
                db.execute("PRAGMA secure_delete = ON")  # A hit holds text.
                [(found,)] = db.execute("PRAGMA user_version")
                if found > FORMAT:
                    raise StoreError(
                        f"{self._path} has format {found}, from a newer turnward. It was left alone."
                    )
                if not found:
                    db.executescript(_SCHEMA)
                with db:
                    return work(db)
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._set_aside()
            raise StoreError(f"{self._path}: {error}") from None

    def _set_aside(self) -> None:
        kept = self._path.with_name(f"{FILE}.damaged-{time.time_ns()}")
        try:
            self._path.rename(kept)
        except OSError as error:
            raise StoreError(f"{self._path} is damaged, and cannot be moved: {error}") from None
        self.notice = f"The store was damaged. It is kept as {kept}, and a new one was begun."
        log.error("the store was damaged", extra={"kept": str(kept)})
