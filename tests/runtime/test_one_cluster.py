"""Workers, nodes on a broker, and processes that share a home all act as one."""

import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.rig import (
    chat,
    health,
    locked,
    send,
    soon,
    turn,
    until,
)
from tests.support import (
    ASK,
    MASTER,
    unavailable,
)

pytestmark = pytest.mark.slow
HISTORY = "/api/sessions/s/messages"


class Member:
    """One worker or node. Each connection that it gives is to that process."""

    def __init__(self, gateway, worker=None):
        self.gateway = gateway
        self.worker = worker
        self.process = gateway.ps if worker is None else gateway.workers[worker]

    def _open(self, door, token):
        return door(token) if self.worker is None else self.gateway.on_worker(self.worker, door, token)

    def ws(self, token=MASTER):
        return self._open(self.gateway.ws, token)

    def http(self, token=MASTER):
        return self._open(self.gateway.http, token)


@pytest.fixture
def broker_url(stack):
    program = shutil.which("valkey-server") or shutil.which("redis-server") or unavailable("no broker")
    address = Path(stack.enter_context(tempfile.TemporaryDirectory()), "broker")
    command = [program, "--port", "0", "--unixsocket", address, "--save", ""]
    stack.callback(
        stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=address.parent)).kill
    )
    soon(address.exists)
    return f"unix://{address}"


@pytest.fixture(params=["workers", "home", "broker", "workers on a broker"])
def pair(request, serve, model):
    settings = {"history": "stored"} if request.param in ("home", "broker") else {}
    if "broker" in request.param:
        settings["broker_url"] = request.getfixturevalue("broker_url")
    if "workers" in request.param:
        gateway = serve(model(), workers=2, **settings)
        return Member(gateway, 0), Member(gateway, 1)
    return Member(serve(model(), **settings)), Member(serve(model(), **settings))


def speaking(ws, session, name="t", **fields):
    send(ws, "start", name, message="slow 400 my secret", session=session, **fields)
    until(ws, "delta")


def said_in(http, session):
    return [
        message["content"] for message in http.get(f"/api/sessions/{session}/messages").json()["messages"]
    ]


def test_a_session_is_one_session_everywhere(pair):
    first = pair[0].ws()
    second = pair[1].ws()
    http = pair[1].http()

    speaking(first, "busy")
    assert turn(second, "next", session="busy")["error"]["code"] == "session_busy"
    send(second, "start", messages=ASK, session="busy")
    assert until(second)["error"]["code"] == "duplicate_turn"
    assert http.put("/api/sessions/busy/messages", json={"messages": []}).status_code == 409
    assert http.get("/api/overview").json()["running"] == 1
    assert turn(second, "next", session="busy", replaces="t")["outcome"] == "completed"
    assert until(first)["error"]["code"] == "replaced"
    assert said_in(http, "busy")[::2] == ["slow 400 my secret", "hi"]

    for session in "abc":  # A barge-in: the start must not overtake the cancel.
        speaking(first, session)
        send(second, "cancel", session=session, keep=2)
        assert turn(second, "next", session=session)["outcome"] == "completed"
        assert (until(first)["outcome"], said_in(http, session)[1]) == ("cancelled", "He")

    for session in "def":  # A cancel that comes too late spares the next turn of that name.
        turn(first, session=session)
        send(first, "cancel", session=session)
        first.send('{"type": "ping"}')
        until(first, "pong")
        assert turn(second, message="slow 5", session=session)["outcome"] == "completed"


def test_a_deleted_session_stays_deleted(pair):
    ws = pair[0].ws()
    http = pair[1].http()
    speaking(ws, "s", detach=True)
    assert http.delete(HISTORY).json() == {"messages": []}
    assert until(ws)["outcome"] == "cancelled"
    assert http.get(HISTORY).json() == {"messages": []}
    send(ws, "resume", session="s")
    assert until(ws)["code"] == "cannot_resume"


def test_a_cancel_and_a_revocation_wait_for_no_disk(pair):
    token = pair[0].gateway.mint("ann")
    first = pair[0].ws(token)
    second = pair[1].ws(token)
    operator = pair[1].http()
    ann = pair[0].http(token)
    speaking(first, "cancelled")
    speaking(first, "revoked")
    pair[0].gateway.home.mkdir(exist_ok=True)
    with locked(pair[0].gateway.home / "turnward.sqlite3", "IMMEDIATE"):
        send(second, "cancel", session="cancelled")
        assert until(first, seconds=5)["outcome"] == "cancelled"
        assert operator.post("/api/tokens/revoke", json={"tenant": "ann"}).status_code == 200
        assert chat(ann).status_code == 401
        assert until(first, seconds=5)["error"]["code"] == "unauthorized"


def test_one_that_is_frozen_is_reported_and_the_others_go_on(pair):
    ws = pair[0].ws()
    http = pair[0].http()
    pair[1].process.suspend()
    assert [turn(ws, session=session)["outcome"] for session in "abc"] == ["completed"] * 3
    assert health(http)["status"] == "degraded"
    assert http.delete(HISTORY).status_code == 503
    pair[1].process.resume()
    assert "does not answer" in str(pair[0].gateway.complaints())
    soon(lambda: health(http)["status"] == "ok")


def test_a_frozen_worker_is_replaced_and_its_heir_knows_who_was_revoked(serve, model):
    gateway = serve(model(), workers=2)
    token = gateway.mint("ann")
    operator = gateway.on_worker(1, gateway.http)

    def sum_of_a_constant():
        return re.search(r"^process_max_fds (\S+)", operator.get("/metrics").text, re.M)[1]

    of_two_workers = sum_of_a_constant()
    with locked(gateway.home / "turnward.sqlite3", "IMMEDIATE"):
        operator.post("/api/tokens/revoke", json={"tenant": "ann"})
        gateway.workers[0].suspend()
        soon(lambda: not gateway.workers[0].is_running())
        assert "is frozen" in str(gateway.complaints())
        soon(lambda: sum_of_a_constant() == of_two_workers)
        [heir] = set(gateway.ps.children()) - set(gateway.workers)
        gateway.workers[0] = heir
        assert chat(gateway.on_worker(0, gateway.http, token)).status_code == 401


def test_sigterm_ends_the_gateway_though_a_worker_is_frozen(serve, model):
    gateway = serve(model(), workers=2, limits_drain_ms=500)
    gateway.workers[0].suspend()
    gateway.process.terminate()
    with suppress(subprocess.TimeoutExpired):
        gateway.process.wait(15)
    assert gateway.process.returncode is not None


def test_a_turn_that_was_frozen_adds_nothing_to_a_history_that_has_moved_on(serve, model):
    frozen, other = (serve(model(), history="stored") for _ in range(2))
    ws = frozen.ws()
    http = other.http()
    send(ws, "start", message="slow 10", session="s")
    until(ws, "delta")
    frozen.ps.suspend()
    assert http.put(HISTORY, json={"messages": ASK}).status_code == 200
    frozen.ps.resume()
    assert until(ws)["error"]["code"] == "session_busy"
    assert http.get(HISTORY).json() == {"messages": ASK}


def test_emptying_a_history_is_not_confirmed_while_a_process_is_frozen(serve, model):
    frozen, other = (serve(model(), history="stored") for _ in range(2))
    http = other.http()
    turn(frozen.ws(), session="s")
    frozen.ps.suspend()
    assert http.put(HISTORY, json={"messages": []}).status_code == 503
    assert said_in(http, "s") == []
    frozen.ps.resume()


def test_a_barge_in_on_a_frozen_process_completes_though_that_one_thaws_and_writes_first(serve, model):
    frozen, other = (serve(model(), history="stored") for _ in range(2))
    old = frozen.ws()
    new = other.ws()
    send(old, "start", message="slow 400", session="s")
    until(old, "delta")
    frozen.ps.suspend()
    send(new, "start", "next", message="slow 40", session="s", replaces="t")
    until(new, "delta")
    frozen.ps.resume()
    assert [until(ws)["outcome"] for ws in (old, new)] == ["cancelled", "completed"]
    assert said_in(other.http(), "s")[::2] == ["slow 400", "slow 40"]


def test_a_home_that_is_restored_from_a_copy_still_makes_one_cluster(serve, model, tmp_path):
    first = serve(model(), history="stored")
    first.ps.suspend()
    shutil.copytree(first.home.rename(tmp_path / "old"), first.home)
    first.ps.resume()
    ws = first.ws()
    http = serve(model(), history="stored").http()
    send(ws, "start", message="slow 400", session="s")
    until(ws, "delta")
    assert http.delete(HISTORY).status_code == 200
    assert (until(ws)["outcome"], said_in(http, "s")) == ("cancelled", [])


def test_a_home_that_is_moved_makes_no_cluster_with_the_place_it_left(serve, model, tmp_path):
    ours = serve(model(), history="stored")
    token = ours.mint("ann")
    theirs = serve(model(), history="stored", home=ours.home.rename(tmp_path / "moved"))
    theirs.http().post("/api/tokens/revoke", json={"tenant": "ann"})
    assert chat(ours.http(token)).status_code == 200


def test_deployments_in_two_databases_of_one_broker_are_apart(serve, model, broker_url):
    ours, theirs = (serve(model(), history="stored", broker_url=f"{broker_url}?db={db}") for db in (0, 1))
    token = ours.mint("ann")
    turn(ours.ws(), session="s")
    theirs.http().delete(HISTORY)
    theirs.http().post("/api/tokens/revoke", json={"tenant": "ann"})
    assert (len(said_in(ours.http(), "s")), chat(ours.http(token)).status_code) == (2, 200)


def test_a_stop_does_not_wait_for_a_frozen_broker(serve, model, broker_url):
    gateway = serve(model(), broker_url=broker_url)
    ws = gateway.ws(gateway.mint("ann"))
    [broker] = [child for child in psutil.Process().children() if child.name().endswith("-server")]
    broker.suspend()
    send(ws, "start", message="hi")
    until(ws, "started")
    send(ws, "cancel")
    assert until(ws, seconds=2)["outcome"] == "cancelled"  # A call to the broker gives up after 3 s.


def test_a_neighbour_that_closes_is_gone_even_if_it_has_forked(serve, model, stack):
    gateway = serve(model(), history="stored")
    program = f"""
import os, time, turnward
with turnward.open_sync_runtime(home={str(gateway.home)!r}, history="stored"):
    if not (child := os.fork()):
        os.close(1)
        time.sleep(60)
        os._exit(0)
print(child)
"""
    child = psutil.Process(int(subprocess.check_output([sys.executable, "-c", program])))
    stack.callback(child.kill)
    assert gateway.http().delete(HISTORY).status_code == 200


def test_a_stopped_session_and_a_logout_hold_everywhere(pair):
    ws = pair[0].ws()
    here = pair[0].http("wrong")
    there = pair[1].http()

    speaking(ws, "agent")
    there.post("/api/stop", json={"session": "agent"})
    assert until(ws)["outcome"] == "cancelled"
    assert turn(ws, session="agent")["code"] == "session_stopped"
    there.post("/api/stop", json={"session": "agent", "stopped": False})
    soon(lambda: turn(ws, session="agent").get("outcome") == "completed")

    there.post("/login", data={"token": MASTER})
    here.cookies = there.cookies
    assert here.get("/api/state").status_code == 200
    there.post("/logout")
    assert here.get("/api/state").status_code == 401
