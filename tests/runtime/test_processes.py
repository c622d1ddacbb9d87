"""Every child process ends with its turn, whatever it does and whatever becomes of turnward."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import turnward
from tests.rig import (
    FINISH,
    HEAD,
    LAST,
    delta,
    kill_all,
    says,
    send,
    soon,
    until,
)
from tests.support import (
    ASK,
    MASTER,
    eventually,
    gateway,
    mint,
    scripted,
    tenant,
)
from turnward.runtime.processes import tree
from turnward.testing import ScriptedUpstream


@pytest.fixture
def check(tmp_path):
    """A check that notes its pid and hangs, and a function that lists those still running."""
    (script := tmp_path / "check.sh").write_text(f"echo $$ >> {tmp_path}/pids; exec sleep 60")
    (tmp_path / "pids").touch()

    def running():
        found = []
        for pid in (tmp_path / "pids").read_text().split():
            with suppress(psutil.Error):
                process = psutil.Process(int(pid))
                found += [process] * (process.name() in ("sleep", "sh") and process.status() != "zombie")
        return found

    yield f"sh {script}", running
    kill_all(running())


def start_checking(ws, running):
    send(ws, "start", message="hi", verify={"n": 1, "checks": ["c"]})
    soon(running)


ESCAPES = [
    "timeout 60 {} | tail",
    "setsid {} & sleep 60",
    "(setsid sh -c '{} &' &); sleep 60",
    "trap '' TERM; {}",
]


@pytest.mark.parametrize("escape", ESCAPES)
async def test_a_cancel_ends_all_that_a_check_started_before_its_ended(check, escape):
    command, running = check

    async def started():
        return running()

    async with scripted(checks={"c": escape.format(command)}) as (rt, _):
        async with rt.turn("Why?", verify={"n": 1, "checks": ["c"]}):
            await eventually(started)
        assert not running()


@pytest.mark.parametrize(("rest", "passed"), [("true", True), ("sleep 60", False)])
async def test_a_check_that_exits_or_times_out_leaves_no_daemon(check, rest, passed):
    command, running = check
    checks = {"c": f"setsid {command} & until [ -s pids ]; do sleep 0.01; done; {rest}"}
    async with scripted(checks=checks, check_timeout_ms=60_000 if passed else 1_000) as (rt, _):
        assert (await rt.verify("Why?", 1, checks=["c"])).passed == [passed]
        assert (bool(Path("pids").read_text()), running()) == (True, [])


@pytest.mark.parametrize(
    ("command", "status"), [("exit 3", 3), ("kill -SEGV $$", -11), ("yes | head -1; kill 0", -15)]
)
async def test_a_checks_own_status_is_reported(command, status):
    async with scripted(checks={"c": command}) as (rt, _):
        reason = (await rt.verify("Why?", 1, checks=["c"])).reason
    assert reason.endswith(f"(exit status {status})")
    assert "Broken pipe" not in reason


@pytest.mark.slow
def test_a_second_sigterm_leaves_no_check_running_under_workers(serve, model, check):
    command, running = check
    gateway = serve(model(), workers=2, toml=f"checks.c = '{command}'", limits_drain_ms=60_000)
    start_checking(gateway.ws(), running)
    for _ in range(2):
        gateway.process.terminate()
        time.sleep(0.5)
    gateway.process.wait(10)
    assert soon(lambda: not running(), seconds=0.5)


@pytest.mark.slow
def test_the_checks_of_a_worker_that_is_killed_end(serve, model, check):
    command, running = check
    gateway = serve(model(), workers=2, toml=f"checks.c = 'setsid {command} & sleep 60'")
    start_checking(gateway.on_worker(0, gateway.ws), running)
    os.killpg(gateway.workers[0].pid, signal.SIGKILL)
    assert soon(lambda: not running(), seconds=4)


@pytest.mark.slow
def test_a_slow_output_pattern_holds_up_no_other_tenant_and_dies_with_the_gateway(serve, model, stack):
    gateway = serve(model(says(HEAD + delta('"' + "a" * 45 + '!"') + FINISH + LAST)))
    slow = gateway.ws(gateway.mint("ann"))
    other = gateway.ws(gateway.mint("bo"))
    for n in range(os.cpu_count()):
        send(slow, "start", str(n), messages=ASK, guard=False, output={"pattern": "^(a+)+$"})
    soon(lambda: sum(child.cpu_times().user > 2 for child in gateway.ps.children()) == os.cpu_count())
    stack.callback(kill_all, matching := gateway.ps.children())
    send(other, "start", message="hi", output={"type": "string"}, guard=False)
    assert until(other, seconds=8)["outcome"] == "completed"
    assert until(slow, seconds=0) is None
    gateway.process.kill()
    assert soon(lambda: all(not child.is_running() or child.status() == "zombie" for child in matching))


async def test_one_tenants_checks_hold_up_no_other_tenants(check):
    command, running = check

    async def full():
        return len(running()) == 16

    checks = {"slow": {"command": command}, "quick": "true"}
    async with (
        gateway(ScriptedUpstream(), token=MASTER, checks=checks) as door,
        tenant(door, "ann", checks=["slow"]) as ann,
        turnward.connect(door.url, token=await mint(door, "bo", checks=["quick"])) as bo,
    ):
        await ann.send("select", problem="?", candidates=[*map(str, range(40))], checks=["slow"])
        await eventually(full)
        assert (await bo.select("Which?", ["a"], checks=["quick"])).passed == [True]
        assert await full()


@pytest.mark.parametrize("key", ["made-up-key-123", "made-up-key-123\n"])
@pytest.mark.parametrize("route", [None, turnward.Route(base_url="http://other.invalid/v1", model="m")])
async def test_a_check_gets_no_key_of_ours(monkeypatch, key, route):
    monkeypatch.setenv("MY_KEY", key)
    monkeypatch.setenv("MY_HEADER", "made-up-header-123")
    settings = {"api_key_env": "MY_KEY", "headers": {"X-Api-Key": "made-up-header-123"}}
    async with scripted(checks={"show": 'echo "[$MY_KEY$MY_HEADER]"; exit 1'}, **settings) as (rt, _):
        assert "[]" in (await rt.verify("Why?", 1, checks=["show"], route=route)).reason


async def test_a_check_that_kills_its_warden_still_loses_its_group(check):
    command, running = check

    async def gone():
        return not running()

    async with scripted(checks={"c": f"{command} & sleep 0.3; kill -9 $PPID; sleep 60"}) as (rt, _):
        assert (await rt.verify("Why?", 1, checks=["c"])).passed == [False]
    assert Path("pids").read_text() and await eventually(gone)


async def test_a_warden_that_is_killed_before_it_names_its_command_is_logged(monkeypatch, tmp_path, caplog):
    (tmp_path / "killed.py").write_text("import os\nos.kill(os.getpid(), 9)")
    monkeypatch.setattr(tree, "_WARDEN", str(tmp_path / "killed.py"))
    async with scripted(checks={"c": "true"}) as (rt, _):
        assert (await rt.verify("Why?", 1, checks=["c"])).passed == [False]
    assert "warden was killed" in caplog.text


@pytest.mark.slow
async def test_a_process_that_cannot_be_killed_is_logged(check, monkeypatch, caplog):
    """Tests may run as root, who can kill anything, so this warden's signals are made to do nothing."""
    command, running = check
    run_it = f"runpy.run_path({tree._WARDEN!r}, run_name='__main__')"
    Path("powerless.py").write_text(f"import os, runpy\nos.kill = lambda *_: None\n{run_it}")
    monkeypatch.setattr(tree, "_WARDEN", str(Path("powerless.py").resolve()))
    async with scripted(checks={"c": f"{command} &"}) as (rt, _):
        assert (await rt.verify("Why?", 1, checks=["c"])).passed == [True]
    assert running() and "could not be killed" in caplog.text


async def test_one_tenants_slow_plain_command_holds_up_no_other_command_of_another(check):
    command, running = check

    async def begun():
        return len(running()) == 1

    async with (
        gateway(ScriptedUpstream(), token=MASTER, checks={"slow": command, "quick": "true"}) as door,
        tenant(door, "ann", checks=["slow"]) as ann,
        turnward.connect(door.url, token=await mint(door, "bo", checks=["quick"])) as bo,
    ):
        await ann.send("select", problem="?", candidates=[*map(str, range(40))], checks=["slow"])
        await eventually(begun)
        assert (await bo.select("Which?", ["a"], checks=["quick"])).passed == [True]
        assert await begun()
