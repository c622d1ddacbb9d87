import pytest
import trio

import turnward
from tests.support import HANG, LOOP, ending, eventually, gateway, last_conversation, run, scripted, socket
from turnward import ToolCalled
from turnward.testing import Reply, ScriptedUpstream


async def wait() -> str:
    await trio.sleep_forever()


async def say(rt, *messages, **options):
    for message in messages:
        await run(rt, None, session="s", message=message, **options)


def sent(upstream, field="content"):
    return [message.get(field) for message in upstream.requests[-1].body["messages"]]


async def test_a_stopped_turn_leaves_a_valid_history_and_replaces_has_no_race():
    async with scripted(Reply(tool_calls=[("wait", {})]), LOOP, "Fine") as (rt, upstream):
        async with rt.turn(session="s", message="one", tools=[wait], turn="old") as old:
            while not isinstance(await anext(old), ToolCalled):
                pass
            with pytest.raises(turnward.TurnwardError, match="replaces"):
                await run(rt, None, session="s", message="too soon")
            await run(rt, None, session="s", message="two", replaces="old")
            assert (await old.result()).error.code == "replaced"
        await run(rt, None, session="s", message="three")
    messages = upstream.requests[-1].body["messages"]
    assert [m["role"] for m in messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
        "user",
    ]
    assert messages[5]["content"].count("check the file") == 1


async def test_history_is_bounded_and_messages_stores_nothing():
    async with scripted(limits={"history_chars": 1_000}) as (rt, upstream):
        for number in range(9):
            await run(rt, None, session="s", message=f"question {number}")
        await run(rt, "aside")
        await run(rt, None, session="s", message="last")
    texts = [message["content"] for message in upstream.requests[-1].body["messages"]]
    assert (texts[-3:], "question 0" in texts, texts[0][:8]) == (
        ["question 8", "ok", "last"],
        False,
        "question",
    )


async def test_deepseek_gets_reasoning_back_for_every_reply_even_a_stopped_one():
    async with scripted(Reply("Yes", reasoning="hm"), LOOP, "Fine", dialect="deepseek") as (rt, upstream):
        await say(rt, "one", "two", "three", tools=[wait])
        assert sent(upstream, "reasoning_content") == [None, "hm", None, " ", None]
        await say(rt, "with no tools")
        assert not any(sent(upstream, "reasoning_content"))


async def test_a_refused_or_oversized_exchange_is_left_out_and_the_rest_stays(caplog):
    refusal = Reply("maximum context length", status=400)
    async with scripted("ok", refusal, "ok", limits={"history_chars": 1_000}) as (rt, upstream):
        await say(rt, "first", "refused", "long " * 300, "last")
    assert sent(upstream) == ["first", "ok", "last"]
    assert "history_chars" in caplog.text


async def test_embedded_callers_share_no_history_by_accident():
    async with scripted() as (rt, _):
        with pytest.raises(turnward.TurnwardError, match="session"):
            await run(rt, None, message="one")


async def test_a_connections_own_history_goes_with_it():
    upstream = ScriptedUpstream(HANG, "ok")
    async with gateway(upstream) as door:
        async with socket(door.url) as ws:
            await ws.send("start", message="secret")
            session = (await ws.until("delta"))[0]["session"]

        async def ended():
            return not door.engine.live

        await eventually(ended)
        async with socket(door.url) as ws:
            await ws.send("start", message="next", session=session)
            await ws.last()
    assert sent(upstream) == ["next"]


async def test_a_dry_run_leaves_the_history_alone():
    async with turnward.open_runtime(transport=(upstream := ScriptedUpstream())) as rt:
        await ending(rt, message="What would it cost?", session="s", dry_run=True)
        await ending(rt, message="Why?", session="s")
    assert last_conversation(upstream) == ["Why?"]


async def test_a_message_that_met_an_outage_can_be_sent_again_without_doubling():
    upstream = ScriptedUpstream(Reply("Overloaded", status=503), "Because")
    async with turnward.open_runtime(transport=upstream, limits={"retries": 0}) as rt:
        outcomes = [(await ending(rt, message="Why?", session="s")).outcome for _ in range(2)]
    assert outcomes == ["failed", "completed"]
    assert last_conversation(upstream) == ["Why?"]
