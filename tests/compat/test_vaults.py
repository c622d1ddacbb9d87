"""Format 1 of the vaults, and tenants' tokens, as release 0c58aa8 wrote them. Never rewrite the files.

They were written with lifetimes of 68 years, so that nothing in them expires.
"""

import json
import shutil
from pathlib import Path

import coredis
import pytest

import turnward
from tests.support import broker, ending, last_conversation, model_env, served, web
from turnward.testing import ScriptedUpstream

HERE = Path(__file__).parent
FORMAT_1 = json.loads((HERE / "vaults1.json").read_bytes())
HISTORY = "/api/sessions/chat/messages"


def bearer(name):
    return {"authorization": f"Bearer {FORMAT_1[name]}"}


async def opens_whole_and_goes_on(expected, **env):
    upstream = ScriptedUpstream("Still blue.")
    env |= {"TURNWARD_TOKEN": FORMAT_1["master"], "TURNWARD_HISTORY": "stored"}
    async with (
        upstream.serve() as base_url,
        served(**env, **model_env(base_url)) as (_, url),
        web(url) as http,
    ):
        assert (await http.get(HISTORY, headers=bearer("master"))).json() == expected["operator"]
        assert (await http.get(HISTORY, headers=bearer("token"))).json() == expected["ann"]
        assert (await http.get(HISTORY, headers=bearer("token_bound_to_chat"))).json() == expected["ann"]
        elsewhere = await http.get("/api/sessions/other/messages", headers=bearer("token_bound_to_chat"))
        assert elsewhere.status_code == 403
        usage = (await http.get("/api/usage", headers=bearer("token"))).json()["tenants"]["ann"]
        assert expected["usage"].items() <= usage.items()

        async with turnward.connect(url, token=FORMAT_1["token"]) as ann:
            assert (await ending(ann, message="And now?", session="chat")).text == "Still blue."
        assert last_conversation(upstream) == ["What colour?", "", "sky", "Blue, 蓝色 🙂", "And now?"]
        usage = (await http.get("/api/usage", headers=bearer("token"))).json()["tenants"]["ann"]
        assert usage["total"]["turns"] == expected["usage"]["total"]["turns"] + 1


async def test_the_sqlite_files(tmp_path):
    for name in ("history", "tenants"):
        shutil.copy(HERE / f"{name}1.sqlite3", tmp_path / f"{name}.sqlite3")
    await opens_whole_and_goes_on(FORMAT_1["sqlite"], TURNWARD_HOME=str(tmp_path))


@pytest.mark.service
async def test_the_brokers_keys():
    async with broker() as server:
        async with coredis.Redis.from_url(server.url, decode_components=True) as redis:
            await redis.mset(FORMAT_1["keys"])
        await opens_whole_and_goes_on(FORMAT_1["broker"], TURNWARD_BROKER_URL=server.url)
