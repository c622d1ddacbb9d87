"""The gateway under load, beside a bare relay in the same run.

    uv run --group benchmarks python -m benchmarks.load [PART...]

Parts: crowd delta journal large memory long stall costly embedded chaos scale stop soak fair.
LITELLM_PYTHON may name a Python that has litellm[proxy], to compare with that too.

The server under test has a process of its own. The mock model and the clients share this one.
"""

import asyncio
import json
import random
import resource
import sys
import time
from collections import Counter
from statistics import median, quantiles

from benchmarks.load import team
from benchmarks.load.clients import cancel, running, start, until
from benchmarks.load.costly import costly
from benchmarks.load.mock import Mock, deltas

DELTAS = 80
GAP = 0.06


async def cost(server, turns, gap):
    """Microseconds of CPU for each delta."""
    before = server.cpu()
    await asyncio.gather(*(server.turn(DELTAS, gap, seed % 100) for seed in range(turns)))
    return 1e6 * (server.cpu() - before) / (turns * DELTAS)


async def scale(mock, url, gap=GAP):
    async with running("turnward", url) as server:
        idle = server.memory()
        peak = idle
        many = asyncio.create_task(cost(server, 1_000, 10 * gap))  # The same deltas a second.
        live = 0
        while not many.done():
            peak = max(peak, server.memory())
            live = max(live, mock.streams)
            await asyncio.sleep(0.2)
        few = median([await cost(server, 100, gap) for _ in range(3)])
    print(f"{live} live turns lost no text:")
    print(f"  {(peak - idle) / 1024 / live:.0f} KiB each, with its own connection")
    print(f"  {many.result():.0f} us per delta, {many.result() / few:.2f}x that of 100")


async def stop(mock, url, gap=GAP):
    async def sample(ws, name, how):
        closed = asyncio.get_running_loop().create_future()
        mock.closed[name] = closed
        await ws.send(start(name, count=1, gap=0.01, then=how, name=name))
        if how == "hang":
            await until(ws, "delta")
            await asyncio.sleep(0.005)
            began = time.monotonic()
            await ws.send(cancel(name))
        await until(ws, "ended")
        return await closed - (began if how == "hang" else mock.looped_at.pop(name))

    async def samples(server, into):
        streams = [asyncio.create_task(server.turn(5_000, gap, seed)) for seed in range(100)]
        await asyncio.sleep(1)
        async with server.connect() as ws:
            for number in range(500):
                how = ("hang", "loop")[number % 2]
                into[how].append(1000 * await sample(ws, f"t{number}", how))
        assert not any(stream.done() for stream in streams)
        for stream in streams:
            stream.cancel()
        await asyncio.wait(streams)

    times = {kind: {"hang": [], "loop": []} for kind in ("bare", "turnward")}
    for _ in range(4):
        for kind in times:
            async with running(kind, url) as server:
                await samples(server, times[kind])
    for how, label in (("hang", "cancel"), ("loop", "guard hit")):
        bare, ours = (quantiles(times[kind][how], n=100) for kind in times)
        print(f"{label} to close, p50 and p99:")
        print(f"  bare relay: {bare[49]:.1f} and {bare[98]:.1f} ms")
        print(f"  turnward: {ours[49]:.1f} and {ours[98]:.1f} ms (p99 {ours[98] / bare[98]:.2f}x)")


async def soak(mock, url, gap=GAP):
    rng = random.Random(8)
    outcomes = Counter()

    async def client(server, turns):
        while turns:
            async with server.connect() as ws:
                while turns:
                    name = f"t{(turns := turns - 1)}"
                    fate = rng.random()
                    orders = {"count": rng.randint(1, 12), "gap": 0.003, "seed": rng.randrange(100)}
                    orders |= rng.choice(
                        [{}] * 12 + [{"status": 429}, {"status": 500}, {"then": "hang"}, {"then": "loop"}]
                    )
                    await ws.send(start(name, {"verify": rng.random() < 0.15}, **orders))
                    events = await until(ws, "started")
                    if fate < 0.3:
                        await asyncio.sleep(0.03 * rng.random())
                        if fate < 0.1:
                            outcomes["disconnected"] += 1
                            ws.transport.abort()
                            break
                        await ws.send(cancel(name))
                    events += await until(ws, "ended")
                    assert [(e["turn"], e["seq"]) for e in events] == [
                        (name, seq) for seq in range(len(events))
                    ]
                    outcomes[events[-1]["outcome"]] += 1

    async def settle(server, turns):
        await asyncio.gather(*(client(server, turns // 100) for _ in range(100)))
        await asyncio.sleep(6)  # Idle connections to the model close after 4 s.
        sockets = len(server.process.net_connections("all"))
        return server.metric("tasks"), sockets, round(server.memory() / 2**20), server.metric("turns_total")

    async with running("crashing", url) as server:
        cold = await settle(server, 0)
        warm = await settle(server, 10_000)  # Fills the bounded tables: hits, sessions and judgements.
        outcomes.clear()
        after = await settle(server, 10_000)
        restarts = server.metric("restarts_total")
    assert (after[3] - warm[3], outcomes.total(), mock.streams) == (10_000, 10_000, 0)
    print(f"10,000 turns each ended once: {dict(outcomes)}; {restarts} actor restarts in both rounds")
    for index, label in enumerate(("tasks", "sockets", "MiB")):
        print(f"  {label}: {cold[index]} cold, {warm[index]} after 10,000 turns, {after[index]} after 20,000")


async def fair(mock, url, gap=GAP):
    async def small(server):
        began = time.monotonic()
        await server.turn(20, 0.005)
        return 1000 * (time.monotonic() - began)

    candidates = [f"{number}{''.join(deltas(25_000, 0))}" for number in range(64)]
    select = {
        "type": "select",
        "turn": "t",
        "problem": "Which?",
        "candidates": candidates,
        "strategy": "round_robin",
    }
    async with running("turnward", url) as server, server.connect() as ws:
        alone = [await small(server) for _ in range(20)]
        beside = []
        await ws.send(json.dumps(select))
        large = asyncio.create_task(until(ws, "ended"))
        while not large.done():
            beside.append(await small(server))
    calls = large.result()[-1]["verdict"]["calls"]
    size = len(candidates[0]) // 1000
    print(f"a small turn takes {median(alone):.0f} ms alone. Beside {calls} judgements of 64 x {size} kB:")
    print(f"  {median(beside):.0f} ms ({median(beside) / median(alone):.2f}x), at worst {max(beside):.0f} ms")


async def main(names):
    parts = {
        part.__name__: part
        for part in (
            team.crowd,
            team.delta,
            team.journal,
            team.large,
            team.memory,
            team.long,
            team.stall,
            costly,
            team.embedded,
            team.chaos,
            scale,
            stop,
            soak,
            fair,
        )
    }
    mock = Mock()
    if set(names) - parts.keys():
        sys.exit(__doc__)
    url = await mock.start()
    for name in names or parts:
        await parts[name](mock, url)


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if hard == resource.RLIM_INFINITY else hard, hard))
    asyncio.run(main(sys.argv[1:]))
