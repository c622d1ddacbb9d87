"""What must outlive an actor's restart: hits, monitoring choices, settings changed at run time,
and what processes that share a store tell each other."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from turnward.protocol.records import HitRecord, Presence, StoredCancel

Table = Literal["hits", "monitor", "config", "presence", "cancels", "revoked"]
ROW_TYPES: dict[Table, Any] = {
    "hits": HitRecord,
    "monitor": bool,
    "config": Any,
    "presence": Presence,
    "cancels": StoredCancel,
    "revoked": float,
}


class Ledger:
    """In memory, so reading and writing never wait. A store may follow its changes."""

    def __init__(self) -> None:
        self.on_change: Callable[[Table, str], None] = lambda table, key: None
        self.tables: dict[Table, dict[str, Any]] = {table: {} for table in ROW_TYPES}

    def rows(self, table: Table) -> Mapping[str, Any]:
        return self.tables[table]

    def put(self, table: Table, key: str, value: object) -> None:
        self.tables[table][key] = value
        self.on_change(table, key)

    def delete(self, table: Table, key: str) -> None:
        del self.tables[table][key]
        self.on_change(table, key)
