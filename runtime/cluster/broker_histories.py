"""Histories in the broker. Each tenant has an index of their ages and sizes, so that no write scans keys."""

from turnward.protocol.tenancy import SessionKey
from turnward.runtime.cluster.broker import Broker, BrokerVault, Redis
from turnward.runtime.state.vault import Room

_TRIM = """
local ages, sizes, written = KEYS[1], KEYS[2], KEYS[3]
local function unlist(key)
  redis.call('hincrby', sizes, 'all', 0 - (redis.call('hget', sizes, key) or 0))
  redis.call('hdel', sizes, key)
  redis.call('zrem', ages, key)
end
local function list(key, size)
  local newest = redis.call('zrange', ages, -1, -1, 'WITHSCORES')[2] or 0
  redis.call('zadd', ages, newest + 1, key)
  redis.call('hset', sizes, key, size)
  redis.call('hincrby', sizes, 'all', size)
end
local function is_over()
  local size = tonumber(redis.call('hget', sizes, 'all'))
  return redis.call('zcard', ages) > tonumber(ARGV[1]) or size > tonumber(ARGV[2])
end

if redis.call('hexists', sizes, written) == 1 then unlist(written) end
local size = redis.call('strlen', written)
if size == 0 then return 0 end
list(written, size)
local dropped = 0
while true do
  local oldest = redis.call('zrange', ages, 0, 0)[1]
  if oldest == written or not (is_over() or redis.call('exists', oldest) == 0) then break end
  dropped = dropped + redis.call('del', oldest)
  unlist(oldest)
end
local life = redis.call('ttl', written)
for _, index in ipairs({ages, sizes}) do
  if redis.call('ttl', index) < life then redis.call('expire', index, life) end
end
return dropped
"""
"""It lists a key as the newest, or unlists it if it is gone. Those that have expired are the oldest."""


class BrokerHistories(BrokerVault):
    """A history that an earlier release wrote counts against its tenant from its next change."""

    def __init__(self, broker: Broker) -> None:
        super().__init__(broker, "history")

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        swapped = await super().swap(key, old, new, ttl)
        if swapped and new is None and SessionKey.from_stored(key).tenant:
            await self.trim(key, Room(2**31, 2**53))  # For a key that is gone, this unlists it.
        return swapped

    async def trim(self, key: str, room: Room) -> int:
        keys = [*self._index_of(SessionKey.from_stored(key).tenant or ""), self._prefix + key]

        async def trim(redis: Redis) -> object:
            return await redis.eval(_TRIM, keys, [*room])

        dropped = await self._broker.run(trim)
        assert isinstance(dropped, int)
        return dropped

    async def erase(self, tenant: str) -> None:
        for keys in await self._keys_beginning(SessionKey.prefix_of(tenant)):
            async with self._broker.call() as redis:
                await redis.delete(keys)
        async with self._broker.call() as redis:
            await redis.delete(self._index_of(tenant))

    def _index_of(self, tenant: str) -> list[str]:
        return [self._broker.key("history_ages", tenant), self._broker.key("history_sizes", tenant)]
