"""No owner can take everything from the others."""

import random
from collections import Counter

import pytest
import trio

from turnward.actors.kernel.shares import SPARE_PLACES, FairCache, FairLimiter


@pytest.mark.parametrize("seed", range(20))
async def test_a_limiter_keeps_its_bound_and_loses_no_place_to_cancels(autojump_clock, seed):
    rng = random.Random(seed)
    limiter = FairLimiter(3)
    inside = Counter()

    async def work(owner):
        with trio.move_on_after(rng.choice([0, 1, 2, 99])):
            async with limiter.place_for(owner):
                inside[owner] += 1
                try:
                    assert inside[owner] <= 3
                    assert inside.total() <= 3 + SPARE_PLACES
                    await trio.sleep(rng.choice([0, 1, 2]))
                finally:
                    inside[owner] -= 1

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(work, rng.randrange(rng.choice([2, 80])))
    with trio.fail_after(1):
        async with limiter.place_for(0), limiter.place_for(0), limiter.place_for(0):
            pass


async def test_an_owner_that_holds_no_place_waits_for_nobody(autojump_clock):
    limiter = FairLimiter(2)

    async def hog():
        async with limiter.place_for("hog"):
            await trio.sleep(100)

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(hog)
        await trio.sleep(1)
        async with limiter.place_for("other"):
            assert trio.current_time() == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_cache_keeps_its_bounds_and_the_entry_of_a_quiet_owner(seed):
    rng = random.Random(seed)
    cache = FairCache(lambda key: key[0], 10, 100, len)
    cache.put(("quiet", 0), "kept")
    for _ in range(300):
        key = (rng.choice(["ann", "bo"]), rng.randrange(20))
        rng.choice([cache.get, cache.discard, *[lambda key: cache.put(key, "x" * rng.randrange(30))] * 3])(
            key
        )
        values = [value for _, value in cache.items()]
        assert len(values) <= 10
        assert sum(map(len, values)) <= 100
    assert cache.get(("quiet", 0)) == "kept"


def test_a_cache_that_is_full_of_owners_who_have_gone_makes_room_from_them():
    cache = FairCache(lambda key: key[0], 128)
    for gone in range(128):
        cache.put((gone, 0), "old")
    for n in range(3):
        cache.put(("active", n), "new")
    assert [cache.get(key) for key in [("active", 0), (0, 0), (127, 0)]] == ["new", None, "old"]
