"""A tenant's sessions, turns, history, hits and judgements are its own."""

from contextlib import asynccontextmanager
from typing import get_args

import pytest
import trio

import turnward
from tests.support import ASK, HANG, LOOP, MASTER, bearer, broker, ending, gateway, mint, tenant, web
from turnward.protocol.commands import Command, Opening
from turnward.testing import Reply, ScriptedUpstream

SECRET = "My secret. "


ASKED = [*ASK, {"role": "assistant", "content": "Because."}]
ASKING = {"model": "m", "messages": ASK}
ROUTES = {
    "POST /v1/chat/completions": (ASKING, 200),
    "POST /v1/messages": (ASKING, 200),
    "POST /v1/responses": ({"model": "m", "input": "?", "previous_response_id": "theirs"}, 403),
    "POST /v1/messages/count_tokens": (ASKING, 200),
    "POST /v1/responses/input_tokens": ({"model": "m", "input": "?"}, 200),
    "GET /v1/models": (None, 200),
    "GET /v1/models/{name}": (None, 404),
    "GET /api/health": (None, 200),
    "GET /api/usage": (None, 200),
    "GET /api/hits": (None, 200),
    "POST /api/hits/acknowledge": ({}, 200),
    "POST /api/hits/clear": ({}, 200),
    "POST /api/cancel": ({"session": "s", "turn": "t", "keep": 0}, 200),
    "GET /api/sessions/{session}/messages": (None, 200),
    "PUT /api/sessions/{session}/messages": ({"messages": ASKED}, 200),
    "DELETE /api/sessions/{session}/messages": (None, 200),
    "GET /turnward.js": (None, 200),
    "GET /turnward.d.ts": (None, 200),
    "POST /login": (None, 303),
    "POST /logout": (None, 303),
}
"""Any other must be refused."""
COMMANDS = {
    "resume": {},
    "step": {"text": "x"},
    "tool_result": {"id": "call_0"},
    "approval": {"id": "call_0", "allow": True},
    "claim": {"id": "call_0", "claimant": "bo"},
    "cancel": {"keep": 0},
    "select": {"problem": "?", "candidates": ["a", "b"]},
    "compare": {"problem": "?", "trajectory_a": "a", "trajectory_b": "b"},
    "track": {"problem": "?", "steps": ["a"]},
    "criteria": {},
    "start": {"message": "Mine", "replaces": "t"},
}


async def test_no_route_or_command_reaches_another_tenant():
    replies = Reply(forever=SECRET), Reply(tool_calls=[("pay", {})]), "Fine"
    upstream = ScriptedUpstream(*replies, judge=lambda text: 0.9)
    async with gateway(upstream, token=MASTER) as door, tenant(door, "ann") as ann, tenant(door, "bo") as bo:
        await ann.send("start", session="s", message=SECRET)
        assert (await ann.last())["outcome"] == "guarded"
        await ann.send("select", **COMMANDS["select"])
        await ann.last()
        await ann.send(
            "start", session="s", message="Pay", tools=[{"name": "pay"}], approve=["pay"], detach=True
        )
        await ann.last("approval_needed")

        async def anns():
            return [(await ann.http.get(path)).text for path in ("/api/hits", "/api/sessions/s/messages")]

        before = await anns()
        asked = len(upstream.requests)
        assert all(SECRET in text for text in before)
        for route in door._app.routes:
            for method in route.methods - {"HEAD"}:
                body, status = ROUTES.get(f"{method} {route.path_format}", ({}, 403))
                path = route.path_format.format_map(dict.fromkeys(route.param_convertors, "s"))
                response = await bo.http.request(method, path, json=body, headers={"x-turnward-session": "s"})
                assert response.status_code == status, (method, path)
                assert SECRET not in response.text
                assert '"ann"' not in response.text
        assert (await bo.http.get("/api/sessions/s/messages?tenant=ann")).status_code == 403
        kinds = {kind.__struct_config__.tag: kind for kind in get_args(Command)}
        assert kinds.keys() == COMMANDS.keys()
        for name, fields in COMMANDS.items():
            await bo.send(name, session="s", **fields)
            if issubclass(kinds[name], Opening):
                ended = await bo.last("ended")
                assert (ended["outcome"], ended.get("verdict", {}).get("cached_calls", 0)) == ("completed", 0)
        assert await anns() == before
        assert not any(SECRET in str(r.body) or bo.token in str(r.headers) for r in upstream.requests[asked:])
        [running] = door.turns.live.values()
        assert [span.kind for span in running.turn.timeline.spans if not span.end] == [
            "turn",
            "tool",
            "approval",
        ]


async def test_a_token_is_bound_expires_and_is_revoked():
    async with gateway(ScriptedUpstream(HANG), token=MASTER, routes={"cheap": {}, "dear": {}}) as door:
        async with tenant(door, "ann", session="s", routes=["cheap"]) as ann, web(door.url) as http:
            for fields in ({"session": "other"}, {"model": "dear"}):
                await ann.start(**fields)
                assert (await ann.last())["code"] == "forbidden"
            await ann.start()
            assert (await ann.until("delta"))[0]["session"] == "s"
            await http.post("/api/tokens/revoke", json={"tenant": "ann"}, headers=bearer(MASTER))
            assert (await ann.last())["error"]["code"] == "unauthorized"
            tokens = [ann.token, await mint(door, "ann", ttl_s=0.001), await mint(door, "ann")]
            statuses = [(await http.get("/api/hits", headers=bearer(token))).status_code for token in tokens]
        assert statuses == [401, 401, 200]


@asynccontextmanager
async def shared(kind, tmp_path):
    if kind == "sqlite":
        yield {"home": str(tmp_path / "home")}
    else:
        async with broker() as server:
            yield {"broker_url": server.url}


STORES = ["sqlite", pytest.param("broker", marks=pytest.mark.service)]


@pytest.mark.parametrize("kind", STORES)
async def test_quotas_and_history_are_shared_between_nodes(kind, tmp_path):
    async with shared(kind, tmp_path) as store:
        settings = {"token": MASTER, "history": "stored", "quota": {"turns": 1, "tokens": 1}, **store}
        async with (
            gateway(ScriptedUpstream(HANG), **settings) as one,
            gateway(ScriptedUpstream(LOOP), **settings) as other,
            tenant(one, "ann") as here,
            tenant(other, "ann") as there,
        ):
            await here.send("start", session="s", message="Hello")
            await here.until("delta")
            refused = await there.http.post("/v1/chat/completions", json=ASKING)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            await there.send("cancel", session="s", keep=5)
            assert (await here.last())["messages"][-1]["content"] == "Think"
            history = (await there.http.get("/api/sessions/s/messages")).json()["messages"]
            assert [message["content"] for message in history] == ["Hello", "Think"]
            await there.start()
            assert (await there.last())["error"]["retry_after"] > 80_000
            async with web(other.url, headers=bearer(MASTER)) as http:
                assert (await http.get("/api/usage")).json()["tenants"]["ann"]["total"]["turns"] == 1


async def test_a_tenant_that_has_used_its_cost_is_refused_and_another_is_not():
    settings = {"token": MASTER, "prices": {"input": 100_000}, "quota": {"cost": 1.5}}  # A turn costs 1.
    async with (
        gateway(ScriptedUpstream(), **settings) as door,
        tenant(door, "ann") as ann,
        tenant(door, "bob") as bob,
    ):
        responses = [await who.http.post("/v1/chat/completions", json=ASKING) for who in (ann, ann, ann, bob)]
    assert [response.status_code for response in responses] == [200, 200, 429, 200]
    assert "quota.cost is 1.5" in responses[2].text


async def test_the_python_client_works_with_a_token_that_it_fetches():
    async with gateway(ScriptedUpstream("Hi"), token=MASTER) as door:

        async def token():
            await trio.lowlevel.checkpoint()
            return await mint(door, "ann")

        async with turnward.connect(door.url, token=token) as client:
            await client.replace_messages("a/b?", ASKED)
            await ending(client, session="a/b?", message="Hello")
            assert [message.text for message in await client.messages("a/b?")] == [
                "Why?",
                "Because.",
                "Hello",
                "Hi",
            ]
            with pytest.raises(turnward.TurnwardError, match="no call before it"):
                await client.replace_messages("a/b?", [{"role": "tool", "content": "x"}])
            await client.delete_messages("a/b?")
            assert await client.messages("a/b?") == []
