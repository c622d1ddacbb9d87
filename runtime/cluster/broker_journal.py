"""The journal in the broker: a key for each turn's record, one for its spans, and a hash for each hour."""

import time
from collections.abc import Mapping, Sequence

from turnward.runtime.cluster.broker import Broker, Redis
from turnward.runtime.state.journal import MOST_TURNS, FiledTurn, MinuteKey, NewTurns

HOUR = 3_600
_APPEND = """
for at = 3, #ARGV, 2 do
  local number = redis.call('incr', KEYS[1])
  redis.call('set', KEYS[2] .. number, ARGV[at], 'EX', ARGV[1])
  redis.call('set', KEYS[3] .. number, ARGV[at + 1], 'EX', ARGV[1])
  redis.call('del', KEYS[2] .. (number - ARGV[2]), KEYS[3] .. (number - ARGV[2]))
end
if redis.call('ttl', KEYS[1]) < tonumber(ARGV[1]) then redis.call('expire', KEYS[1], ARGV[1]) end
"""
"""A script, so that no reader sees a number before its record."""


class BrokerJournal:
    """The broker itself removes what has expired."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._last = broker.key("journal", "last")
        self._records = broker.key("journal", "record", "")
        self._spans = broker.key("journal", "spans", "")
        self._hours = broker.key("journal", "hour", "")

    async def append(self, turns: Sequence[FiledTurn], minutes: Mapping[MinuteKey, bytes], ttl: int) -> None:
        async def append(redis: Redis) -> None:
            parts = [part for turn in turns for part in turn]
            await redis.eval(_APPEND, [self._last, self._records, self._spans], [ttl, MOST_TURNS, *parts])
            for (start, node), totals in minutes.items():
                hour = f"{self._hours}{start // HOUR}"
                await redis.hset(hour, {f"{start}:{node}": totals})
                await redis.expire(hour, ttl)

        await self._broker.run(append)

    async def turns_after(self, number: int) -> NewTurns:
        async def read(redis: Redis) -> NewTurns:
            last = int(await redis.get(self._last) or 0)
            numbers = range(max(number, last - MOST_TURNS, 0) + 1, last + 1)
            records = await redis.mget([f"{self._records}{one}" for one in numbers]) if numbers else ()
            return NewTurns(last, {one: found for one, found in zip(numbers, records, strict=True) if found})

        return await self._broker.run(read)

    async def spans(self, number: int) -> bytes | None:
        return await self._broker.run(lambda redis: redis.get(f"{self._spans}{number}"))

    async def remove(self, numbers: Sequence[int]) -> None:
        if keys := [f"{prefix}{number}" for number in numbers for prefix in (self._records, self._spans)]:
            await self._broker.run(lambda redis: redis.delete(keys))

    async def minutes_from(self, start: int) -> dict[MinuteKey, bytes]:
        async def read(redis: Redis) -> dict[MinuteKey, bytes]:
            found = {}
            for hour in range(start // HOUR, int(time.time()) // HOUR + 1):
                for field, totals in (await redis.hgetall(f"{self._hours}{hour}")).items():
                    minute, _, node = field.decode().partition(":")
                    found[MinuteKey(int(minute), node)] = totals
            return {key: totals for key, totals in found.items() if key.start >= start}

        return await self._broker.run(read)

    async def sweep(self) -> None:
        await self.spans(0)
