"""A team's load, through the proxy in each format and over the WebSocket."""

import asyncio
import json
import os
import time
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random
from uuid import uuid4

import turnward
from benchmarks.load.clients import running, until
from benchmarks.load.mock import deltas, ordered
from benchmarks.load.servers import KEY

GAP = 0.02
DOORS = ("chat", "messages", "responses", "websocket")


def stream(server, door, count, seed):
    if door == "websocket":
        return server.turn(count, GAP, seed % 10)
    return server.proxied(door, count=count, gap=GAP, seed=seed % 10)


@asynccontextmanager
async def rivals(url):
    kinds = ["turnward", "relay", *["litellm"] * ("LITELLM_PYTHON" in os.environ)]
    async with AsyncExitStack() as stack:
        yield {kind: await stack.enter_async_context(running(kind, url)) for kind in kinds}


async def cpu_of(server, *work):
    before = server.cpu()
    replies = await asyncio.gather(*work)
    assert all(reply is None or reply.status == 200 for reply in replies), replies[0]
    return server.cpu() - before


def history(size, word="plain"):
    """An agent's: calls, and results of 4 kB."""
    messages = [{"role": "user", "content": "Fix the build."}]
    for step in range(size // 4_200):
        call = {"id": f"c{step}", "type": "function", "function": {"name": "read", "arguments": f"[{step}]"}}
        result = word + "".join(deltas(850, step))
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    return messages


async def newcomer(mock, server, name):
    """Seconds to its first byte, its status, and seconds from its leaving to the model's being told."""
    closed = asyncio.get_running_loop().create_future()
    mock.closed[name] = closed
    reply = await server.proxied(count=1, then="hang", name=name, leave_after=1)
    left = time.monotonic()
    assert reply.status == 200 or b"retry-after" in reply.head, reply
    return reply.first, reply.status, await closed - left if reply.status == 200 else 0


async def _crowd(mock, server, door, size):
    count = 500
    began = time.monotonic()
    streams = asyncio.gather(
        *(stream(server, door, count, seed) for seed in range(size)), return_exceptions=True
    )
    await asyncio.sleep(4)
    events = server.events
    at = time.monotonic()
    cpu = server.cpu()
    seen = []
    while time.monotonic() < at + 5:
        seen.append(await newcomer(mock, server, f"n{time.monotonic()}"))
        await asyncio.sleep(0.3)
    elapsed = time.monotonic() - at
    rate = (server.events - events) / elapsed
    share = (server.cpu() - cpu) / elapsed
    health = await server.request("/api/health")
    replies = await streams
    lost = sum(isinstance(one, Exception) or (one is not None and one.events < count) for one in replies)
    firsts, statuses, cancels = zip(*seen, strict=True)
    print(
        f"  {door:10}{f'{rate:.0f} deltas a second' if door != 'websocket' else 'merged'}, "
        f"{share:.0%} of a core,"
        f" 10 s of text in {time.monotonic() - began:.1f} s, {lost} refused or short; newcomers at worst"
        f" {max(firsts):.2f} s ({statuses.count(503)} of {len(seen)} refused), cancels {max(cancels):.2f} s;"
        f" health {'degraded' if b'degraded' in health.tail else 'ok'} in {health.first:.2f} s"
    )


async def crowd(mock, url):
    for size, doors in ((200, DOORS), (600, DOORS[:1])):
        print(f"{size} streams of 50 deltas a second, one process:")
        for door in doors:
            async with running("turnward", url) as server:
                await _crowd(mock, server, door, size)


async def delta(mock, url):
    print("CPU for a delta, 40 streams of 50 a second, set-up counted:")
    async with rivals(url) as servers:
        costs = {}
        for kind, door in [
            *(("turnward", door) for door in DOORS),
            *((kind, "chat") for kind in list(servers)[1:]),
        ]:
            streams = (stream(servers[kind], door, 400, seed) for seed in range(40))
            costs[kind, door] = 1e6 * await cpu_of(servers[kind], *streams) / 16_000
    for (kind, door), cost in costs.items():
        print(f"  {kind:10}{door:10}{cost:6.0f} us, {cost / costs['turnward', 'chat']:.2f}x turnward's chat")


async def journal(mock, url):
    """Short turns are the worst case, since a summary costs the same however long its turn is."""
    rounds = 40
    turns = 100

    async def one_round(server):
        async def client():
            for _ in range(turns // 10):
                assert (await server.proxied(count=5)).status == 200

        await asyncio.gather(*(client() for _ in range(10)))

    async with running("turnward", url) as keeping, running("forgetful", url) as forgetful:
        before = {server: server.cpu() for server in (keeping, forgetful)}
        for _ in range(rounds):
            for server in before:  # In turn, so that a busy moment hits both alike.
                await one_round(server)
        await asyncio.sleep(1.5)  # For the last write.
        kept, bare = (1e3 * (server.cpu() - cpu) / (rounds * turns) for server, cpu in before.items())
    print(f"CPU for a turn of 5 deltas: {kept:.2f} ms, {kept / bare:.3f}x that with no summaries kept")


async def large(mock, url):
    """An agent's history grows by a step with each request. A stranger's has never been seen before."""
    steps = 100
    messages = history(10**6 + 4_200 * steps // 2)
    sessions = {"an agent's": lambda: "one", "a stranger's": uuid4}
    async with rivals(url) as servers:
        for name, session in sessions.items():
            spent = dict.fromkeys(servers, 0.0)
            for step in range(steps, 0, -1):
                header = f"x-turnward-session: {session()}\r\n"
                for kind, server in servers.items():  # In turn, so that a busy moment hits all alike.
                    before = server.cpu()
                    reply = await server.proxied(history=messages[: -2 * step], headers=header, count=3)
                    assert reply.status == 200, reply
                    await asyncio.sleep(0.02)  # For what it does after the reply.
                    spent[kind] += server.cpu() - before
            print(f"CPU for {name} history of 1 MB:")
            for kind, seconds in spent.items():
                print(
                    f"  {kind:10}{1_000 * seconds / steps:6.1f} ms, {seconds / spent['relay']:.2f}x the relay"
                )


async def memory(mock, url):
    print("Memory of an open request, in sizes of its 1 MB body:")
    for word in ("plain", "🙂"):
        for count, when in ((0, "before its first token"), (3, "after it")):
            async with running("turnward", url) as server:
                idle = server.memory()
                messages = history(10**6, word)
                held = [
                    asyncio.create_task(server.proxied(history=messages, count=count, then="hang"))
                    for _ in range(50)
                ]
                while mock.streams < 50:
                    await asyncio.sleep(0.1)
                await asyncio.sleep(0.5)
                print(f"  {word:6}{when:24}{(server.memory() - idle) / 50 / len(json.dumps(messages)):.2f}")
                for task in held:
                    task.cancel()
                while mock.streams:
                    await asyncio.sleep(0.1)
    select = {"type": "select", "turn": "t", "problem": "Which? " * 1_430_000, "candidates": list("abcdefgh")}
    async with running("turnward", url) as server, server.connect() as ws:
        await ws.send(json.dumps(select))
        ended = asyncio.create_task(until(ws, "ended"))
        peak = 0
        while not ended.done():
            peak = max(peak, server.memory())
            await asyncio.sleep(0.005)
    print(f"select of 8 with a 10 MB problem: {ended.result()[-1]['outcome']}, peak {peak / 2**20:.0f} MiB")


async def long(mock, url):
    async with running("turnward", url) as server:
        for name, options in {
            "tool arguments": {"api": "tool"},
            "unstreamed": {"fields": {"stream": False}},
        }.items():
            short, tenfold = [
                await cpu_of(server, server.proxied(count=n, **options)) / n for n in (20_000, 200_000)
            ]
            print(f"{name}, ten times as long: each delta costs {tenfold / short:.2f}x")


async def stall(mock, url):
    """The longest that health takes to answer, while one client sends something outsized."""
    asked = {"type": "select", "turn": "t", "problem": "?", "candidates": [str(n) for n in range(64)]}
    criteria = [f"c{n}" for n in range(16)]
    commands = {
        "15 MB of []": {"type": "start", "turn": "t", "message": "?", "params": {"x": [[]] * 3_750_000}},
        "500,000 messages": {"type": "start", "turn": "t", "messages": [{"role": "user"}] * 500_000},
        "a million criteria": asked | {"criteria": ["c"] * 10**6},
        "a dry round robin": asked
        | {"criteria": criteria, "strategy": "round_robin", "n_evaluations": 16, "dry_run": True},
    }
    async with running("turnward", url) as server, server.connect() as ws:
        for name, command in commands.items():
            await ws.send(json.dumps(command))
            worst = 0
            event = {"type": ""}
            while event["type"] not in ("ended", "error"):
                worst = max(worst, (await server.request("/api/health")).first)
                event = json.loads(await ws.recv())
            print(f"{name}: {event.get('code') or event['usage']['calls']}; others waited {worst:.2f} s")


async def embedded(mock, url):
    async def turn(seed):
        async with rt.turn(ordered(count=250, gap=GAP, seed=seed % 10)) as running_turn:
            return [event async for event in running_turn][-1].outcome

    async with turnward.open_asyncio_runtime(base_url=url, model="m") as rt:
        turns = asyncio.gather(*map(turn, range(200)))
        worst = 0
        while not turns.done():
            began = time.monotonic()
            await asyncio.sleep(0.01)
            worst = max(worst, time.monotonic() - began - 0.01)
    print(
        f"200 turns under asyncio, beside the mock: {set(turns.result())}; the loop was at worst "
        f"{worst:.2f} s late"
    )


async def chaos(mock, url):
    """Routes, formats, tenants and two workers, with faults, cancels and hang-ups."""
    rng = Random(9)
    stopped = {}
    routes = {name: {"api": name, "fallbacks": ["chat"]} for name in DOORS[:3]}

    async def client(number):
        minted = await server.request("/api/tokens", json.dumps({"tenant": f"t{number % 5}"}).encode())
        bearer = "Bearer " + json.loads(minted.tail.partition(b"\r\n\r\n")[2])["token"]
        async with server.connect(additional_headers={"authorization": bearer}) as ws:
            for name in (f"{number}.{turn}" for turn in range(40)):
                orders = {"count": rng.randint(1, 12), "gap": 0.003, "name": name}
                orders |= rng.choice([{}] * 8 + [{"status": 429}, {"status": 500}, {"then": "loop"}])
                door = rng.choice(DOORS)
                fields = {"model": rng.choice(DOORS[:3])}
                if door == "websocket":
                    start = {
                        "type": "start",
                        "turn": name,
                        "session": f"s{number}",
                        "message": ordered(**orders),
                    }
                    await ws.send(json.dumps(start | fields))
                    events = await until(ws, "started")
                    if rng.random() < 0.4:
                        await ws.send(json.dumps({"type": "cancel", "turn": name, "session": f"s{number}"}))
                    events += await until(ws, "ended")
                    assert [(e["turn"], e["seq"]) for e in events] == [(name, n) for n in range(len(events))]
                else:
                    leave = 1 if rng.random() < 0.3 else None
                    await server.proxied(door, (), fields, f"authorization: {bearer}\r\n", leave, **orders)
                stopped[name] = time.monotonic()

    async with running("turnward", url, "--workers", "2", routes=json.dumps(routes), token=KEY) as server:
        await asyncio.gather(*map(client, range(50)))
        await asyncio.sleep(2)
        ended = server.metric("turns_total") - 1
        live = server.metric("live_turns")
    late = sum(mock.asked_at.get(name, 0) > at + 0.1 for name, at in stopped.items())
    assert (ended, live, mock.streams, late) == (len(stopped), 0, 0, 0), (ended, live, mock.streams, late)
    print(f"{ended} turns of 5 tenants on 2 workers each ended once, and none sent anything after its stop")
