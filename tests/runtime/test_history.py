import pytest
import trio

import turnward
from tests.support import (
    HANG,
    LOOP,
    ending,
    eventually,
    gateway,
    last_conversation,
    run,
    scripted,
    served_before,
    socket,
    web,
)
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
    async with scripted("ok", refusal, refusal, "ok", limits={"history_chars": 1_000}) as (rt, upstream):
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
            return not door.turns.live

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


async def test_a_stored_exchange_survives_a_kill_and_deleting_removes_its_text(tmp_path):
    upstream = ScriptedUpstream("Quite private.")
    args = ("--set", "history=stored", "--set", f"home={tmp_path}/h")
    async with served_before(upstream, *args) as (url, child), socket(url) as client:
        await client.send("start", session="s", message="Hello")
        await client.last()
        child.kill()
    async with served_before(upstream, *args) as (url, _), web(url) as http:
        assert "Quite private." in (await http.get("/api/sessions/s/messages")).text
        await http.delete("/api/sessions/s/messages")
        assert not any(b"Quite private." in file.read_bytes() for file in (tmp_path / "h").iterdir())


async def test_an_exchange_that_cannot_be_stored_fails_its_turn_and_old_ones_expire(tmp_path):
    async with scripted(history="stored", home=tmp_path / "h", history_ttl_s=1) as (rt, _):
        await say(rt, "one")

        async def expired():
            return not await rt.messages("s")

        await eventually(expired)
        (tmp_path / "h/history.sqlite3").write_bytes(b"not a database" * 100)
        assert (await ending(rt, session="s", message="two")).error.code == "store_failed"


async def test_barge_in_after_the_end_reaches_the_next_turn():
    async with scripted("One. Two. Three.") as (rt, upstream):
        async with rt.turn(session="s", message="Count") as turn:
            await turn.result()
        turn.cancel(keep=4)
        await say(rt, "Stop")
    assert sent(upstream) == ["Count", "One.", "Stop"]


async def test_memory_history_has_a_total_limit():
    async with scripted("Hello to you.", limits={"history_bytes": 500}) as (rt, _):
        for session in "abcdef":
            await ending(rt, session=session, message="Hello")
        assert (await rt.messages("a"), len(await rt.messages("f"))) == ([], 2)
