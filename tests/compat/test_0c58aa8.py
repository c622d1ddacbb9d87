"""The Python names, flags, messages, settings and routes of release 0c58aa8. Never loosen these."""

import importlib
import inspect
import json
from pathlib import Path

import anthropic
import openai
import pytest
import trio

import turnward
from tests.support import ASK, LOOP, cli, ending, model_env, served, web
from turnward.testing import Reply, ScriptedUpstream

RELEASED = json.loads(Path(__file__).with_name("released_0c58aa8.json").read_bytes())


def parameters(function):
    return list(inspect.signature(function).parameters)


def assert_takes(function, released):
    """In the same order, since a caller may pass them by position."""
    if released:
        assert [name for name in parameters(function) if name not in ("self", "cls")][
            : len(released)
        ] == released


@pytest.mark.parametrize("name", RELEASED["names"])
def test_every_python_name_keeps_its_fields_members_and_parameters(name):
    module, _, attribute = name.rpartition(".")
    found = getattr(importlib.import_module(module), attribute)
    released = RELEASED["names"][name]
    assert attribute in importlib.import_module(module).__all__
    if "fields" in released:
        assert set(released["fields"]) <= set(parameters(found))
    for member, taken in released.get("members", {}).items():
        assert_takes(getattr(found, member), taken)
    assert_takes(found, released.get("parameters"))


@pytest.mark.parametrize("command", RELEASED["flags"])
async def test_every_flag_is_there(command):
    status, usage, _ = await cli(command, "--help")
    assert status == 0
    assert set(RELEASED["flags"][command]) <= set(usage.replace("[", " ").replace("]", " ").split())


async def test_no_message_lost_a_field_and_no_command_needs_a_new_one():
    definitions = json.loads((await cli("schema"))[1])["$defs"]
    for name, released in RELEASED["messages"].items():
        assert set(released["properties"]) <= set(definitions[name]["properties"]), name
        assert set(definitions[name].get("required", [])) == set(released["required"]), name


async def test_every_setting_is_still_accepted():
    async with turnward.open_runtime(transport=ScriptedUpstream("ok"), **RELEASED["settings"]) as rt:
        assert (await rt.verify("Why?")).best == "ok"


async def test_votes_checks_typed_output_approval_and_histories_from_python():
    async def pay() -> str:
        return "paid"

    upstream = ScriptedUpstream("4", "4", "4", "[1, 2]", Reply(tool_calls=[("pay", {})]), "Done")
    async with turnward.open_runtime(transport=upstream) as rt:
        assert (await rt.verify("2 + 2?", 3, strategy="vote")).votes == {"4": 2}
        assert (await rt.verify("2 + 2?", 1, checks=[str.isdigit])).passed == [True]
        assert (await ending(rt, "Two numbers?", output=list[int])).output == [1, 2]
        async with rt.turn(message="Pay.", session="s", tools=[pay], approve=[pay]) as turn:
            async for event in turn:
                if isinstance(event, turnward.ApprovalNeeded):
                    turn.approve(event)
            turn.cancel(keep=2)
        assert [message.text for message in await rt.messages("s")] == ["Pay.", "", "paid", "Do"]
        await rt.replace_messages("s", ASK)
        assert len(await rt.messages("s")) == 1
        await rt.delete_messages("s")
        assert await rt.messages("s") == []
    assert turnward.Guard().feed("Let me check. " * 9).rule == "cycle"


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_each_vendors_sdk_is_answered_by_a_server_of_any_format(api):
    def ask(url):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="t0ken", max_retries=0) as client:
            chat = client.chat.completions.create(model="m", messages=ASK)
            response = client.responses.create(model="m", input="Why?")
            assert client.responses.input_tokens.count(model="m", input="Why?").input_tokens > 0
            assert client.models.retrieve("scripted").id == "scripted"
        with anthropic.Anthropic(base_url=url, api_key="t0ken", max_retries=0) as client:
            with client.messages.stream(model="m", max_tokens=99, messages=ASK) as stream:
                streamed = stream.get_final_text()
            assert client.messages.count_tokens(model="m", messages=ASK).input_tokens > 0
        return [chat.choices[0].message.content, response.output_text, streamed]

    async with (
        ScriptedUpstream("Because.").serve() as base_url,
        served(TURNWARD_TOKEN="t0ken", TURNWARD_API=api, **model_env(base_url)) as (_, url),
    ):
        assert await trio.to_thread.run_sync(ask, url) == ["Because."] * 3


async def test_the_routes_of_tenants_and_of_the_monitor():
    async with (
        ScriptedUpstream(LOOP).serve() as base_url,
        served(TURNWARD_TOKEN="t0ken", **model_env(base_url)) as (_, url),
        web(url, headers={"authorization": "Bearer t0ken"}) as http,
    ):
        asked = {"tenant": "ann", "ttl_s": 60, "session": "s", "routes": ["default"], "quota": {"turns": 2}}
        minted = (await http.post("/api/tokens", json=asked)).json()
        assert minted.keys() >= {"token", "expires"}
        async with turnward.connect(url, token=minted["token"]) as ann:
            await ending(ann, message="Why?", session="s", turn="t", tags={"team": "a"})

        usage = (await http.get("/api/usage")).json()["tenants"]["ann"]
        assert (usage["running"], usage["total"]["turns"], usage["period"]["tokens"] > 0) == (0, 1, True)
        overview = (await http.get("/api/overview")).json()
        assert (overview["running"], overview["unread"], overview["routes"][0]["name"]) == (0, 1, "default")
        for kind in ("hits", "sessions", "turns"):
            [row] = (await http.get(f"/api/search/{kind}", params={"tenant": "ann"})).json()["rows"]
            assert (row["tenant"], row["session"]) == ("ann", "s")
        record = (await http.get(f"/api/turns/{row['id']}")).json()
        assert (record["outcome"], record["tags"]) == ("guarded", {"team": "a"})
        assert record["spans"][0]["kind"] == "turn"
        assert "<em>a</em>" in (await http.post("/api/markdown", json={"text": "*a*"})).json()["html"]

        history = "/api/sessions/s/messages?tenant=ann"
        assert len((await http.get(history)).json()["messages"]) == 2
        assert (await http.put(history, json={"messages": ASK})).json() == {"messages": ASK}
        assert (await http.delete(history)).json() == {"messages": []}
        assert (await http.post("/api/tokens/revoke", json={"tenant": "ann"})).json() == {"problems": []}
        revoked = await http.get("/api/usage", headers={"authorization": f"Bearer {minted['token']}"})
        assert revoked.status_code == 401
        for path in ("/", "/turnward.js", "/turnward.d.ts"):
            assert (await http.get(path)).status_code == 200
        assert (await http.post("/logout")).status_code == 303
