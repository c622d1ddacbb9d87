"""A cut must not end the work: retries inside a stream, and summaries that come whole or not at all."""

import json
from itertools import product

import pytest

from tests.clients import CLIENTS, events_of
from tests.data_that_repeats import SUMMARY
from tests.support import ASK, LOOP, asking
from turnward.testing import Reply, ScriptedUpstream

APIS = ("chat", "messages", "responses")
every_pair = pytest.mark.parametrize(("client", "server"), list(product(APIS, APIS)))
RETRY = {"guard": {"on_hit": "retry"}}
LINE = "\n\n[turnward cut a loop here. The reply goes on.]\n\n"


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    parts = reply.get("content") or [part for item in reply["output"] for part in item.get("content") or ()]
    return "".join(part.get("text", "") for part in parts if part["type"].endswith("text"))


@every_pair
@pytest.mark.parametrize(("first_thinks", "second_thinks"), list(product(["", "Hm."], ["", "Right."])))
async def test_the_client_gets_the_text_so_far_a_line_and_the_rest(
    client, server, first_thinks, second_thinks
):
    loops = Reply("First, the cause. ", reasoning=first_thinks, forever="It goes round. ")
    rest = Reply("Then the cure.", reasoning=second_thinks, tool_calls=[("look", {"a": "1"})])
    async with asking(ScriptedUpstream(loops, rest, Reply("Done.", reasoning="Easy.")), api=server) as ask:
        agent = CLIENTS[client](ask, stream=True)
        reply = await agent.step(turnward=RETRY)
        await agent.step()  # A strict server takes the reply back, with its signatures.
    before, line, after = text_of(reply).partition(LINE)
    assert (before.count("First, the cause."), line, after) == (1, LINE, "Then the cure.")
    assert reply["turnward"]["outcome"] == "completed"
    _, retry, later = ask.upstream.requests
    assert json.dumps(retry.body).count("It goes round.") == 1
    assert (
        json.dumps(later.body).count("First, the cause.")
        == json.dumps(later.body).count("Then the cure.")
        == 1
    )
    assert "seen" in json.dumps(later.body)


@every_pair
async def test_a_held_call_that_is_cut_is_simply_asked_for_again(client, server):
    loops = Reply(
        "I will look.", reasoning="Hm.", tool_calls=[("look", {"a": "And again. " * 400})], chunk=40
    )
    again = Reply(reasoning="Right.", tool_calls=[("look", {"a": "once"})])
    async with asking(ScriptedUpstream(loops, again, "Done."), api=server) as ask:
        agent = CLIENTS[client](ask, stream=True)
        reply = await agent.step(turnward=RETRY)
        await agent.step()
    sent = json.dumps(agent.history)
    assert (text_of(reply), "And again" in sent, sent.count("once")) == ("I will look.", False, 1)
    assert "That tool call was dropped" in json.dumps(ask.upstream.requests[1].body)


@pytest.mark.parametrize("api", APIS)
async def test_a_reply_that_loops_after_its_retries_is_cut(api):
    async with asking(ScriptedUpstream(LOOP), api=api) as ask:
        reply = await CLIENTS[api](ask, stream=True).step(
            turnward={"guard": {"on_hit": "retry", "retries": 2}}
        )
    assert (reply["turnward"]["outcome"], text_of(reply).count(LINE)) == ("guarded", 2)


@pytest.mark.parametrize(
    ("begun", "fields"),
    [
        ("```py\n", {}),
        ("<write>\n", {}),
        ('{"a": "', {}),
        ('{"a": "', {"response_format": {"type": "json_object"}}),
    ],
)
async def test_no_line_of_ours_lands_inside_what_a_program_will_parse(begun, fields):
    async with asking(ScriptedUpstream(Reply(begun, forever="It goes round. "), "Done.")) as ask:
        response = await ask("chat", stream=True, turnward=RETRY, **fields)
    assert (events_of(response)[-1]["choices"][0]["finish_reason"], len(ask.upstream.requests)) == (
        "length",
        1,
    )


ASKING = {
    "claude code": (
        "messages",
        None,
        "CRITICAL: no tools.\n\nYour task is to create a detailed summary of this conversation.",
    ),
    "codex": ("responses", {"x-codex-turn-metadata": '{"request_kind":"compaction"}'}, "Sum it up."),
    "opencode": ("chat", None, "Here is the conversation so far:\n\n<conversation>\nhi\n</conversation>"),
}
WHOLE = Reply(SUMMARY, chunk=500)
STUMP = Reply("A stump. ", forever="It goes round. ", chunk=50)


async def summary_of(harness, stream, *replies, **fields):
    api, headers, words = ASKING[harness]
    history = {"input" if api == "responses" else "messages": [{"role": "user", "content": words}]}
    async with asking(ScriptedUpstream(*replies), api=api) as ask:
        return await ask(api, headers, stream=stream, **history, **fields)


@pytest.mark.parametrize("harness", ASKING)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("replies", "fields"), [([WHOLE], {}), ([STUMP, WHOLE], {"turnward": RETRY})])
async def test_a_summary_comes_whole(harness, stream, replies, fields):
    response = await summary_of(harness, stream, *replies, **fields)
    assert (json.dumps(SUMMARY) in response.text, "stump" in response.text) == (True, False)


@pytest.mark.parametrize("harness", ASKING)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (STUMP, {}),
        (STUMP, RETRY),
        (Reply("A stump.", finish_reason="length"), {}),
        (Reply("A stump.", hang=True), {"timeout_ms": 50}),
        (Reply(reasoning="Hm."), {}),
        (Reply("A stump.", finish_reason="length"), {"verify": True}),
        (Reply("A stump.", tool_calls=[("look", {})]), {}),
    ],
    ids=["cut", "cut twice", "limit", "deadline", "empty", "verified", "a call"],
)
async def test_a_summary_that_cannot_be_had_whole_fails(harness, stream, reply, options):
    response = await summary_of(harness, stream, reply, turnward=options)
    assert (response.status_code >= 400, "stump" in response.text) == (True, False)


async def test_a_person_may_ask_for_a_summary_of_something_else():
    asked = [{"role": "user", "content": "Your task is to create a detailed summary of this article."}]
    async with asking(ScriptedUpstream(Reply("Half", finish_reason="length"))) as ask:
        assert (await ask("chat", messages=asked)).json()["choices"][0]["finish_reason"] == "length"


async def test_an_agent_that_reads_such_a_prompt_in_a_file_is_not_compacting():
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": ASKING["claude code"][2]}
    messages = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    async with asking(ScriptedUpstream(Reply("Half", finish_reason="length")), api="messages") as ask:
        assert (await ask("messages", messages=messages)).json()["stop_reason"] == "max_tokens"
