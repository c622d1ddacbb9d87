"""Fan-out of things that have already happened. It never carries a request or a cancel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Self, TypeVar

import msgspec
import trio

from turnward.protocol.errors import TurnwardError

E = TypeVar("E")


class Subscription(Generic[E]):
    """One observer's events, as an async iterator."""

    def __init__(self, channel: trio.MemoryReceiveChannel[bytes], kind: type[E]) -> None:
        self._channel = channel
        self._kind = kind

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E:
        try:
            return msgspec.msgpack.decode(await self._channel.receive(), type=self._kind)
        except trio.EndOfChannel:
            raise TurnwardError("lagged", "This observer fell behind and missed events.") from None


class Bus(Generic[E]):
    """Gives each event to every subscriber at once, and drops one that has fallen behind."""

    def __init__(self, kind: type[E]) -> None:
        self._kind = kind
        self._subscribers: set[trio.MemorySendChannel[bytes]] = set()

    def publish(self, event: E) -> None:
        if not self._subscribers:
            return
        payload = msgspec.msgpack.encode(event)
        for subscriber in list(self._subscribers):
            try:
                subscriber.send_nowait(payload)
            except trio.WouldBlock:
                self._subscribers.discard(subscriber)
                subscriber.close()

    @contextmanager
    def subscribe(self, capacity: int = 1_024) -> Iterator[Subscription[E]]:
        """An observer more than `capacity` behind gets what it had, then a `lagged` error."""
        send, receive = trio.open_memory_channel[bytes](capacity)
        self._subscribers.add(send)
        try:
            yield Subscription(receive, self._kind)
        finally:
            self._subscribers.discard(send)
