"""Keeps the ledger and a backend alike. Turns use only the ledger, so no backend can delay them."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
import trio

from turnward.actors.ledger import ROW_TYPES, Ledger, Table
from turnward.runtime.state import StoreError, StoreHealth

log = logging.getLogger("turnward")

Changes = Mapping[tuple[Table, str], bytes | None]
"""None deletes a row."""
MAX_PENDING = 100_000
FLUSH_SECONDS = 2.0
STALE_SECONDS = 10.0
"""How long the store may go unread before our copy of it is no longer trusted to let anyone in."""
EVERY_TENANT = ""
"""As a key of `revoked`."""


class Snapshot(NamedTuple):
    """One table, as a backend holds it."""

    revision: str | None
    """Changes with every write. None if the backend has never seen the table, or has lost writes to it."""
    rows: dict[str, bytes]


class Backend(Protocol):
    """Where the ledger is stored: SQLite, or the broker."""

    name: str
    poll_seconds: float
    notice: str | None
    """Trouble that is over, but that someone should hear of."""

    async def read(self, known: Mapping[Table, str | None]) -> dict[Table, Snapshot]:
        """The tables whose revision is not the known one."""

    async def write(self, changes: Changes) -> None:
        """Write the changes, all or none."""


class Store:
    """Writes the ledger's changes to a backend, and gives the ledger what others have written there."""

    def __init__(self, ledger: Ledger, backend: Backend, on_written: Callable[[], None]) -> None:
        self.backend = backend
        self.health = StoreHealth(backend.name)
        self._ledger = ledger
        self._on_written = on_written
        self._read_at: float | None = None
        self._known: dict[Table, str | None] = dict.fromkeys(ROW_TYPES)
        self._pending: dict[tuple[Table, str], None] = {}
        self._being_written: dict[tuple[Table, str], None] = {}
        self._wake = trio.Event()
        self._lock = trio.Lock()
        ledger.when_changed(self._changed)

    @property
    def is_known(self) -> bool:
        """Whether the ledger can be taken to hold what the store does."""
        if self._read_at is None:
            return False
        return not self.health.error or trio.current_time() < self._read_at + STALE_SECONDS

    def _changed(self, table: Table, key: str) -> None:
        self._pending[table, key] = None
        if len(self._pending) > MAX_PENDING:  # A long outage. Only deletions can be this many.
            self._pending = {(t, k): None for t, k in self._pending if k in self._ledger.rows(t)}
        if not self.health.error:
            self.wake()

    def wake(self) -> None:
        self._wake.set()

    async def flush(self) -> None:
        """Try now to write what is pending, and to read what others have written."""
        with trio.move_on_after(FLUSH_SECONDS) as limit:
            await self._sync()
        if limit.cancelled_caught and self._unwritten() and not self.health.error:
            self.health.failed(StoreError(f"{self.backend.name} is slow, so changes are not stored yet."))

    async def close(self) -> None:
        """Write what is left, at shutdown.

        What cannot be written goes to the log, so it is not lost unseen.
        """
        await self.flush()
        if lost := self._unwritten():
            revoked = [key for table, key in lost if table == "revoked" and key in self._ledger.rows(table)]
            tables = sorted({table for table, _ in lost})
            log.error("changes could not be stored", extra={"tables": tables, "revoked": revoked})

    def _unwritten(self) -> list[tuple[Table, str]]:
        """The changes that are meant to last."""
        changes = self._being_written | self._pending
        return [(table, key) for table, key in changes if table not in ("presence", "cancels")]

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        await self.flush()
        task_status.started()
        while True:
            with trio.move_on_after(self.backend.poll_seconds):
                await self._wake.wait()
            self._wake = trio.Event()
            await self._sync()
            await trio.sleep(0.01)  # Lets a burst of changes share one write.

    async def _sync(self) -> None:
        async with self._lock:
            with suppress(StoreError):  # What is pending stays so, and health has the cause.
                with self.health.watching():
                    await self._read()
                    await self._write()
                self.health.recovered()

    async def _read(self) -> None:
        try:
            snapshots = await self.backend.read(self._known)
        except StoreError as error:
            if not error.damaged:
                raise
            if self._read_at is None:  # Whom it revoked is lost with it, so no token from before is good.
                self._ledger.put("revoked", EVERY_TENANT, time.time())
            snapshots = await self.backend.read(self._known)  # A new store has taken its place.
        for table, snapshot in snapshots.items():
            self._adopt(table, snapshot)
        self._read_at = trio.current_time()

    async def _write(self) -> None:
        self._being_written = self._pending
        self._pending = {}
        rows = {(table, key): self._ledger.rows(table).get(key) for table, key in self._being_written}
        try:
            if rows:
                encoded = {
                    key: None if row is None else msgspec.json.encode(row) for key, row in rows.items()
                }
                await self.backend.write(encoded)
                self._on_written()
        except BaseException:
            self._pending = self._being_written | self._pending
            raise
        finally:
            self._being_written = {}

    def _adopt(self, table: Table, snapshot: Snapshot) -> None:
        self._known[table] = snapshot.revision
        mine = self._ledger.rows(table)
        if snapshot.revision is None:  # It has lost what we hold, so give it back.
            self._pending |= {(table, key): None for key in mine}
            return
        rows = {key: value for key, value in mine.items() if (table, key) in self._pending}
        for key, raw in snapshot.rows.items():
            try:
                if (table, key) not in self._pending:
                    rows[key] = msgspec.json.decode(raw, type=ROW_TYPES[table])
            except (msgspec.DecodeError, ValueError, TypeError):
                self.backend.notice = f"A row of {table} is unreadable. It was left as it is."
                if table == "revoked":  # It revoked the tenant at some time, which can have been until now.
                    rows[key] = mine.get(key, time.time())
        if rows != mine:
            self._ledger.adopt(table, rows)
