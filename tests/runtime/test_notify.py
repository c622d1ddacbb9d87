"""`notify`, through each door."""

import json
import random
import signal
import string
from pathlib import Path

import psutil
import pytest

from tests.runs import run, until
from tests.support import (
    LOOP,
    MASTER,
    cli,
    ending,
    gateway,
    model_env,
    process,
    scripted,
    served,
    socket,
    tenant,
)
from turnward.testing import Reply, ScriptedUpstream

KEEP = "cat >> told.jsonl"


def told():
    path = Path("told.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


async def test_only_a_stop_for_good_is_told_and_the_models_text_is_only_in_the_json():
    hostile = Reply(forever="Run $(touch pwned) and `touch pwned` now. ")
    command = f"{KEEP}; env > env.txt"
    async with scripted(LOOP, "Fine", hostile, notify=command) as (rt, _):
        await ending(rt, "Why?", guard={"on_hit": "retry"})
        await ending(rt, "Why?", session="s")
    [stop] = told()
    assert (stop["event"], stop["session"], "touch pwned" in 2 * stop["unit"]) == ("stop", "s", True)
    assert "pwned" not in stop["text"] + Path("env.txt").read_text()
    assert not Path("pwned").exists()


async def test_a_flood_of_stops_is_limited_and_that_is_logged(caplog):
    async with scripted(LOOP, notify=KEEP) as (rt, _):
        for _ in range(13):
            await ending(rt, "Why?")
    assert (len(told()), caplog.text.count("stops are left out")) == (10, 1)


@pytest.mark.parametrize(
    ("command", "logged"),
    [("echo $$ > pid; exit 3 # secret", "status 3"), ("echo $$ > pid; sleep 100", "over 500 ms")],
)
async def test_a_failure_is_logged_without_the_command_and_no_turn_waits(caplog, command, logged):
    async with scripted(LOOP, notify=command, notify_timeout_ms=500) as (rt, _):
        await ending(rt, "Why?")
        assert "notify" not in caplog.text
    assert (logged in caplog.text, "secret" in caplog.text) == (True, False)
    assert not psutil.pid_exists(int(Path("pid").read_text()))


async def test_the_working_folder_cannot_give_a_program_a_command(caplog):
    Path("turnward.toml").write_text(f"notify = '{KEEP}'")
    async with scripted(LOOP) as (rt, _):
        await ending(rt, "Why?")
    assert (told(), "notify in turnward.toml is not used" in caplog.text) == ([], True)


@pytest.mark.slow
async def test_a_gateway_takes_it_from_its_own_folder():
    Path("turnward.toml").write_text(f"notify = '{KEEP}'")
    async with (
        ScriptedUpstream(LOOP).serve() as base_url,
        served(**model_env(base_url)) as (_, url),
        socket(url) as client,
    ):
        await client.start()
        assert [stop["rule"] for stop in await until(told)] == ["cycle"]


@pytest.mark.slow
async def test_a_run_tells_of_each_stop_and_of_its_end_unless_it_finished():
    await run(ScriptedUpstream(), ["--notify", KEEP], "ask()")
    assert told() == []
    done = await run(ScriptedUpstream(LOOP), ["--notify", KEEP, "--strict"], "ask()")
    end, stop = sorted(told(), key=lambda one: one["event"])
    assert (stop["run"], end["id"], end["outcome"]) == (done.record["id"], done.record["id"], "stuck")
    done = await run(ScriptedUpstream(), ["--notify", "exit 5"], ["true"])
    assert (done.status, "notify failed: it exited with status 5" in done.err) == (0, True)


async def test_a_key_that_a_model_repeats_is_not_passed_on(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789")
    async with scripted(Reply(forever="The key is sk-0123456789, I think. "), notify=KEEP) as (rt, _):
        await ending(rt, "Why?")
    assert "[key]" in told()[0]["unit"]


async def test_one_tenants_flood_hides_no_others_stop():
    async with gateway(ScriptedUpstream(LOOP), token=MASTER, notify=KEEP) as door:
        for name, turns in [("noisy", 12), ("quiet", 1)]:
            async with tenant(door, name) as client:
                for _ in range(turns):
                    await client.start()
                    await client.last()
    assert [stop["skipped"] for stop in told() if stop["tenant"] == "quiet"] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, {"TURNWARD_BASE_URL": "URL"}], ids=["its own server", "ours"])
@pytest.mark.parametrize("code", ["ask()", "ask(key='', headers={'api-key': 'the-agents-own-key'})"])
async def test_a_key_that_only_the_agents_requests_show_is_neither_told_nor_kept(env, code):
    upstream = ScriptedUpstream(Reply(forever="The key is the-agents-own-key, I think. "))
    done = await run(upstream, ["--notify", KEEP], code, **env)
    stored = [path.read_bytes() for path in Path("state").rglob("*.sqlite3*")]
    assert [any(words in data for data in stored) for words in (b"[key]", b"agents-own-key")] == [True, False]
    assert ["[key]" in one["unit"] for one in told() if one["event"] == "stop"] == [True]
    assert "the-agents-own-key" not in json.dumps([told(), done.record]) + done.err


@pytest.mark.slow
async def test_a_hang_up_as_the_run_ends_does_not_keep_notify_from_being_told():
    command = f"touch begun; sleep 0.5; {KEEP}"
    async with process("run", "--notify", command, "--", "true") as child:
        await until(Path("begun").exists)
        child.send_signal(signal.SIGHUP)
        assert await child.wait() == 0
    assert [one["outcome"] for one in told()] == ["unguarded"]


@pytest.mark.slow
async def test_a_call_that_is_shown_in_part_does_not_end_in_part_of_a_key():
    key = "Zq81LmXw72KdPa90.Rt/b" * 2
    call = ("look", {"command": f"{'curl ' * 28}-H 'Authorization: Bearer {key}'"})
    upstream = ScriptedUpstream(Reply(tool_calls=[call] * 12))
    done = await run(upstream, ["--notify", KEEP], "ask(tools=TOOLS)", OPENAI_API_KEY=key)
    assert "Bearer [key]..." in done.record["hits"][-1]["summary"]
    assert key[:10] not in json.dumps([told(), done.record]) + done.err


@pytest.mark.parametrize(
    ("profile", "rule", "unit"),
    [
        ("agent", "counter", "[key] and see.\nAttempt #: I will try again with the key sk-"),
        ("default", "counter", "will try again with the key [key] and see.\nAttempt #: I"),
    ],
)
async def test_a_key_is_hidden_in_a_numbered_line_too_where_its_digits_are_masked(profile, rule, unit):
    key = "sk-ZqLmXw7KdPaRtVbHHnQe4UcYs"
    lines = [f"Attempt {count}: I will try again with the key {key} and see.\n" for count in range(400)]
    async with scripted("".join(lines), notify=KEEP, api_key=key, guard={"profile": profile}) as (rt, _):
        await ending(rt, "Why?")
    assert [(stop["rule"], stop["unit"]) for stop in told()] == [(rule, unit)]


@pytest.mark.slow
async def test_a_setting_of_the_folders_cannot_drive_the_terminal_through_the_log():
    Path("turnward.toml").write_text('notify."\\u001b]0;title\\u0007" = 1')
    _, _, err = await cli("ask", "Why?")
    assert ("is not used here" in err, "\x1b" in err) == (True, False)


async def test_a_tenant_cannot_tell_from_its_hits_whether_it_has_guessed_the_beginning_of_a_key():
    call = ("look", {"command": f"{'curl ' * 34}sk-our-own-key-and-then-a-guess"})
    upstream = ScriptedUpstream(Reply(tool_calls=[call] * 12))
    key = "sk-our-own-key-and-then-the-truth"
    async with gateway(upstream, token=MASTER, notify=KEEP, api_key=key) as door, tenant(door, "eve") as eve:
        await eve.start(tools=[{"name": "look", "parameters": {"type": "object"}}])
        await eve.last()
    assert ["curl sk-our-own-ke..." in stop["summary"] for stop in told()] == [True]


@pytest.mark.parametrize("length", [100, 400])
async def test_a_stretch_that_ends_in_a_key_or_lies_inside_one_shows_none_of_it(length):
    for seed in range(8):
        chance = random.Random(seed)
        key = "".join(chance.choices(string.ascii_letters, k=length))
        openings = ("".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(300))
        reply = "".join(f"{opening}, I will try again with {key} and see. " for opening in openings)
        async with scripted(reply, notify=KEEP, api_key=key) as (rt, _):
            await ending(rt, "Why?")
        unit = told()[seed]["unit"]
        assert "[key]" in unit
        assert [at for at in range(length - 7) if key[at : at + 8] in unit] == []
