import resource
import sqlite3
import sys
from contextlib import closing

import pytest
import trio

from tests.support import LOOP, eventually, gateway, model_env, run, scripted, served, socket, web
from turnward.actors.guard.actor import StreamGuard
from turnward.protocol.actor_messages import ListSessions
from turnward.testing import ScriptedUpstream

FILE = "turnward.sqlite3"


async def loop_once(url, **fields):
    async with socket(url) as ws:
        await ws.start(**fields)
        assert (await ws.last())["outcome"] == "guarded"


async def test_hits_acknowledgements_monitoring_and_settings_survive_kill_9(tmp_path):
    async with ScriptedUpstream(LOOP).serve() as base_url:
        env = {**model_env(base_url), "TURNWARD_HOME": str(tmp_path / "home")}
        async with served(**env) as (_, url), web(url) as http:
            await loop_once(url, turn="seen")
            await http.post("/api/hits/acknowledge")
            await loop_once(url, turn="unseen")
            await http.post("/api/monitor", json={"session": "paused", "watched": False})
            await http.post("/api/config", json={"auto_verify": True, "guard": {"phrases": ["等等"]}})
        async with served("--set", "auto_verify=false", **env) as (_, url), web(url) as http:
            state = (await http.get("/api/state")).json()
    assert [(hit["turn"], hit["acknowledged"]) for hit in state["hits"]] == [
        ("seen", True),
        ("unseen", False),
    ]
    assert (state["settings"]["auto_verify"], state["settings"]["guard"]["phrases"]) == (True, ["等等"])
    assert {"session": "paused", "watched": False, "readings": {}, "running": []} in state["sessions"]


async def test_the_embedded_runtime_writes_nothing_unless_given_a_home(tmp_path):
    async with scripted(LOOP) as (rt, _):
        await run(rt)
    assert not list(tmp_path.iterdir())
    for earlier in range(2):
        async with scripted(LOOP, home=tmp_path) as (rt, _):
            assert len(await rt.hits()) == earlier
            await run(rt)


async def test_a_damaged_file_is_reported_and_kept_and_turns_go_on(tmp_path):
    (tmp_path / FILE).write_bytes(b"not a database" * 100)
    async with gateway(ScriptedUpstream(LOOP), home=tmp_path) as door, web(door.url) as http:
        await loop_once(door.url)
        assert (await http.get("/api/health")).json()["status"] == "degraded"
        assert "damaged" in str((await http.get("/api/state")).json()["problems"])
    [kept] = tmp_path.glob("*.damaged-*")
    assert kept.read_bytes() == b"not a database" * 100
    async with scripted(home=tmp_path) as (rt, _):
        assert len(await rt.hits()) == 1


async def test_a_newer_format_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE)) as db:
        db.execute("PRAGMA user_version = 99")
    before = (tmp_path / FILE).read_bytes()
    async with gateway(ScriptedUpstream(LOOP), home=tmp_path) as door, web(door.url) as http:
        await loop_once(door.url)
        assert "format 99" in str((await http.get("/api/state")).json()["problems"])
    assert (tmp_path / FILE).read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_a_full_disk_is_reported_and_what_waited_is_written_when_there_is_room(tmp_path):
    async with (
        ScriptedUpstream(LOOP).serve() as base_url,
        served(TURNWARD_HOME=str(tmp_path), **model_env(base_url)) as (child, url),
        web(url) as http,
    ):

        async def health_is(status):
            return (await http.get("/api/health")).json()["status"] == status

        roomy = resource.prlimit(child.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (1, roomy[1]))
        await loop_once(url)
        await eventually(lambda: health_is("degraded"))
        await loop_once(url)
        resource.prlimit(child.pid, resource.RLIMIT_FSIZE, roomy)
        await eventually(lambda: health_is("ok"))
    async with scripted(home=tmp_path) as (rt, _):
        assert len(await rt.hits()) == 2


async def test_a_crash_while_announcing_sessions_is_logged_and_turns_go_on(tmp_path, monkeypatch, caplog):
    handle = StreamGuard.handle
    asked = []

    def crash_once(self, call, *rest):
        if isinstance(call, ListSessions):
            asked.append(call)
            if len(asked) == 1:
                raise RuntimeError("a bug")
        return handle(self, call, *rest)

    monkeypatch.setattr(StreamGuard, "handle", crash_once)
    async with scripted("fine", home=tmp_path) as (rt, _):
        while len(asked) < 2:
            await trio.sleep(0.05)
        assert (await run(rt))[-1].outcome == "completed"
    assert "crash" in caplog.text
