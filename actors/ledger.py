"""The ledger: small tables that must outlive an actor's restart.

They hold hits, monitoring choices, settings changed at run time, and what processes that share a store tell
each other.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from turnward.protocol.records import HitRecord, Presence, SessionStop, StoredCancel

Table = Literal["hits", "monitor", "config", "presence", "cancels", "revoked", "stopped"]
ROW_TYPES: dict[Table, Any] = {
    "hits": HitRecord,
    "monitor": bool,
    "config": Any,
    "presence": Presence,
    "cancels": StoredCancel,
    "revoked": float,
    "stopped": SessionStop,
}


class Ledger:
    """It is in memory, so reading and writing never wait. A store may follow its changes."""

    def __init__(self) -> None:
        self._tables: dict[Table, dict[str, Any]] = {table: {} for table in ROW_TYPES}
        self._on_change: list[Callable[[Table, str], None]] = []
        self._on_adoption: dict[Table, list[Callable[[], None]]] = {table: [] for table in ROW_TYPES}

    def when_changed(self, listener: Callable[[Table, str], None]) -> None:
        """Tell `listener` of each row that this process puts or deletes."""
        self._on_change.append(listener)

    def when_adopted(self, table: Table, listener: Callable[[], None]) -> None:
        """Tell `listener` whenever the table is replaced by what is stored."""
        self._on_adoption[table].append(listener)

    def rows(self, table: Table) -> Mapping[str, Any]:
        return self._tables[table]

    def put(self, table: Table, key: str, value: object) -> None:
        self._tables[table][key] = value
        self._changed(table, key)

    def delete(self, table: Table, key: str) -> None:
        del self._tables[table][key]
        self._changed(table, key)

    def adopt(self, table: Table, rows: dict[str, Any]) -> None:
        self._tables[table] = rows
        for listener in self._on_adoption[table]:
            listener()

    def _changed(self, table: Table, key: str) -> None:
        for listener in self._on_change:
            listener(table, key)
