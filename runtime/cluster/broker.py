"""All that is done through the broker: the link to the other nodes, the ledger's store, and the vaults."""

import logging
import math
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar
from urllib.parse import parse_qs, urlsplit

import coredis
import trio
from coredis import PureToken
from coredis.retry import NoRetryPolicy

from turnward.actors.kernel.tasks import worst_leaf
from turnward.actors.ledger import ROW_TYPES, Table
from turnward.runtime.cluster.cluster import Connected, Receive, StoreChanged
from turnward.runtime.cluster.remote_leases import RECONNECT_SECONDS
from turnward.runtime.state import StoreError
from turnward.runtime.state.store import Changes, Snapshot

T = TypeVar("T")
log = logging.getLogger("turnward")

Redis = coredis.Redis[bytes]
CALL_SECONDS = 3.0
PROBE_SECONDS = 2.0


class Broker:
    """The connection to the broker. It is made anew after any failure, and nothing waits for it meanwhile."""

    def __init__(self, url: str, prefix: str, node: str) -> None:
        self.node = node
        self._receive: Receive = lambda received: None
        self._url = url
        self._prefix = prefix
        self._everyone = self.key("everyone", _database_of(url))
        """Channels, unlike keys, are common to all of a server's databases."""
        self._nursery: trio.Nursery | None = None
        self._redis: Redis | None = None
        self._trouble = "not connected yet"
        self._session = trio.CancelScope()
        self._tried = trio.Event()
        self._lock = trio.Lock()

    def key(self, *parts: str) -> str:
        return ":".join((self._prefix, *parts))

    @asynccontextmanager
    async def call(self) -> AsyncIterator[Redis]:
        """The client, for one caller at a time.

        It is shielded, since a cancelled command can wedge its pool.
        """
        async with self._lock:
            redis = self._redis
            session = self._session
            try:
                if redis:
                    with trio.fail_after(CALL_SECONDS, shield=True):
                        yield redis
                    return
            except Exception as error:
                if self._redis is redis:
                    self._lose(error)
                    session.cancel()
            raise StoreError(f"The broker is unreachable: {self._trouble}.")

    async def run(self, work: Callable[[Redis], Awaitable[T]]) -> T:
        """A call that a cancel leaves at once. If it had begun, it is finished in a task of ours."""
        sender, outcome = trio.open_memory_channel[T | StoreError](1)
        wanted = trio.CancelScope()

        async def job() -> None:
            with wanted, sender:
                try:
                    async with self.call() as redis:
                        result = await work(redis)
                    sender.send_nowait(result)
                except StoreError as error:
                    sender.send_nowait(error)

        assert self._nursery
        self._nursery.start_soon(job)
        try:
            result = await outcome.receive()
        except trio.EndOfChannel:
            raise StoreError("The connection to the broker has been closed.") from None
        finally:
            wanted.cancel()
        if isinstance(result, StoreError):
            raise result
        return result

    async def start(self, nursery: trio.Nursery, receive: Receive) -> None:
        self._nursery = nursery
        self._receive = receive
        nursery.start_soon(self._keep_connected)
        await self._tried.wait()

    async def send(self, node: str, data: bytes) -> bool:
        async with self.call() as redis:
            listeners = await redis.publish(self.key("node", node), data)
        return bool(listeners)

    async def broadcast(self, data: bytes) -> int:
        """Send to all the others. They are counted apart, since publishing also counts anyone's pattern."""
        async with self.call() as redis:
            others = sum((await redis.pubsub_numsub(self._everyone)).values()) - 1
            if others > 0:
                await redis.publish(self._everyone, data)
        return max(others, 0)

    async def _keep_connected(self) -> None:
        while True:
            self._session = trio.CancelScope(relative_deadline=CALL_SECONDS)
            try:
                with self._session:
                    await self._listen()
            except* Exception as error:  # The client may also fail as it is being cancelled.
                self._lose(error)
            self._redis = None
            self._tried.set()
            await trio.sleep(RECONNECT_SECONDS)

    async def _listen(self) -> None:
        changes = self.key("changed")
        mine = self.key("node", self.node)
        async with (
            Redis.from_url(self._url, decode_components=True, retry_policy=NoRetryPolicy()) as redis,
            redis.pubsub(
                channels=[changes, mine, self._everyone],
                ignore_subscribe_messages=True,
                retry_policy=None,
            ) as inbox,
            trio.open_nursery() as nursery,
        ):
            self._redis = redis
            self._session.deadline = float("inf")
            self._tried.set()
            self._receive(Connected())
            self._receive(StoreChanged())
            nursery.start_soon(self._probe)
            async for message in inbox:
                if message["channel"] == changes.encode():
                    self._receive(StoreChanged())
                elif isinstance(mail := message["data"], bytes) and mail:
                    self._receive(mail)

    async def _probe(self) -> None:
        """A subscription can die without a sound. Then our own mail finds no listener."""
        while await self.send(self.node, b""):
            await trio.sleep(PROBE_SECONDS)
        raise ConnectionError("the subscription was lost")

    def _lose(self, raised: Exception) -> None:
        error = worst_leaf(raised)
        if not isinstance(error, StoreError):
            self._trouble = str(error)[:200] or type(error).__name__
        self._redis = None


def _database_of(url: str) -> str:
    parts = urlsplit(url)
    in_path = "" if parts.scheme == "unix" else parts.path.strip("/")
    return parse_qs(parts.query).get("db", [in_path or "0"])[0]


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


_SWAP = """
if (redis.call('get', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('del', KEYS[1]) else redis.call('set', KEYS[1], ARGV[2], 'EX', ARGV[3]) end
return 1
"""


class BrokerVault:
    """A vault in the broker, with a key for each value."""

    def __init__(self, broker: Broker, name: str) -> None:
        self._broker = broker
        self._prefix = broker.key(name, "")

    async def get(self, key: str) -> bytes | None:
        return await self._broker.run(lambda redis: redis.get(self._prefix + key))

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        async def swap(redis: Redis) -> object:
            return await redis.eval(_SWAP, [self._prefix + key], [old or b"", new or b"", math.ceil(ttl)])

        return bool(await self._broker.run(swap))

    async def values(self) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for keys in await self._keys_beginning(""):
            async with self._broker.call() as redis:
                values = await redis.mget(keys)
            pairs = zip(keys, values, strict=True)
            found |= {key.decode().removeprefix(self._prefix): value for key, value in pairs if value}
        return found

    async def sweep(self) -> None:
        await self.get("")  # The broker itself removes what has expired.

    async def _keys_beginning(self, start: str) -> list[list[bytes]]:
        """The broker's own keys for ours that begin so, in batches."""
        batches = []
        cursor = 0
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", self._prefix + start) + "*"
        while True:
            async with self._broker.call() as redis:
                cursor, keys = await redis.scan(cursor, match=pattern, count=1_000)
            if keys:
                batches.append(list(keys))
            if not cursor:
                return batches
