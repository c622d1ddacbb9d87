"""Values that must be exact, and so are read and written in place: histories and tenants' accounts.

The ledger would not do. It is copied whole to every node, and is stored only moments after a change.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import trio

from turnward.actors.kernel.shares import OwnFirstCache
from turnward.actors.kernel.tasks import one_per_run
from turnward.protocol.errors import TurnwardError
from turnward.protocol.tenancy import SessionKey

_locks = one_per_run("vault locks", WeakValueDictionary[tuple[int, str], trio.Lock])


class Vault(Protocol):
    """Values by key, changed by compare-and-swap.

    Its calls end within a bounded time, and raise StoreError.
    """

    async def get(self, key: str) -> bytes | None: ...

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        """Write `new`, but only if the value is still `old`. None is no value."""

    async def sweep(self) -> None:
        """Remove what has expired. It also shows whether the vault can be used."""


class ListedVault(Vault, Protocol):
    """A vault whose values can all be read at once."""

    async def values(self) -> dict[str, bytes]: ...


class Room(NamedTuple):
    """What one tenant may have in a vault."""

    values: int
    size: int


class HistoryVault(Vault, Protocol):
    """A vault whose keys are sessions, as `SessionKey.stored`."""

    async def trim(self, key: str, room: Room) -> int:
        """Remove the oldest other values of this key's tenant until the rest fit. Returns how many went."""

    async def erase(self, tenant: str) -> None:
        """Remove all of a tenant's values."""


def beyond(room: Room, key: str, oldest_first: Iterable[tuple[str, int]]) -> list[str]:
    """Of a tenant's keys, with their sizes, those that must go for the rest to fit. `key` stays."""
    sizes = dict(oldest_first)
    size = sum(sizes.values())
    going: list[str] = []
    for other in sizes:
        if size <= room.size and len(sizes) - len(going) <= room.values:
            break
        if other != key:
            going.append(other)
            size -= sizes[other]
    return going


async def update(vault: Vault, key: str, change: Callable[[bytes | None], bytes | None], ttl: float) -> None:
    """Change one value.

    `change` is run again if another process wrote first. Our own tasks take turns instead.
    """
    async with _locks().setdefault((id(vault), key), trio.Lock()):
        while True:
            old = await vault.get(key)
            if (new := change(old)) == old or await vault.swap(key, old, new, ttl):
                return


class MemoryVault:
    """A vault in this process. When it is full, a tenant that writes makes room from its own."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._values = OwnFirstCache[str, bytes](_tenant_in, most, most_bytes, len)

    async def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        if self._values.get(key) != old:
            return False
        if new is None:
            self._values.discard(key)
        elif len(new) > self._most_bytes:
            raise TurnwardError("store_failed", "This history alone is over limits.history_bytes.")
        else:
            self._values.put(key, new)
        return True

    async def values(self) -> dict[str, bytes]:
        return dict(self._values.items())

    async def sweep(self) -> None:
        """Nothing expires."""

    async def trim(self, key: str, room: Room) -> int:
        held = self._values.of(_tenant_in(key))
        going = beyond(room, key, ((other, len(value)) for other, value in held.items()))
        for other in going:
            self._values.discard(other)
        return len(going)

    async def erase(self, tenant: str) -> None:
        self._values.forget(tenant)


def _tenant_in(key: str) -> str | None:
    return SessionKey.from_stored(key).tenant
