"""The stores of one machine, in SQLite files that several processes may share."""

import logging
import math
import os
import sqlite3
import stat
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import trio
from cachetools import LRUCache

from turnward.actors.ledger import Table
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.state import StoreError
from turnward.runtime.state.store import Changes, Snapshot
from turnward.runtime.state.vault import Room, beyond

log = logging.getLogger("turnward")

T = TypeVar("T")

FILE = "turnward.sqlite3"
FORMAT = 1
DISK_SECONDS = 10.0
"""How long a call may take, beyond its wait for a lock."""
WARY_SECONDS = 2.0
"""For this long after a failure, calls hardly wait, so a queue of them does not wait once for each."""
WARY_LOCK_SECONDS = 0.01
WARY_DISK_SECONDS = 1.0

_LEDGER = """
CREATE TABLE IF NOT EXISTS rows (tab TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (tab, key));
CREATE TABLE IF NOT EXISTS revisions (tab TEXT PRIMARY KEY, revision TEXT NOT NULL);
"""
_VAULT = """
CREATE TABLE IF NOT EXISTS vault (key TEXT PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_expiry ON vault (expires);
"""
_OF_A_TENANT = "FROM vault WHERE key >= ? AND key < ?"


class SqliteFile:
    """The one way to open a file. Each call connects anew, so a mended or replaced file is picked up."""

    def __init__(self, home: str, name: str, tables: str, lock_seconds: float) -> None:
        self.path = Path(os.path.expanduser(home)) / name
        self._tables = tables
        self._lock_seconds = lock_seconds
        self._failed_at = -math.inf
        self._queue = trio.StrictFIFOLock()
        self._one_thread = trio.CapacityLimiter(1)
        """An abandoned call keeps it, so no later write can overtake that one."""

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work` in one transaction, in a thread. A cancel returns at once, and it may still be done."""
        async with self._queue:
            wary = trio.current_time() < self._failed_at + WARY_SECONDS
            lock_seconds = WARY_LOCK_SECONDS if wary else self._lock_seconds
            try:
                with trio.move_on_after(lock_seconds + (WARY_DISK_SECONDS if wary else DISK_SECONDS)):
                    return await trio.to_thread.run_sync(
                        self._transact, work, lock_seconds, limiter=self._one_thread, abandon_on_cancel=True
                    )
                raise StoreError(f"{self.path.name} cannot be used: its disk does not answer.")
            except StoreError:
                self._failed_at = trio.current_time()
                raise

    async def exists(self) -> bool:
        return await trio.to_thread.run_sync(os.path.exists, self.path, abandon_on_cancel=True)

    def _transact(self, work: Callable[[sqlite3.Connection], T], lock_seconds: float) -> T:
        try:
            self._make_private()
            with closing(sqlite3.connect(self.path, timeout=lock_seconds)) as db:
                db.execute("PRAGMA secure_delete = ON")  # With no WAL, so that deleted text is in no file.
                [(found,)] = db.execute("PRAGMA user_version")
                if found > FORMAT:
                    raise sqlite3.DatabaseError(f"it has format {found}, from a newer turnward")
                if not found:
                    db.executescript(
                        f"BEGIN IMMEDIATE; {self._tables} PRAGMA user_version = {FORMAT}; COMMIT;"
                    )
                with db:
                    return work(db)
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", None)
            damaged = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            raise StoreError(f"{self.path.name} cannot be used: {error}.", damaged=damaged) from None
        except OSError as error:
            raise StoreError(f"{self.path.name} cannot be used: {error.strerror}.") from None

    def _make_private(self) -> None:
        """Every file holds users' text or usage. One that is shared with only a group is left so."""
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.path.touch(0o600)
        elif self.path.stat().st_mode & stat.S_IROTH:
            with suppress(OSError):  # It is another user's, or on a read-only disk.
                self.path.chmod(0o600)


class SqliteBackend:
    """The ledger's file. If it is damaged it is set aside, since the processes that run hold a copy."""

    name = "sqlite"
    poll_seconds = 0.5

    def __init__(self, home: str) -> None:
        self.notice: str | None = None
        self._file = SqliteFile(home, FILE, _LEDGER, lock_seconds=1)

    async def read(self, known: Mapping[Table, str | None]) -> dict[Table, Snapshot]:
        def read(db: sqlite3.Connection) -> dict[Table, Snapshot]:
            db.execute("BEGIN")
            now = dict(db.execute("SELECT tab, revision FROM revisions"))
            query = "SELECT key, value FROM rows WHERE tab = ? ORDER BY rowid"
            changed = [table for table in known if now.get(table) != known[table]]
            return {table: Snapshot(now.get(table), dict(db.execute(query, [table]))) for table in changed}

        return await self._run(read)

    async def write(self, changes: Changes) -> None:
        def write(db: sqlite3.Connection) -> None:
            for (table, key), value in changes.items():
                if value is None:
                    db.execute("DELETE FROM rows WHERE tab = ? AND key = ?", [table, key])
                else:
                    db.execute("REPLACE INTO rows VALUES (?, ?, ?)", [table, key, value])
            for table in {table for table, _ in changes}:
                db.execute("REPLACE INTO revisions VALUES (?, ?)", [table, uuid.uuid4().hex])

        await self._run(write)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._file.run(work)
        except StoreError as error:
            if error.damaged:
                self._set_aside()
            raise

    def _set_aside(self) -> None:
        kept = self._file.path.with_name(f"{FILE}.damaged-{time.time_ns()}")
        try:
            self._file.path.rename(kept)
        except OSError as error:
            raise StoreError(f"{FILE} is damaged, and cannot be moved: {error.strerror}.") from None
        self.notice = f"The store was damaged. It is kept as {kept}, and a new one was begun."
        log.error("the store was damaged", extra={"kept": str(kept)})


class SqliteVault:
    """A vault in a file.

    A damaged one is left alone: a new file would forget histories and reset every quota.
    """

    def __init__(self, home: str, name: str, lock_seconds: float = 5) -> None:
        self._file = SqliteFile(home, f"{name}.sqlite3", _VAULT, lock_seconds)
        self._until_counted: LRUCache[str, Room] = LRUCache(4_096)
        """By tenant. Only the file's one thread uses it."""
        self._damaged = False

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

    async def trim(self, key: str, room: Room) -> int:
        """Counting reads all of a tenant's rows, so it waits until a hundredth as much again is written."""
        tenant = SessionKey.from_stored(key).tenant or ""
        keys = _range_of(tenant)

        def trim(db: sqlite3.Connection) -> int:
            [(written,)] = db.execute("SELECT total(length(value)) FROM vault WHERE key = ?", [key])
            uncounted = self._until_counted.get(tenant, Room(0, 0))
            if uncounted.values > 0 and uncounted.size > written:
                self._until_counted[tenant] = Room(uncounted.values - 1, uncounted.size - written)
                return 0
            [(values, size)] = db.execute(f"SELECT count(*), total(length(value)) {_OF_A_TENANT}", keys)
            self._until_counted[tenant] = Room(min(values, room.values) // 100, min(size, room.size) // 100)
            if values <= room.values and size <= room.size:
                return 0
            db.execute("BEGIN IMMEDIATE")
            held = db.execute(f"SELECT key, length(value) {_OF_A_TENANT} ORDER BY rowid", keys)
            going = beyond(room, key, held)
            db.executemany("DELETE FROM vault WHERE key = ?", [[other] for other in going])
            return len(going)

        return await self._run(trim)

    async def erase(self, tenant: str) -> None:
        await self._run(lambda db: db.execute(f"DELETE {_OF_A_TENANT}", _range_of(tenant)).rowcount)

    async def sweep(self) -> None:
        def sweep(db: sqlite3.Connection) -> None:
            db.execute("BEGIN EXCLUSIVE")  # As a write needs, even if nothing has expired.
            if self._damaged and db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise StoreError(f"{self._file.path.name} cannot be used: it is damaged.", damaged=True)
            db.execute("DELETE FROM vault WHERE expires <= ?", [time.time()])

        if await self._file.exists():
            await self._run(sweep)
        self._damaged = False

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._file.run(work)
        except StoreError as error:
            if error.damaged:
                self._damaged = True
            raise


def _range_of(tenant: str) -> tuple[str, str]:
    """The first key that a tenant can have, and the first after all of them."""
    prefix = SessionKey.prefix_of(tenant)
    return prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)


def _value(db: sqlite3.Connection, key: str) -> bytes | None:
    row = db.execute("SELECT value FROM vault WHERE key = ? AND expires > ?", [key, time.time()]).fetchone()
    return bytes(row[0]) if row else None
