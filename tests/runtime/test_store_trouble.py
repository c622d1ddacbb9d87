"""A store that is damaged, locked or unread is reported, lets nobody in wrongly, and loses no usage."""

import stat
import time

import pytest
import trio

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
    LOOP,
    MASTER,
    bearer,
    ending,
    gateway,
    scripted,
    web,
)
from turnward.runtime.state.sqlite import SqliteBackend
from turnward.testing import ScriptedUpstream


def tokens_of(http, name="ann"):
    return http.get("/api/usage").json()["tenants"][name]["total"]["tokens"]


@pytest.mark.parametrize("file", ["history.sqlite3", "tenants.sqlite3"])
@pytest.mark.slow
def test_a_damaged_vault_is_reported_left_alone_and_picked_up_when_it_is_moved(serve, model, file):
    gateway = serve(model(), history="stored")
    ws = gateway.ws(gateway.mint("ann"))
    http = gateway.http()
    turn(ws, session="a")
    (gateway.home / file).write_bytes(b"damaged!" * 1024)
    assert turn(ws, session="b")["error"]["code"] == "store_failed"
    assert health(http) == {"status": "degraded", "sqlite": "damaged"}
    assert file in str(http.get("/api/state").json()["problems"])
    soon(lambda: file in str(gateway.complaints()))
    assert (gateway.home / file).read_bytes() == b"damaged!" * 1024
    (gateway.home / file).unlink()
    soon(lambda: health(http) == {"status": "ok", "sqlite": "ok"})
    assert turn(ws, session="c")["outcome"] == "completed"


def test_a_vault_that_is_damaged_at_the_start_is_reported_before_any_turn(serve, model, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/tenants.sqlite3").write_bytes(b"not a database" * 100)
    http = serve(model()).http()
    assert soon(lambda: health(http)["sqlite"] == "damaged")


@pytest.mark.parametrize(
    ("file", "how"), [("tenants", "EXCLUSIVE"), ("tenants", "DEFERRED"), ("history", "EXCLUSIVE")]
)
@pytest.mark.slow
def test_stopped_turns_end_while_a_vault_is_locked_and_what_they_owe_is_written_once(serve, model, file, how):
    gateway = serve(model(), history="stored")
    ws = gateway.ws(gateway.mint("ann"))
    http = gateway.http()
    for name in "abc":
        send(ws, "start", name, message="slow 400", session=name)
        while until(ws, "delta")["turn"] != name:
            pass
    with locked(gateway.home / f"{file}.sqlite3", how):
        send(ws, "start", "d", message="slow 400", session="d")  # This one is still waiting to start.
        for name in "abcd":
            send(ws, "cancel", name, session=name)
        began = time.monotonic()
        endings = [until(ws, seconds=4) for _ in "abcd"]  # Less than one wait for the lock.
        assert time.monotonic() - began < 8
    assert [ended["outcome"] for ended in endings] == ["cancelled"] * 4
    spent = sum(ended["usage"]["input_tokens"] + ended["usage"]["output_tokens"] for ended in endings)
    assert len(http.get("/api/sessions/a/messages?tenant=ann").json()["messages"]) == 2
    gateway.process.terminate()
    gateway.process.wait()
    usage = serve(model()).http().get("/api/usage").json()["tenants"]["ann"]
    assert (usage["total"]["tokens"], usage["running"]) == (spent, 0)


@pytest.mark.slow
def test_usage_that_could_not_be_written_is_reported_and_written_later(serve, model):
    gateway = serve(server := model())
    token = gateway.mint("ann")
    http = gateway.http()
    send(ws := gateway.ws(token), "start", message="slow 5")
    until(ws, "delta")
    with locked(gateway.home / "tenants.sqlite3"):
        assert until(ws)["outcome"] == "completed"
        soon(lambda: "tenants.sqlite3" in str(gateway.complaints()))
        assert health(http) == {"status": "degraded", "sqlite": "down"}
        assert turn(ws)["error"]["code"] == "store_failed"
    soon(lambda: health(http)["status"] == "ok")
    assert tokens_of(serve(server).http()) == 15


@pytest.mark.slow
def test_a_gateway_that_could_not_read_its_store_lets_no_tenant_in(serve, model):
    before = serve(server := model())
    revoked = before.mint("ann")
    good = before.mint("bo")
    before.http().post("/api/tokens/revoke", json={"tenant": "ann"})
    before.kill()
    with locked(before.home / "turnward.sqlite3"):
        gateway = serve(server)
        assert [chat(gateway.http(token)).status_code for token in (revoked, good, MASTER)] == [503, 503, 200]
        assert gateway.http(good).post("/api/cancel", json={"session": "s", "turn": "t"}).status_code == 200
    soon(lambda: chat(gateway.http(good)).status_code == 200)
    assert chat(gateway.http(revoked)).status_code == 401


def test_revocations_that_were_lost_with_a_damaged_store_let_no_old_token_back_in(serve, model):
    before = serve(server := model())
    token = before.mint("ann")
    before.http().post("/api/tokens/revoke", json={"tenant": "ann"})
    before.kill()
    (before.home / "turnward.sqlite3").write_bytes(b"damaged!" * 1024)
    gateway = serve(server)
    assert [chat(gateway.http(token)).status_code for token in (token, gateway.mint("bo"))] == [401, 200]


async def test_every_file_is_private_even_one_that_was_not(tmp_path):
    (home := tmp_path / "home").mkdir(mode=0o755)
    for _ in range(2):
        async with scripted(LOOP, history="stored", home=home) as (rt, _):
            await ending(rt, message="Why?", session="s")
        assert [stat.S_IMODE(path.stat().st_mode) for path in home.iterdir()] == [0o600] * 3
        for path in home.iterdir():
            path.chmod(0o644)


@pytest.mark.slow
def test_a_revocation_that_was_never_stored_is_logged_at_shutdown(serve, model):
    gateway = serve(model())
    with locked(gateway.home / "turnward.sqlite3", "IMMEDIATE"):
        assert gateway.http().post("/api/tokens/revoke", json={"tenant": "ann"}).json()["problems"]
        gateway.process.terminate()
        gateway.process.wait()
    assert '"revoked": ["ann"]' in gateway.complaints()[-1]


@pytest.mark.slow
async def test_a_write_that_hangs_is_told_in_the_reply_and_logged_at_shutdown(monkeypatch, tmp_path, caplog):
    async def hang(backend, changes):
        await trio.sleep_forever()

    async with (
        gateway(ScriptedUpstream(), token=MASTER, home=str(tmp_path)) as door,
        web(door.url, headers=bearer(MASTER)) as http,
    ):
        monkeypatch.setattr(SqliteBackend, "write", hang)
        answer = await http.post("/api/tokens/revoke", json={"tenant": "ann"})
    assert "not stored yet" in str(answer.json()["problems"])
    assert [record.revoked for record in caplog.records if "could not be stored" in record.msg] == [["ann"]]
