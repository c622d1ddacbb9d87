"""Whatever a client or a server sends, its turn has one `ended` and everyone else goes on."""

import errno
import json
import re
from contextlib import suppress

import msgspec
import pytest
import trio
import trio.testing

import turnward
from tests.rig import (
    HEAD,
    LAST,
    chunk,
    event,
)
from tests.support import (
    ASK,
    HANG,
    ending,
    gateway,
    messages_reply,
    scripted,
    socket,
    web,
)
from turnward.actors.turn.sink import Outlet
from turnward.testing import ScriptedUpstream


async def test_a_block_that_chat_cannot_say_is_sent_back_to_its_server_and_left_out_of_messages():
    async def look() -> str:
        return "seen"

    compaction = {"type": "compaction", "content": "A summary."}
    step = messages_reply(
        compaction, {"type": "tool_use", "id": "c", "name": "look", "input": {}}, stop="tool_use"
    )
    async with scripted(step, "Done", api="messages") as (rt, upstream):
        ended = await ending(rt, message="Why?", session="s", tools=[look])
        assert await rt.messages("s") == ended.messages
    assert (ended.outcome, ended.text) == ("completed", "Done")
    assert upstream.requests[-1].body["messages"][1]["content"][0] == compaction


async def over_msgpack(door, **fields):
    async with socket(door.url, subprotocols=["turnward.v1.msgpack"]) as ws:
        await ws.raw.send_message(msgspec.msgpack.encode({"type": "start", "turn": "t", **fields}))
        while (heard := msgspec.msgpack.decode(await ws.raw.get_message()))["type"] not in ("ended", "error"):
            pass
        return heard


async def test_a_message_that_cannot_be_stored_is_refused_before_it_is_paid_for():
    content = [{"type": "text", "text": "Why?", "note": {None: 1}}]
    async with gateway(upstream := ScriptedUpstream("Fine"), api="messages") as door:
        heard = await over_msgpack(door, message={"role": "user", "content": content})
        assert (heard["code"], upstream.requests) == ("bad_message", [])
        assert (await over_msgpack(door, message="Why?"))["text"] == "Fine"


@pytest.mark.parametrize("detach", [False, True])
async def test_an_output_that_the_connection_cannot_carry_fails_only_its_turn(detach):
    async with gateway(ScriptedUpstream(str(2**70))) as door:
        ended = await over_msgpack(door, messages=ASK, output={"type": "integer"}, detach=detach)
    assert (ended["outcome"], ended["error"]["code"], ended["text"]) == ("failed", "bad_output", str(2**70))


async def test_any_number_of_crashes_in_turns_leaves_the_runtime_running():
    def model(request):
        return 1 / 0 if request.prompt == "crash" else "Fine"

    async with scripted(model) as (rt, _):
        assert {(await ending(rt, "crash")).error.code for _ in range(30)} == {"actor_crashed"}
        assert (await ending(rt, "Why?")).text == "Fine"


async def test_replacing_one_turn_admits_only_one_turn_past_the_limit():
    async def replace():
        with suppress(turnward.TurnwardError):
            await ending(rt, "Why?", session="s", replaces="first")

    async with (
        scripted(HANG, limits={"turns": 1}) as (rt, upstream),
        rt.turn("Why?", session="s", turn="first"),
        trio.open_nursery() as nursery,
    ):
        await upstream.until(lambda: upstream.open)
        for _ in range(20):
            nursery.start_soon(replace)
        await trio.testing.wait_all_tasks_blocked()
        assert (upstream.open, len(upstream.requests)) == (1, 2)
        nursery.cancel_scope.cancel()


def test_a_deeply_nested_reply_does_not_end_the_gateway(serve, model):

    def deep(sock, request):
        depth = json.loads(request["body"])["max_output_tokens"]
        item = {"type": "reasoning", "id": "r", "summary": []}
        done = {
            "type": "response.output_item.done",
            "output_index": 0,
            "item": item | {"encrypted_content": "e", "x": 0},
        }
        sock.sendall(
            HEAD
            + event("response.created", response={"id": "r"})
            + event("response.output_item.added", output_index=0, item=item)
            + event(
                "response.reasoning_summary_part.added",
                output_index=0,
                summary_index=0,
                part={"type": "summary_text", "text": ""},
            )
            + event("response.reasoning_summary_text.delta", output_index=0, summary_index=0, delta="Hm.")
            + chunk(
                f"data: {json.dumps(done)}\n\n".replace(
                    '"x": 0', '"x": ' + "[" * depth + "]" * depth
                ).encode()
            )
            + event(
                "response.output_item.added",
                output_index=1,
                item={"type": "message", "id": "m", "content": []},
            )
            + event("response.output_text.delta", output_index=1, content_index=0, delta="Hello.")
            + event("response.completed", response={"id": "r", "status": "completed"})
            + LAST
        )

    gateway = serve(model(deep), api="responses")
    http = gateway.http()
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "hi"}]}
    for depth in range(930, 1_000):
        response = http.post("/v1/messages", json=body | {"max_tokens": depth})
        assert "message_stop" in response.text or '"error"' in response.text
    assert "turnward_restarts_total{" not in http.get("/metrics").text


async def test_a_neighbour_that_cannot_be_linked_is_logged_and_ends_neither(monkeypatch, caplog, tmp_path):
    def no_descriptor(sock):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("socket.socket.dup", no_descriptor)
    settings = {"history": "stored", "home": tmp_path}
    async with scripted("One", **settings) as (first, _), scripted("Two", **settings) as (second, _):
        assert [(await ending(rt, "Why?")).text for rt in (first, second)] == ["One", "Two"]
    assert "could not be linked" in caplog.text


async def test_a_turn_whose_owner_fails_to_take_its_end_is_still_counted(monkeypatch):
    put = Outlet.put

    def put_and_fail(outlet, event):
        put(outlet, event)
        if isinstance(event, turnward.Ended):
            raise RuntimeError

    monkeypatch.setattr(Outlet, "put", put_and_fail)
    async with gateway(ScriptedUpstream("Fine")) as door, socket(door.url) as ws, web(door.url) as http:
        await ws.start()
        await ws.last()
        assert re.search(r'^turnward_turns_total.*"completed".* 1', (await http.get("/metrics")).text, re.M)
