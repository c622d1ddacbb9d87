"""A vault in the broker, with a key for each value."""

import math
import re

from turnward.runtime.cluster.broker import Broker, Redis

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
        cursor = 0
        pattern = re.sub(r"\W", r"\\\g<0>", self._prefix) + "*"
        while True:
            async with self._broker.call() as redis:
                cursor, keys = await redis.scan(cursor, match=pattern, count=1_000)
                values = await redis.mget(keys) if keys else ()
            pairs = zip(keys, values, strict=True)
            found |= {key.decode().removeprefix(self._prefix): value for key, value in pairs if value}
            if not cursor:
                return found

    async def sweep(self) -> None:
        await self.get("")  # The broker itself removes what has expired.
