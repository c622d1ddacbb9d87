"""The connection to the broker. It is made anew after any failure, and nothing waits for it meanwhile."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar
from urllib.parse import parse_qs, urlsplit

import coredis
import trio
from coredis.retry import NoRetryPolicy

from turnward.actors.kernel.tasks import worst_leaf
from turnward.runtime.cluster.cluster import Connected, Receive, StoreChanged
from turnward.runtime.cluster.mail import RECONNECT_SECONDS
from turnward.runtime.state.health import StoreError

Redis = coredis.Redis[bytes]
T = TypeVar("T")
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
