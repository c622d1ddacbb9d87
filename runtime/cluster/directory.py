"""Which node runs each detached turn."""

import hashlib
from collections.abc import Callable, Collection

import msgspec
import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.mail import RECONNECT_SECONDS
from turnward.runtime.state.vault import Vault

KEEP_SECONDS = 3_600
"""How long after a node's death a resume still learns of it."""


class Directory:
    """Says which process runs each detached turn, under keys that expire."""

    def __init__(self, vault: Vault, node: str, ours: Callable[[], Collection[TurnKey]]) -> None:
        self._vault = vault
        self._node = node.encode()
        self._ours = ours
        self._unwritten: set[TurnKey] = set()
        self._wake = trio.Event()

    def changed(self, *keys: TurnKey) -> None:
        self._unwritten.update(keys)
        self._wake.set()

    async def find(self, key: TurnKey) -> str | None:
        node = await self._vault.get(_name(key))
        return node.decode() if node else None

    async def run(self) -> None:
        while True:
            with trio.move_on_after(KEEP_SECONDS / 2):
                while True:
                    await self._wake.wait()
                    await self._write()
            self.changed(*self._ours())

    async def _write(self) -> None:
        keys = self._unwritten
        self._unwritten = set()
        self._wake = trio.Event()
        try:
            for key in keys:
                if key not in self._ours():
                    await self._vault.swap(_name(key), self._node, None, 0)
                elif not await self._vault.swap(_name(key), None, self._node, KEEP_SECONDS):
                    held = await self._vault.get(_name(key))
                    await self._vault.swap(_name(key), held, self._node, KEEP_SECONDS)
        except TurnwardError:  # Ours are all written again on reconnecting, and the others expire.
            await trio.sleep(RECONNECT_SECONDS)


def _name(key: TurnKey) -> str:
    return hashlib.sha256(msgspec.json.encode([key.session.stored, key.name])).hexdigest()
