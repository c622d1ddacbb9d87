"""Values that must be exact, and so are read and written in place: histories and tenants' accounts.

The ledger would not do. It is copied whole to every node, and is stored only moments after a change.
"""

import zlib
from collections.abc import Callable
from typing import Protocol

import trio
from cachetools import LRUCache

from turnward.protocol.errors import TurnwardError

LOCKS = 64
_locks = trio.lowlevel.RunVar[list[trio.Lock]]("vault locks")


class Vault(Protocol):
    """Its calls raise `store_failed`."""

    async def get(self, key: str) -> bytes | None: ...

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        """Only if the value is still `old`. None is no value."""

    async def sweep(self) -> None:
        """Remove what has expired."""


class ListedVault(Vault, Protocol):
    async def values(self) -> dict[str, bytes]: ...


async def update(vault: Vault, key: str, change: Callable[[bytes | None], bytes | None], ttl: float) -> None:
    """`change` is run again if another process wrote first. Our own tasks take turns instead."""
    if not (locks := _locks.get([])):
        _locks.set(locks := [trio.Lock() for _ in range(LOCKS)])
    async with locks[zlib.crc32(key.encode(errors="replace")) % LOCKS]:
        while True:
            old = await vault.get(key)
            if (new := change(old)) == old or await vault.swap(key, old, new, ttl):
                return


class MemoryVault:
    """It forgets what was least recently used, and nothing by age."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most, self._values = most, LRUCache[str, bytes](most_bytes, len)

    async def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        if self._values.get(key) != old:
            return False
        if new and len(new) > self._values.maxsize:
            raise TurnwardError("store_failed", "This history alone is over limits.history_bytes.")
        if new is None:
            self._values.pop(key, None)
        else:
            self._values[key] = new
        if len(self._values) > self._most:
            self._values.popitem()
        return True

    async def values(self) -> dict[str, bytes]:
        return dict(self._values)

    async def sweep(self) -> None:
        pass
