"""Workers, and what keeps one client or a crowd from stalling the others."""

import json
import os
import random
import signal
import subprocess
from contextlib import AsyncExitStack

import msgspec
import pytest
import trio

import turnward
from tests.support import (
    ASK,
    HANG,
    TURNWARD,
    asking,
    eventually,
    gateway,
    model_env,
    scripted,
    served_before,
    socket,
    web,
)
from turnward.protocol import codec
from turnward.testing import Reply, ScriptedUpstream


def workers_of(child):
    listed = subprocess.run(["pgrep", "-P", str(child.pid)], capture_output=True, check=False)
    return [*map(int, listed.stdout.split())]


@pytest.mark.slow
async def test_workers_act_as_one_gateway_and_a_dead_one_is_replaced():
    upstream = ScriptedUpstream(lambda request: HANG if request.prompt.endswith("Hang") else "Fine")
    async with served_before(upstream, "--workers", "2") as (url, child), AsyncExitStack() as stack:
        first, second = workers_of(child)

        async def connected_to(worker):
            """The other is stopped, so this one accepts."""
            other = first + second - worker
            os.kill(other, signal.SIGSTOP)
            try:
                return await stack.enter_async_context(socket(url))
            finally:
                os.kill(other, signal.SIGCONT)

        one = await connected_to(first)
        two = await connected_to(second)
        await one.send("start", session="s", message="Hang")
        await one.until("delta")
        await two.send("start", "u", session="s", message="Too soon")
        assert (await two.last())["error"]["code"] == "session_busy"
        await two.send("start", "u", session="s", message="Now", replaces="t")
        assert ((await one.last())["error"]["code"], (await two.last())["text"]) == ("replaced", "Fine")
        assert [m["content"] for m in upstream.requests[-1].body["messages"]] == ["Hang", "Thinking", "Now"]

        await one.send("start", session="s", message="Hang", detach=True)
        await one.until("delta")
        await two.send("resume", session="s")
        await two.until("delta")
        await two.send("cancel", session="s")
        assert (await two.last())["outcome"] == "cancelled"
        async with web(url) as http:
            assert 'turnward_turns_total{outcome="cancelled"} 2.0' in (await http.get("/metrics")).text

        await one.send("start", "doomed", session="s", message="Hang", detach=True)
        await one.until("delta")
        await two.send("resume", "doomed", session="s")
        await two.until("delta")
        os.kill(first, signal.SIGKILL)
        assert (await two.last())["error"]["code"] == "node_lost"
        assert len(set(workers_of(child)) - {first}) == 2

        await two.send("start", message="Hang")
        await two.until("delta")
        child.terminate()
        assert (await two.last())["error"]["code"] == "shutdown"
        assert (await child.wait(), upstream.open) == (0, 0)


@pytest.mark.slow
async def test_a_crowd_is_paced_and_loses_nothing_and_a_late_gateway_refuses_newcomers():
    text = " ".join(f"{number**3:x}." for number in range(150))
    upstream = ScriptedUpstream(Reply(text, delay=0.01))
    async with (
        asking(upstream) as ask,
        turnward.connect(ask.door.url) as client,
        trio.open_nursery() as nursery,
    ):

        async def follow():
            async with client.turn("Count") as turn:
                assert "".join([getattr(event, "text", "") async for event in turn][:-1]) == text

        for _ in range(30):
            nursery.start_soon(follow)

    async with asking(ScriptedUpstream()) as ask:
        ask.door.node.upstream.pacer._round_took = 3
        refused = await ask("chat")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "6")
        assert (await ask.http.get("/api/health")).json()["status"] == "degraded"


async def test_with_few_descriptors_the_refusal_names_them():
    upstream = ScriptedUpstream(HANG)
    statuses = []
    async with upstream.serve() as base_url:
        command = ["sh", "-c", f"ulimit -n 200; exec {TURNWARD} serve --port 0"]
        child = await trio.lowlevel.open_process(
            command, stdout=subprocess.PIPE, env=os.environ | model_env(base_url)
        )
        url = (await child.stdout.receive_some()).decode().split()[-1]

        async def ask():
            async with (
                web(url) as http,
                http.stream(
                    "POST", "/v1/chat/completions", json={"messages": ASK, "stream": True}
                ) as response,
            ):
                statuses.append(response.status_code)
                if response.is_success:
                    await trio.sleep_forever()
                assert b"ulimit -n" in await response.aread()

        async def all_answered():
            return len(statuses) == 150

        try:
            async with trio.open_nursery() as nursery:
                for _ in range(150):
                    nursery.start_soon(ask)
                await eventually(all_answered)
                nursery.cancel_scope.cancel()
        finally:
            child.kill()
            await child.wait()
            await child.stdout.aclose()
    assert set(statuses) == {200, 503}


async def test_a_message_of_too_many_values_is_refused_but_not_a_text_of_as_many_commas():
    async with gateway(ScriptedUpstream()) as door, socket(door.url) as client:
        await client.start(params={"x": [[]] * 500_000})
        assert (await client.last())["code"] == "too_large"
        await client.start(messages=[{"role": "user", "content": '[\\",{' * 500_000}], dry_run=True)
        assert (await client.last())["outcome"] == "completed"


@pytest.mark.parametrize("binary", [False, True])
def test_values_are_counted_whatever_is_between_them(monkeypatch, binary):
    monkeypatch.setattr(codec, "MAX_VALUES", 40)
    rng = random.Random(0)
    encode = msgspec.msgpack.encode if binary else lambda value: json.dumps(value).encode()
    odd = [1.5, -200, 2**40, None, "", '\\",[', "\\", "ܐ,{" * 20, "," * 70_000]
    for _ in range(100):
        codec.require_few_values(encode(rng.choices(odd, k=35)), binary=binary)
        with pytest.raises(turnward.TurnwardError, match="over"):
            codec.require_few_values(encode([*rng.choices(odd, k=9), rng.choices(odd, k=45)]), binary=binary)


async def test_a_huge_round_robin_is_counted_when_dry_and_otherwise_refused():
    options = {"strategy": "round_robin", "n_evaluations": 16, "criteria": [f"c{n}" for n in range(16)]}
    async with scripted() as (rt, upstream):
        verdict = await rt.select("?", [*map(str, range(64))], dry_run=True, **options)
        assert verdict.calls == verdict.usage.calls == 516_096
        with pytest.raises(turnward.TurnwardError, match="516096 judgements"):
            await rt.select("?", [*map(str, range(64))], **options)
    assert upstream.requests == []
