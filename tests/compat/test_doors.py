"""The flags, WebSocket messages and HTTP routes of release 21bd458. Never loosen these."""

import json
from pathlib import Path

import pytest

import turnward
from tests.support import ASK, HANG, LOOP, cli, model_env, served, socket, web
from turnward.testing import Reply, ScriptedUpstream

SETTINGS = "--base-url --model --local --set --config"
FLAGS = {
    "ask": f"-n --criteria --strategy --preset --json {SETTINGS}",
    "serve": f"--host --port --log-level {SETTINGS}",
    "scan": "--profile --stream --jsonl --set --config",
    "select": f"--jsonl --jobs --dry-run {SETTINGS}",
    "compare": f"--jsonl --jobs --dry-run {SETTINGS}",
    "track": f"--jsonl --jobs --dry-run --online {SETTINGS}",
    "criteria": "--json",
    "doctor": f"--all {SETTINGS}",
    "mcp": SETTINGS,
}
RELEASED = json.loads(Path(__file__).with_name("released.json").read_bytes())


@pytest.mark.parametrize("command", FLAGS)
async def test_every_flag_is_there(command):
    words = (await cli(command, "--help"))[1].replace("[", " ").replace("]", " ").split()
    assert set(FLAGS[command].split()) <= set(words)


async def test_the_commands_print_what_they_did():
    async with ScriptedUpstream("Mercury").serve() as url:
        flags = ("--base-url", url, "--model", "m", "-n", "2", "--strategy", "score")
        assert await cli("ask", "Which?", *flags) == (0, "Mercury\n", "")
        row = '{"id": 7, "problem": "?", "candidates": ["a"]}'
        code, out, _ = await cli("select", "--jsonl", stdin=row, **model_env(url))
    assert (code, json.loads(out)["id"], json.loads(out)["best"]) == (0, 7, "a")
    code, out, _ = await cli("scan", "--jsonl", stdin=json.dumps({"id": 1, "text": "Let me check. " * 9}))
    hit = {"rule": "cycle", "unit": "Let me check. ", "repeats": 5, "offset": 70, "start": 14}
    assert (code, json.loads(out)["id"], hit.items() <= json.loads(out)["hit"].items()) == (0, 1, True)


async def test_no_message_lost_a_field_and_no_command_needs_a_new_one():
    definitions = json.loads((await cli("schema"))[1])["$defs"]
    for name, released in RELEASED["messages"].items():
        assert set(released["properties"]) <= set(definitions[name]["properties"]), name
        assert set(definitions[name].get("required", [])) == set(released["required"]), name


async def test_every_setting_is_still_accepted():
    async with turnward.open_runtime(transport=ScriptedUpstream("ok"), **RELEASED["settings"]) as rt:
        assert (await rt.verify("Why?")).best == "ok"


async def test_a_websocket_client_and_an_operator():
    upstream = ScriptedUpstream(LOOP, Reply(tool_calls=[("look", {})]), "Seen", HANG, "Fine", LOOP)
    async with (
        upstream.serve() as base_url,
        served(TURNWARD_TOKEN="t0ken", **model_env(base_url)) as (_, url),
        web(url, headers={"authorization": "Bearer t0ken"}) as http,
        socket(url, subprotocols=["turnward.v1.json", "turnward.token.t0ken"]) as ws,
    ):
        await ws.start(session="s")
        started, *_, hit, ended = await ws.until("ended")
        assert started == {"type": "started", "turn": "t", "seq": 0, "session": "s"}
        assert (hit["type"], ended["outcome"], len(ended["text"])) == ("hit", "guarded", hit["offset"])
        await ws.start(tools=[{"name": "look"}])
        await ws.send("tool_result", id=(await ws.last("tool_call"))["id"], content="sky")
        assert (await ws.last())["text"] == "Seen"
        await ws.start("long", session="s", detach=True)
        await ws.until("delta")
        await http.post("/api/cancel", json={"session": "s", "turn": "long"})
        ended = await ws.last()
        await ws.send("resume", "long", session="s", after=ended["seq"] - 1)
        assert (ended["outcome"], await ws.last()) == ("cancelled", ended)
        await ws.send("start", colour=1)
        assert (await ws.last())["code"] == "bad_message"

        for finish, outcome in [("stop", "completed"), ("length", "guarded")]:
            reply = (await http.post("/v1/chat/completions", json={"model": "m", "messages": ASK})).json()
            assert (reply["choices"][0]["finish_reason"], reply["turnward"]["outcome"]) == (finish, outcome)
        assert (await http.get("/v1/models")).json()["data"][0]["id"] == "scripted"
        assert (await http.get("/api/health")).json() == {"status": "ok", "sqlite": "ok"}
        changed = await http.patch("/api/config", json={"guard": {"repeats": 8}})
        assert changed.json()["settings"]["guard"]["repeats"] == 8
        assert (await http.post("/api/monitor", json={"session": "s", "watched": False})).is_success
        state = (await http.get("/api/state")).json()
        assert {"settings", "changed", "sessions", "hits", "problems"} <= state.keys()
        first, second = (await http.get("/api/hits")).json()["hits"]
        assert (first["session"], first["time"] <= second["time"]) == ("s", True)
        seen = await http.post("/api/hits/acknowledge", json={"ids": [first["id"]]})
        assert (seen.json()["acknowledged"], (await http.post("/api/hits/clear")).json()["cleared"]) == (1, 2)
        assert 'turnward_turns_total{outcome="guarded"} 2' in (await http.get("/metrics")).text
        assert (await http.post("/login", data={"token": "t0ken"})).status_code == 303
        async with http.stream("GET", "/api/events") as events:
            assert events.headers["content-type"] == "text/event-stream"
