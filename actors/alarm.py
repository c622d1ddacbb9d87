"""Alarm: keeps hits until someone acknowledges them, and tells observers."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from turnward.actors.ledger import Ledger
from turnward.protocol.actor_messages import Acknowledge, Clear, ListHits, NoteRecoveries, Record
from turnward.protocol.records import HitRecord, Notice, not_recovered_after_all
from turnward.protocol.tenancy import OPERATOR, Grant

Accepts = Record | NoteRecoveries | ListHits | Acknowledge | Clear


class Alarm:
    """Its hits are rows of the ledger, so they outlive a restart and reach the store."""

    def __init__(
        self,
        ledger: Ledger,
        announce: Callable[[Notice], None],
        notify: Callable[[HitRecord], None],
        without_keys: Callable[[HitRecord], HitRecord],
        limit: int,
    ) -> None:
        """`notify` is told of each hit that stopped a reply for good."""
        self._notify = notify
        self._without_keys = without_keys
        self._ledger = ledger
        self._announce = announce
        self._limit = limit

    async def handle(self, message: Accepts, turn: None) -> object:
        match message:
            case Record(found):
                hit = self._without_keys(found)
                for warning in not_recovered_after_all(self._ledger.rows("hits").values(), hit):
                    self._ledger.put("hits", warning.id, warning)
                self._make_room()
                self._ledger.put("hits", hit.id, hit)
                self._announce(Notice("hit", hit.session, hit.turn, hit.rule, hit.tenant))
                if hit.is_a_stop:
                    self._notify(hit)
                return None
            case NoteRecoveries(recovered):
                for hit in self._hits(list(recovered), OPERATOR):
                    self._ledger.put("hits", hit.id, replace(hit, recovered=recovered[hit.id]))
                return None
            case ListHits(grant):
                return sorted(self._hits(None, grant), key=lambda hit: hit.time)
            case Acknowledge(ids, grant):
                hits = [hit for hit in self._hits(ids, grant) if not hit.acknowledged]
                for hit in hits:
                    self._ledger.put("hits", hit.id, replace(hit, acknowledged=True))
                return len(hits)
            case Clear(ids, grant):
                hits = self._hits(ids, grant)
                for hit in hits:
                    self._ledger.delete("hits", hit.id)
                return len(hits)

    def _hits(self, ids: list[str] | None, grant: Grant) -> list[HitRecord]:
        rows = self._ledger.rows("hits")
        hits = rows.values() if ids is None else (rows[i] for i in set(ids) if i in rows)
        return [hit for hit in hits if grant.covers(hit.tenant, hit.session)]

    def _make_room(self) -> None:
        """Drop the oldest hit of the tenant that has most, so that one cannot push out another's."""
        while len(rows := self._ledger.rows("hits")) >= self._limit:
            held = Counter(hit.tenant for hit in rows.values())
            oldest = min(rows.values(), key=lambda hit: (-held[hit.tenant], not hit.acknowledged, hit.time))
            self._ledger.delete("hits", oldest.id)
