"""The store, in the broker: a hash for each table, one for their revisions, and when each was written."""

import logging
import math
import time
import uuid
from collections.abc import Mapping

import trio
from coredis import PureToken

from turnward.actors.ledger import ROW_TYPES, Table
from turnward.runtime.cluster.broker import Broker
from turnward.runtime.state.store import Changes, Snapshot

log = logging.getLogger("turnward")

KEEP_SECONDS = 30 * 86_400
"""After the last node has gone. Running nodes renew it."""
RENEW_SECONDS = 3_600


class BrokerBackend:
    """The ledger's store in the broker: a hash for each table, one for their revisions, and their times."""

    name = "broker"
    poll_seconds = 1.0
    """Each write is also announced. Polling covers an announcement that is lost."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.notice: str | None = None
        self._revisions = broker.key("revisions")
        self._times = broker.key("written")
        self._written: dict[Table, float] = dict.fromkeys(ROW_TYPES, 0)
        """The broker only ever raises these times, so a lower one means that it came back from a snapshot."""
        self._renewed_at = -math.inf

    async def read(self, known: Mapping[Table, str | None]) -> dict[Table, Snapshot]:
        if trio.current_time() > self._renewed_at + RENEW_SECONDS:
            await self.write({})
        async with self.broker.call() as redis:
            revisions = await redis.hgetall(self._revisions)
            now = {name.decode(): mark.decode() for name, mark in revisions.items()}
            times = await redis.zmscore(self._times, [*known])
            found = {}
            written = {table: at or 0 for table, at in zip(known, times, strict=True)}
            for table in known:  # Rows newer than their revision are only read once more.
                if written[table] < self._written[table]:
                    found[table] = Snapshot(None, {})
                elif now.get(table) != known[table]:
                    rows = await redis.hgetall(self.broker.key("rows", table))
                    found[table] = Snapshot(now.get(table), {key.decode(): row for key, row in rows.items()})
        if any(written[table] < self._written[table] for table in known):
            log.error("the broker has lost writes, so histories and usage may be missing")
        self._written |= written
        return found

    async def write(self, changes: Changes) -> None:
        key = self.broker.key
        written = {table: int(time.time() * 1000) for table, _ in changes}
        async with self.broker.call() as redis, redis.pipeline() as transaction:
            for (table, name), row in changes.items():
                if row is None:
                    transaction.hdel(key("rows", table), [name])
                else:
                    transaction.hset(key("rows", table), {name: row})
            if changes:
                transaction.hset(self._revisions, {table: uuid.uuid4().hex for table in written})
                transaction.zadd(self._times, dict(written.items()), comparison=PureToken.GT)
                transaction.publish(key("changed"), b"")
            for kept in (self._revisions, self._times, *(key("rows", table) for table in ROW_TYPES)):
                transaction.expire(kept, KEEP_SECONDS)
        self._renewed_at = trio.current_time()
        self._written |= {table: max(at, self._written[table]) for table, at in written.items()}
