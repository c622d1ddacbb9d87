"""Alarm: keeps hits until someone acknowledges them, and tells observers."""

from collections.abc import Callable

from msgspec.structs import replace

from turnward.actors.ledger import Ledger
from turnward.protocol.calls import Acknowledge, Clear, ListHits, Record
from turnward.protocol.records import HitRecord, Notice

Accepts = Record | ListHits | Acknowledge | Clear


class Alarm:
    def __init__(self, ledger: Ledger, announce: Callable[[Notice], None], limit: int) -> None:
        self._ledger, self._announce, self._limit = ledger, announce, limit

    async def handle(self, message: Accepts, turn: None) -> object:
        match message:
            case Record(hit):
                self._make_room()
                self._ledger.put("hits", hit.id, hit)
                self._announce(Notice("hit", hit.session, hit.turn, hit.rule))
                return None
            case ListHits():
                return sorted(self._hits(None), key=lambda hit: hit.time)
            case Acknowledge(ids):
                hits = [hit for hit in self._hits(ids) if not hit.acknowledged]
                for hit in hits:
                    self._ledger.put("hits", hit.id, replace(hit, acknowledged=True))
                return len(hits)
            case Clear(ids):
                hits = self._hits(ids)
                for hit in hits:
                    self._ledger.delete("hits", hit.id)
                return len(hits)

    def _hits(self, ids: list[str] | None) -> list[HitRecord]:
        rows = self._ledger.rows("hits")
        return list(rows.values()) if ids is None else [rows[i] for i in set(ids) if i in rows]

    def _make_room(self) -> None:
        while len(rows := self._ledger.rows("hits")) >= self._limit:
            self._ledger.delete("hits", min(rows.values(), key=lambda h: (not h.acknowledged, h.time)).id)
