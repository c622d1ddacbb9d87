import json
import signal
import subprocess

import httpx
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.support import HANG, LOOP, chunk, gateway, model_env, served, socket, sse, tcp, web
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.gateway.server import open_gateway
from turnward.runtime.settings import sources
from turnward.testing import Reply, ScriptedUpstream

SHORT_LOOP = Reply("I should check the file again. " * 8)


async def outcome(ws, **fields):
    await ws.start(**fields)
    return (await ws.last())["outcome"]


async def test_a_config_patch_is_in_force_at_once_and_null_takes_it_back():
    async with gateway(ScriptedUpstream(SHORT_LOOP)) as door, web(door.url) as http, socket(door.url) as ws:
        await http.post("/api/config", json={"guard": {"cancel": False}})
        assert await outcome(ws) == "completed"
        await http.patch("/api/config", json={"guard.cancel": None})
        assert await outcome(ws) == "guarded"
        assert [hit["cancelled"] for hit in (await http.get("/api/hits")).json()["hits"]] == [False, True]
        await http.post("/api/config", json={"guard": {"repeats": 9, "sound": False}, "auto_verify": True})
        await http.post("/api/config", json={"guard": None})
        assert (await http.get("/api/state")).json()["changed"] == {"auto_verify": True}


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        ({"auto_verify": True, "guard": {"repeats": 1}}, "repeats"),
        ({"guard": {"repeets": 4}}, "repeets"),
        ({"guard": {"repeets": None}}, "repeets"),
        ({"limits": {"turns": 1}}, "limits.turns"),
        ({"verify": {"criteria": "./mine.md"}}, "mine.md"),
        ([], "object"),
    ],
)
async def test_a_bad_patch_names_its_fault_and_changes_nothing(patch, named):
    async with gateway(ScriptedUpstream()) as door, web(door.url) as http:
        refused = await http.post("/api/config", json=patch)
        assert (refused.status_code, named in refused.json()["error"]["message"]) == (400, True)
        assert (await http.get("/api/state")).json()["changed"] == {}


@pytest.mark.parametrize(("scope", "chosen"), [("all", False), ("selected", True)])
async def test_a_sessions_own_choice_wins_over_the_scope(scope, chosen):
    async with (
        gateway(ScriptedUpstream(SHORT_LOOP), guard={"scope_default": scope}) as door,
        web(door.url) as http,
        socket(door.url) as ws,
    ):
        await http.post("/api/monitor", json={"session": "mine", "watched": chosen})
        cut = [await outcome(ws, session=name) == "guarded" for name in ("mine", "other")]
    assert cut == [chosen, not chosen]


@pytest.mark.parametrize(
    ("settings", "route", "change"),
    [
        ({"scope_default": "selected"}, "monitor", {"session": "s", "watched": True}),
        ({"enabled": False}, "config", {"guard": {"enabled": True}}),
    ],
)
async def test_watching_a_session_cuts_the_loop_it_is_already_in(settings, route, change):
    unit = "I should check the file again. "
    upstream = ScriptedUpstream(Reply(forever=unit, delay=0.001))
    async with gateway(upstream, guard=settings) as door, web(door.url) as http, socket(door.url) as ws:
        await ws.start(session="s")
        unwatched = ""
        while len(unwatched) < 10 * len(unit):
            unwatched += (await ws.last("delta"))["text"]
        await http.post(f"/api/{route}", json=change)
        with trio.fail_after(20):
            ended = await ws.last()
    assert (ended["outcome"], ended["hit"]["offset"]) == ("guarded", len(ended["text"]))
    assert len(unwatched) < ended["loop_start"] < len(ended["text"])


@pytest.mark.parametrize(("own", "expected"), [({}, "completed"), ({"enabled": True}, "guarded")])
async def test_pausing_spares_a_running_stream_unless_its_turn_asked_for_the_guard(own, expected):
    paused = trio.Event()

    class Held(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield sse(chunk(content="Well. "))[0]
            await paused.wait()
            yield b"".join(sse(chunk(content="Once more. " * 20), chunk("stop"), b"[DONE]"))

    transport = httpx.MockTransport(lambda request: httpx.Response(200, stream=Held()))
    settings = sources.load({"base_url": "http://model.invalid/v1", "model": "m"}).settings
    async with (
        open_node(settings, transport) as engine,
        open_gateway(engine, "127.0.0.1", 0) as door,
        web(door.url) as http,
        socket(door.url) as ws,
    ):
        await ws.start(session="s", guard=own)
        await ws.until("delta")
        await http.post("/api/monitor", json={"session": "s", "watched": False})
        paused.set()
        assert (await ws.last())["outcome"] == expected


async def test_muting_the_alarm_does_not_move_the_hit_of_a_running_stream():
    upstream = ScriptedUpstream(Reply(forever="I should check the file again. ", delay=0.001))
    async with gateway(upstream) as door, socket(door.url) as ws:
        await ws.start("undisturbed")
        expected = (await ws.last())["hit"]["offset"]
        await ws.start("muted")
        await ws.until("delta")
        door.node.admin.configure({"guard": {"sound": False, "alarm": False}})
        assert (await ws.last())["hit"]["offset"] == expected


async def test_state_shows_live_readings_and_a_turn_can_be_stopped_from_there():
    async with gateway(ScriptedUpstream(HANG)) as door, web(door.url) as http, socket(door.url) as ws:
        async with await tcp(door.url) as events:
            await events.send_all(b"GET /api/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await ws.start(session="s")
            async for _ in events:
                sessions = (await http.get("/api/state")).json()["sessions"]
                if sessions and sessions[0]["readings"]:
                    break
            await http.post("/api/cancel", json={"session": "s", "turn": "t"})
        assert (sessions[0]["running"], sessions[0]["readings"]["answer"]["chars"] > 0) == (["t"], True)
        assert (await ws.last())["outcome"] == "cancelled"


async def test_retention_drops_acknowledged_hits_first():
    async with (
        gateway(ScriptedUpstream(LOOP), limits={"hits": 3}) as door,
        web(door.url) as http,
        socket(door.url) as ws,
    ):

        async def hits():
            return (await http.get("/api/state")).json()["hits"]

        for name in "abc":
            await outcome(ws, turn=name)
        await http.post("/api/hits/acknowledge", json={"ids": [(await hits())[1]["id"]]})
        await outcome(ws, turn="d")
        assert [hit["turn"] for hit in await hits()] == ["a", "c", "d"]
        assert ((await http.post("/api/hits/clear")).json()["cleared"], await hits()) == (3, [])


async def test_metrics():
    async with (
        gateway(ScriptedUpstream(LOOP, "a", "b")) as door,
        web(door.url) as http,
        socket(door.url) as ws,
    ):
        await outcome(ws)
        await outcome(ws, verify={"n": 2})
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    value = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert value["turnward_turns_total", "guarded"] == value["turnward_turns_total", "completed"] == 1
    assert value["turnward_hits_total", "cycle"] == value["turnward_cancel_latency_seconds_count",] == 1
    assert value["turnward_time_to_first_token_seconds_count",] == 2
    assert value["turnward_tokens_total", "output", "verifier"] > 0


async def test_logs_are_json_and_hold_no_prompt_answer_or_key():
    upstream = ScriptedUpstream(LOOP, Reply('{"error":"PRIVATE is not allowed"}', status=400))
    async with (
        upstream.serve() as base_url,
        served(stderr=subprocess.PIPE, TURNWARD_API_KEY="PRIVATE-key", **model_env(base_url)) as (child, url),
    ):
        async with socket(url) as ws:
            for _ in range(2):
                await outcome(ws, turn="line\nbreak", messages=[{"role": "user", "content": "PRIVATE"}])
        child.send_signal(signal.SIGTERM)
        logs = b"".join([part async for part in child.stderr]).decode()
    assert sorted(json.loads(line)["detail"] for line in logs.splitlines()) == ["cycle", "failed", "guarded"]
    assert "PRIVATE" not in logs and "check the file" not in logs
