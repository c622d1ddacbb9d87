"""Which node runs each detached turn."""

import hashlib
from collections.abc import Callable, Collection

import msgspec
import trio

from turnward.runtime.cluster.broker import RECONNECT_SECONDS, Broker
from turnward.runtime.flows.live import TurnKey
from turnward.runtime.state.store import StoreError

KEEP_SECONDS = 3_600
"""How long after a node's death a resume still learns of it."""
_FORGET = "if redis.call('get', KEYS[1]) == ARGV[1] then redis.call('del', KEYS[1]) end"


class Directory:
    def __init__(self, broker: Broker, ours: Callable[[], Collection[TurnKey]]) -> None:
        self._broker, self._ours = broker, ours
        self._unwritten: set[TurnKey] = set()
        self._wake = trio.Event()

    def changed(self, *keys: TurnKey) -> None:
        self._unwritten.update(keys)
        self._wake.set()

    async def find(self, key: TurnKey) -> str | None:
        async with self._broker.call() as redis:
            node = await redis.get(self._name(key))
        return node.decode() if node else None

    async def run(self) -> None:
        while True:
            with trio.move_on_after(KEEP_SECONDS / 2):
                while True:
                    await self._wake.wait()
                    await self._write()
            self.changed(*self._ours())

    async def _write(self) -> None:
        keys, self._unwritten, self._wake = self._unwritten, set(), trio.Event()
        try:
            async with self._broker.call() as redis, redis.pipeline(transaction=False) as batch:
                for key in keys:
                    if key in self._ours():
                        batch.set(self._name(key), self._broker.node, ex=KEEP_SECONDS)
                    else:
                        batch.eval(_FORGET, [self._name(key)], [self._broker.node])
        except StoreError:  # Ours are all written again on reconnecting, and the others expire.
            await trio.sleep(RECONNECT_SECONDS)

    def _name(self, key: TurnKey) -> str:
        return self._broker.key("turn", hashlib.sha256(msgspec.json.encode(key)).hexdigest())
