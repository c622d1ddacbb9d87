"""A limiter and a cache for many owners, in which none can take everything from the others."""

from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import trio

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

SPARE_PLACES = 32
SMALL_SHARE = 1 / 32
"""An owner with no more than this of a cache is no hog."""


def count_down(counts: Counter[K], key: K) -> None:
    """Take one off a count. A count of nothing is dropped, so that owners who have gone take no memory."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


class FairLimiter:
    """Owners share `places`. One that holds none may have a spare, so it need not wait for another's work."""

    def __init__(self, places: int, spare: int = SPARE_PLACES) -> None:
        self._places = places
        self._spare = spare
        self._taken = 0
        self._held: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[trio.Event]] = {}

    @classmethod
    def within(cls, most: int) -> "FairLimiter":
        """A limiter whose spare places are part of `most`."""
        spare = min(max(most // 8, 1), most - 1)
        return cls(most - spare, spare)

    @asynccontextmanager
    async def place_for(self, owner: Hashable) -> AsyncIterator[None]:
        granted = trio.Event()
        self._waiting.setdefault(owner, deque()).append(granted)
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                count_down(self._held, owner)
                self._taken -= 1
            else:
                self._stop_waiting(owner, granted)
            self._grant()

    def _grant(self) -> None:
        """Give each free place to the waiting owner that holds fewest."""
        while self._waiting:
            owner = min(self._waiting, key=self._held.__getitem__)
            most = self._places if self._held[owner] else self._places + self._spare
            if self._taken >= most:
                return
            granted = self._waiting[owner][0]
            self._stop_waiting(owner, granted)
            self._held[owner] += 1
            self._taken += 1
            granted.set()

    def _stop_waiting(self, owner: Hashable, granted: trio.Event) -> None:
        queue = self._waiting.pop(owner)
        queue.remove(granted)
        if queue:
            self._waiting[owner] = queue  # At the back, so that equals take turns.


class FairCache(Generic[K, V]):
    """A cache for many owners. When it is full, the one that holds most loses what it used least recently.

    If none holds much, the owner that has been away longest does, or those who have gone would fill it.
    """

    def __init__(
        self,
        owner_of: Callable[[K], Hashable],
        most: int,
        most_size: float = float("inf"),
        size_of: Callable[[V], int] = lambda value: 0,
    ) -> None:
        self._owner_of = owner_of
        self._size_of = size_of
        self._most = most
        self._most_size = most_size
        self._owned: OrderedDict[Hashable, OrderedDict[K, V]] = OrderedDict()
        self._sizes: Counter[Hashable] = Counter()
        self._count = 0
        self._size = 0

    def get(self, key: K) -> V | None:
        owner = self._owner_of(key)
        if key not in self._owned.get(owner, ()):
            return None
        self._owned.move_to_end(owner)
        self._owned[owner].move_to_end(key)
        return self._owned[owner][key]

    def put(self, key: K, value: V) -> None:
        self.discard(key)
        owner = self._owner_of(key)
        self._owned.setdefault(owner, OrderedDict())[key] = value
        self._owned.move_to_end(owner)
        self._sizes[owner] += self._size_of(value)
        self._size += self._size_of(value)
        self._count += 1
        while self._count > self._most:
            self._evict(lambda owner: len(self._owned[owner]), self._most)
        while self._size > self._most_size:
            self._evict(self._sizes.__getitem__, self._most_size)

    def discard(self, key: K) -> None:
        owner = self._owner_of(key)
        if key not in self._owned.get(owner, ()):
            return
        size = self._size_of(self._owned[owner].pop(key))
        self._sizes[owner] -= size
        self._size -= size
        self._count -= 1
        if not self._owned[owner]:
            del self._owned[owner]
            del self._sizes[owner]

    def items(self) -> Iterator[tuple[K, V]]:
        for owned in self._owned.values():
            yield from owned.items()

    def of(self, owner: Hashable) -> Mapping[K, V]:
        """What one owner holds. The least recently used comes first."""
        return self._owned.get(owner, {})

    def forget(self, owner: Hashable) -> None:
        for key in list(self.of(owner)):
            self.discard(key)

    def _evict(self, holding: Callable[[Hashable], int], most: float) -> None:
        self.discard(next(iter(self._owned[self._giving_way(holding, most)])))

    def _giving_way(self, holding: Callable[[Hashable], int], most: float) -> Hashable:
        owner = max(self._owned, key=holding)
        return owner if holding(owner) > most * SMALL_SHARE else next(iter(self._owned))


class OwnFirstCache(FairCache[K, V]):
    """For what cannot be made again. An owner with more than a small share makes room from its own."""

    def _giving_way(self, holding: Callable[[Hashable], int], most: float) -> Hashable:
        writer = next(reversed(self._owned))
        if len(self._owned[writer]) > 1 and holding(writer) > most * SMALL_SHARE:
            return writer
        return super()._giving_way(holding, most)
