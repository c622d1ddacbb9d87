"""The summaries of turns outlive their process, and are the same wherever they are read."""

import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest
import trio

from tests.support import LOOP, broker, eventually, gateway, model_env, served, socket, web
from turnward.runtime.cluster import broker_journal
from turnward.runtime.state import journal
from turnward.testing import ScriptedUpstream

in_each_store = pytest.mark.parametrize("kind", ["sqlite", pytest.param("broker", marks=pytest.mark.service)])


@asynccontextmanager
async def store(kind):
    if kind == "sqlite":
        yield {"home": "home"}
        return
    async with broker() as server:
        yield {"broker_url": server.url}


async def take_turns(url, count, **options):
    async with socket(url) as client:
        for number in range(count):
            await client.start(f"t{number}", session="s", **options)
            await client.last()


async def seen_at(url):
    """The turns that are listed, and the overview's totals."""
    async with web(url) as http:
        rows = (await http.get("/api/search/turns")).json()["rows"]
        minutes = (await http.get("/api/overview")).json()["minutes"]
    totals = {name: sum(minute[name] for minute in minutes) for name in ("turns", "cut", "tokens")}
    return rows, totals


@in_each_store
async def test_the_overview_the_lists_and_a_timeline_survive_a_restart(kind):
    async with store(kind) as settings:
        async with gateway(ScriptedUpstream(LOOP, "A secret reply"), **settings) as door:
            await take_turns(door.url, 2)
            await take_turns(door.url, 1, verify={"n": 8, "strategy": "round_robin"})
            before = await seen_at(door.url)
        async with gateway(ScriptedUpstream(), **settings) as door, web(door.url) as http:
            assert await seen_at(door.url) == before
            rows, totals = before
            assert (len(rows), totals["turns"], totals["cut"]) == (3, 3, 1)
            for row in rows:
                spans = (await http.get(f"/api/turns/{row['id']}")).json()["spans"]
                assert "attempt" in {span["kind"] for span in spans}
            assert (await http.get("/api/search/sessions")).json()["rows"][0]["turns"] == 3
    assert not any(b"secret" in path.read_bytes() for path in Path("home").glob("*"))


@in_each_store
async def test_only_the_latest_are_kept_and_only_for_their_time(kind, monkeypatch):
    for module in (journal, broker_journal):
        monkeypatch.setattr(module, "MOST_TURNS", 3)
    async with store(kind) as settings:
        async with gateway(ScriptedUpstream(), records_ttl_s=2, **settings) as door:
            await take_turns(door.url, 5)
        async with gateway(ScriptedUpstream(), **settings) as door:
            rows, totals = await seen_at(door.url)
        assert ([row["turn"] for row in rows], totals["turns"]) == (["t4", "t3", "t2"], 5)
        await trio.sleep(2.1)
        async with gateway(ScriptedUpstream(), **settings) as door:
            assert await seen_at(door.url) == ([], {"turns": 0, "cut": 0, "tokens": 0})


@pytest.mark.slow
async def test_every_worker_shows_the_same_before_and_after_they_are_all_killed():
    async with ScriptedUpstream().serve() as base_url:
        async with served("--workers", "2", **model_env(base_url)) as (_, url):
            for _ in range(6):
                await take_turns(url, 1)
            views = [await seen_at(url) for _ in range(6)]
            await trio.sleep(1.5)
        async with served("--workers", "2", **model_env(base_url)) as (_, url):
            views += [await seen_at(url) for _ in range(6)]
    assert (views[0][1]["turns"], len(views[0][0])) == (6, 6)
    assert views == [views[0]] * 12


@pytest.mark.slow
async def test_a_locked_journal_delays_no_turn_and_loses_none():
    async with gateway(ScriptedUpstream(), home="home") as door, web(door.url) as http:

        async def health_is(status):
            return (await http.get("/api/health")).json()["status"] == status

        await seen_at(door.url)
        with closing(sqlite3.connect("home/turns.sqlite3")) as db:
            db.execute("BEGIN EXCLUSIVE")
            await take_turns(door.url, 3)
            await eventually(lambda: health_is("degraded"))
            assert len((await seen_at(door.url))[0]) == 3
        await eventually(lambda: health_is("ok"))
    async with gateway(ScriptedUpstream(), home="home") as door:
        assert (await seen_at(door.url))[1]["turns"] == 3


async def test_a_journal_that_takes_the_place_of_another_is_read_whole():
    async with gateway(ScriptedUpstream(), home="home") as reader:
        for count in (2, 3):
            Path("home/turns.sqlite3").unlink(missing_ok=True)
            async with gateway(ScriptedUpstream(), home="home") as writer:
                await take_turns(writer.url, count)
                written, _ = await seen_at(writer.url)
            assert (await seen_at(reader.url))[0] == written


@pytest.mark.parametrize("number", [2, 3])
async def test_a_row_that_cannot_be_read_hides_no_other(number, caplog):
    async with gateway(ScriptedUpstream(), home="home") as door:
        await take_turns(door.url, 3)
    with closing(sqlite3.connect("home/turns.sqlite3")) as db, db:
        db.execute("UPDATE turns SET record = ? WHERE number = ?", [b"{}", number])
        db.execute("INSERT INTO minutes SELECT start, 'other', expires, ? FROM minutes", [b"\xff"])
    async with gateway(ScriptedUpstream(), home="home") as door:
        for _ in range(2):
            rows, totals = await seen_at(door.url)
            assert (len(rows), totals["turns"]) == (2, 3)
    assert caplog.text.count("cannot be read") == 1
