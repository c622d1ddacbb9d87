"""Format 1, as release 21bd458 wrote it, opens whole. Never loosen these, and never rewrite the files."""

import json
import shutil
from pathlib import Path

import coredis
import pytest

from tests.support import broker, served, web

HERE = Path(__file__).parent
FORMAT_1 = json.loads((HERE / "format1.json").read_bytes())


async def opens_whole(expected, **env):
    async with served(**env) as (_, url), web(url) as http:
        state = (await http.get("/api/state")).json()
    assert (state["changed"], state["problems"]) == (expected["changed"], [])
    assert (state["settings"]["guard"]["phrases"], state["settings"]["auto_verify"]) == (["等等"], True)
    for hit, released in zip(state["hits"], expected["hits"], strict=True):
        assert released.items() <= hit.items()
    assert [session["watched"] for session in state["sessions"] if session["session"] == "paused"] == [False]


async def test_the_sqlite_store(tmp_path):
    shutil.copy(HERE / "format1.sqlite3", tmp_path / "turnward.sqlite3")
    for _ in range(2):  # Once as released, and once as this release left it.
        await opens_whole(FORMAT_1["sqlite"], TURNWARD_HOME=str(tmp_path))


@pytest.mark.service
async def test_the_brokers_keys():
    async with broker() as server:
        async with coredis.Redis.from_url(server.url, decode_components=True) as redis:
            for key, fields in FORMAT_1["hashes"].items():
                await redis.hset(key, fields)
            await redis.zadd("turnward:written", FORMAT_1["written"])
        await opens_whole(FORMAT_1["broker"], TURNWARD_BROKER_URL=server.url)
