import pytest
from trio_websocket import ConnectionRejected

from tests.support import cli, gateway, socket, web
from turnward.testing import Reply, ScriptedUpstream

TOKEN = "s3cret-token"
BEARER = {"authorization": f"Bearer {TOKEN}"}


async def refusal(url, **options):
    with pytest.raises(ConnectionRejected) as refused:
        async with socket(url, **options):
            pass
    return refused.value.status_code


async def test_beyond_loopback_needs_a_token():
    status, _, said = await cli("serve", "--host", "0.0.0.0", "--port", "0")
    assert (status, "TURNWARD_TOKEN" in said) == (2, True)


async def test_the_token_guards_every_route_but_health():
    async with gateway(ScriptedUpstream("hi"), token=TOKEN) as door, web(door.url) as http:
        assert (await http.get("/api/health")).status_code == 200
        for path in ("/", "/page/main.js", "/api/state", "/api/config", "/metrics", "/v1/models"):
            for wrong in ({}, {"authorization": "Bearer no"}, {"cookie": f"turnward={TOKEN}"}):
                assert (await http.get(path, headers=wrong)).status_code == 401
            assert (await http.get(path, params={"token": TOKEN})).status_code == 401
            assert (await http.get(path, headers=BEARER)).status_code == 200
        assert (await http.post("/api/config", json={"auto_verify": True})).status_code == 401
        assert await refusal(door.url) == 401
        for way_in in (
            {"extra_headers": [(b"authorization", f"bearer {TOKEN}".encode())]},
            {"subprotocols": ["turnward.v1.json", f"turnward.token.{TOKEN}"]},
            {"subprotocols": ["turnward.v1.json", f"turnward.token.{TOKEN.replace('-', '%2D')}"]},
        ):
            async with socket(door.url, **way_in) as ws:
                await ws.start()
                assert (await ws.last())["text"] == "hi"


async def test_a_browser_logs_in_with_a_form_and_keeps_no_token():
    async with gateway(ScriptedUpstream(), token=TOKEN) as door, web(door.url) as http:
        assert "set-cookie" not in (await http.post("/login", data={"token": "no"})).headers
        cookie = (await http.post("/login", data={"token": TOKEN})).headers["set-cookie"]
        assert "HttpOnly" in cookie and TOKEN not in cookie
        assert (await http.get("/api/state")).status_code == 200


@pytest.mark.parametrize("origin", ["http://foreign.invalid", "null", "http://127.0.0.1:1", ""])
async def test_a_foreign_page_can_neither_start_turns_nor_change_settings(origin):
    async with gateway(ScriptedUpstream()) as door, web(door.url, headers={"origin": origin}) as http:
        assert (await http.post("/api/config", json={"auto_verify": True})).status_code == 403
        assert await refusal(door.url, extra_headers=[(b"origin", origin.encode())]) == 403
        assert not door.node.settings.auto_verify


async def test_hosts_and_origins_are_let_in_only_by_name():
    named = {"allowed_hosts": ["Turnward.Example"], "allowed_origins": ["https://app.example/"]}
    async with gateway(ScriptedUpstream(), **named) as door, web(door.url) as http:
        for headers, status in [
            ({"host": "rebound.invalid", "origin": "http://rebound.invalid"}, 403),
            ({"host": "turnward.example", "origin": "https://turnward.example"}, 200),
            ({"origin": "https://app.example"}, 200),
            ({"origin": door.url}, 200),
        ]:
            assert (await http.get("/api/state", headers=headers)).status_code == status


async def test_no_client_can_read_a_key_or_choose_the_upstream():
    upstream = ScriptedUpstream(Reply('{"error":{"message":"Bad key sk-upstream-key"}}', status=401))
    async with (
        gateway(upstream, api_key="sk-upstream-key", token=TOKEN) as door,
        web(door.url, headers=BEARER) as http,
        socket(door.url, extra_headers=list(BEARER.items())) as ws,
    ):
        await ws.start()
        seen = [str(await ws.last())]
        seen += [(await http.get(path)).text for path in ("/api/state", "/api/config", "/metrics")]
        for patch in ({"base_url": "http://x.invalid"}, {"verifier": {"api_key": "k"}}, {"token": "t"}):
            assert (await http.post("/api/config", json=patch)).status_code == 400
    assert "Bad key" in seen[0]
    assert not any("sk-upstream-key" in text or TOKEN in text for text in seen)
