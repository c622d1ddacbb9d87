"""Two gateway processes and a real Valkey or Redis."""

import signal
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import coredis
import pytest

from tests.service import REFUND, calls_then_echoes
from tests.support import HANG, LOOP, broker, eventually, model_env, served, socket, web
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service


@asynccontextmanager
async def cluster(upstream):
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(broker())
        env = model_env(await stack.enter_async_context(upstream.serve()))
        nodes = []
        for _ in range(2):
            child, url = await stack.enter_async_context(served(TURNWARD_BROKER_URL=server.url, **env))
            http = await stack.enter_async_context(web(url))
            ws = await stack.enter_async_context(socket(url))
            nodes.append(SimpleNamespace(process=child, url=url, http=http, ws=ws))
        yield server, *nodes


async def sees(node, condition, path="/api/state"):
    async def probe():
        found = (await node.http.get(path)).json()
        return condition(found) and found

    return await eventually(probe)


async def test_nodes_share_hits_acknowledgements_settings_sessions_and_cancels():
    upstream = ScriptedUpstream(LOOP, HANG)
    async with cluster(upstream) as (broker, a, b):
        await a.ws.start()
        await a.ws.last()
        await sees(b, lambda state: state["hits"])
        await b.http.post("/api/hits/acknowledge")
        await b.http.post("/api/config", json={"guard": {"repeats": 9}})
        await sees(
            a, lambda state: state["hits"][0]["acknowledged"] and state["changed"] == {"guard.repeats": 9}
        )
        await a.ws.start(session="s", detach=True)
        await sees(b, lambda state: ["t"] in [session["running"] for session in state["sessions"]])
        await b.ws.send("cancel", session="s")
        assert (await a.ws.last())["outcome"] == "cancelled"
        await upstream.until(lambda: not upstream.open)
        async with coredis.Redis.from_url(broker.url, decode_components=True) as redis:
            lives = {key: await redis.ttl(key) for key in await redis.keys("*")}
    assert lives and all(key.startswith(b"turnward:") and ttl > 0 for key, ttl in lives.items())


async def test_a_turn_resumed_on_another_node_has_no_gap_even_across_a_broker_restart():
    text = " ".join(map(str, range(300)))
    upstream = ScriptedUpstream(Reply(text, tool_calls=[("f", {})], delay=0.005), "Done.")
    async with cluster(upstream) as (broker, a, b):
        async with socket(a.url) as ws:
            await ws.start(session="s", detach=True, guard=False, tools=[{"name": "f"}])
            events = await ws.until("delta")
        await b.ws.send("resume", session="s", after=events[-1]["seq"])
        events += await b.ws.until("delta")
        await broker.kill()
        await broker.start()
        events += await b.ws.until("tool_call", "error", "ended")
        await b.ws.send("tool_result", session="s", id=events[-1]["id"], content=2**70)
        events += await b.ws.until("ended", "error")
        await b.ws.send("resume", session="s", after=events[-2]["seq"])
        assert await b.ws.last() == events[-1]
        await b.ws.send("resume", "never", session="s")
        assert (await b.ws.last())["code"] == "cannot_resume"
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert "".join(event["text"] for event in events if event.get("stream") == "answer") == text + "Done."
    assert upstream.requests[1].body["messages"][-1]["content"] == str(2**70)


async def test_resuming_a_dead_nodes_turn_gets_an_ended_that_says_so():
    async with cluster(ScriptedUpstream(HANG)) as (_, a, b):
        await a.ws.start(session="s", detach=True)
        seen = (await a.ws.last("delta"))["seq"]
        await sees(b, lambda state: state["sessions"])
        a.process.kill()
        await b.ws.send("resume", session="s", after=seen)
        ended = await b.ws.last()
    assert (ended["outcome"], ended["error"]["code"], ended["seq"]) == ("failed", "node_lost", seen + 1)


async def test_with_the_broker_down_turns_go_on_guarded_and_hits_and_cancels_arrive_later():
    async with cluster(ScriptedUpstream(LOOP, LOOP, HANG)) as (broker, a, b):
        await a.ws.start("before")
        await a.ws.last()
        await sees(b, lambda state: state["hits"])
        await broker.kill()
        await sees(a, lambda health: health == {"status": "degraded", "broker": "down"}, "/api/health")
        await a.ws.start("meanwhile")
        assert (await a.ws.last())["outcome"] == "guarded"
        await a.ws.start(session="s")
        await a.ws.until("delta")
        await b.ws.send("cancel", session="s")
        await broker.start()
        assert (await a.ws.last())["outcome"] == "cancelled"
        await sees(b, lambda state: [hit["turn"] for hit in state["hits"]] == ["before", "meanwhile"])
        await sees(a, lambda health: health["status"] == "ok", "/api/health")


async def test_a_call_whose_node_cannot_be_asked_is_not_said_to_be_unknown():
    async with cluster(ScriptedUpstream(calls_then_echoes())) as (broker, a, b):
        await a.ws.start("t", session="s", tools=[REFUND])
        call = {"turn": "t", "session": "s", "id": (await a.ws.until("tool_call"))[-1]["id"]}
        await broker.kill()
        refused = await b.http.post("/api/calls/claim", json=call)
        assert refused.json()["error"]["code"] == "busy"
        assert (await a.http.post("/api/calls/claim", json=call)).json()["name"] == "refund"


async def test_a_frozen_broker_is_found_out_and_many_dropped_resumes_do_not_wedge_the_client():
    async with cluster(ScriptedUpstream(HANG)) as (broker, a, b):
        await a.ws.start(session="s", detach=True)
        broker.process.send_signal(signal.SIGSTOP)
        await sees(b, lambda health: health["broker"] == "down", "/api/health")
        broker.process.send_signal(signal.SIGCONT)
        for _ in range(80):
            async with socket(b.url) as ws:
                await ws.send("resume", session="s")
                await ws.until("started")
        await b.ws.send("resume", session="s")
        await b.ws.send("cancel", session="s")
        assert (await b.ws.last())["outcome"] == "cancelled"


async def test_a_broker_that_comes_back_from_an_old_snapshot_rolls_nothing_back():
    async def loop_and_set(name, repeats):
        await a.ws.start(name)
        await a.ws.last()
        await a.http.post("/api/config", json={"guard": {"repeats": repeats}})
        await sees(b, lambda state: state["settings"]["guard"]["repeats"] == repeats)

    async with cluster(ScriptedUpstream(LOOP)) as (broker, a, b):
        await loop_and_set("saved", 7)
        async with coredis.Redis.from_url(broker.url, decode_components=True) as redis:
            await redis.save()
        await a.http.post("/api/hits/acknowledge")
        await loop_and_set("unsaved", 9)
        await broker.kill()
        await broker.start()
        await b.ws.start("after")
        state = await sees(a, lambda state: state["hits"][-1]["turn"] == "after")
    assert [hit["acknowledged"] for hit in state["hits"]] == [True, False, False]
    assert state["settings"]["guard"]["repeats"] == 9
