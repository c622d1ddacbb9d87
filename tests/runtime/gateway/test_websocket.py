import msgspec
import pytest

from tests.support import ASK, HANG, LOOP, gateway, socket
from turnward.testing import ScriptedUpstream


async def test_many_turns_share_a_connection_and_a_cancel_stops_only_its_own():
    upstream = ScriptedUpstream(HANG, HANG, LOOP)
    async with gateway(upstream) as door, socket(door.url) as ws:
        await ws.start("a")
        await ws.start("b")
        await upstream.until(lambda: upstream.open == 2)
        await ws.start("c")
        hit, ended = [event for event in await ws.until("ended") if event["turn"] == "c"][-2:]
        assert (hit["rule"], hit["cancelled"], ended["outcome"]) == ("cycle", True, "guarded")
        await ws.send("cancel", "a")
        ended = await ws.last()
        assert (ended["turn"], ended["outcome"]) == ("a", "cancelled")
        await upstream.until(lambda: upstream.open == 1)


async def test_a_disconnect_stops_the_connections_turns():
    upstream = ScriptedUpstream(HANG)
    async with gateway(upstream) as door:
        async with socket(door.url) as ws:
            await ws.start(verify={"n": 3})
            await upstream.until(lambda: upstream.open == 3)
        await upstream.until(lambda: upstream.open == 0)
    assert len(upstream.requests) == 3


async def test_messagepack():
    async with (
        gateway(ScriptedUpstream("hi")) as door,
        socket(door.url, subprotocols=["turnward.v1.msgpack"]) as ws,
    ):
        await ws.raw.send_message(msgspec.msgpack.encode({"type": "start", "turn": "t", "messages": ASK}))
        events = [msgspec.msgpack.decode(await ws.raw.get_message()) for _ in range(3)]
    assert [(event["type"], event["seq"]) for event in events] == [("started", 0), ("delta", 1), ("ended", 2)]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"base_url": "http://elsewhere.invalid"}, "bad_message"),
        ({"messages": []}, "bad_message"),
        ({"verify": {"n": 0}}, "bad_setting"),
        ({"verify": {"criteria": "/etc/hostname"}}, "bad_criteria"),
        ({"turn": "running"}, "duplicate_turn"),
    ],
)
async def test_an_error_refuses_one_command_and_leaves_the_rest_alone(fields, code):
    upstream = ScriptedUpstream(HANG, "fine")
    async with gateway(upstream) as door, socket(door.url) as ws:
        await ws.start("running")
        await upstream.until(lambda: upstream.open)
        await ws.start(**fields)
        error = await ws.last()
        assert (error["code"], error["turn"]) == (code, fields.get("turn", "t"))
        await ws.start("next")
        assert ((await ws.last())["text"], door.turns.live.keys() != set()) == ("fine", True)


async def test_a_cancel_that_forgets_its_session_is_told_so():
    async with gateway(ScriptedUpstream(HANG)) as door, socket(door.url) as ws:
        await ws.start(session="s")
        await ws.send("cancel")
        assert "`session`" in (await ws.last())["message"]
