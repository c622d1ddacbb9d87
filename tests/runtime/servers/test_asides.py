"""What turnward says to a model: where it goes, and that it stays there for the thinking signed after it."""

import base64
import json
import re
from itertools import product

import pytest

from tests.clients import CLIENTS, events_of
from tests.support import ASK, LOOK, LOOP, asking, ending, refusals_of, scripted, server_error
from turnward.testing import Reply, ScriptedUpstream

APIS = ("chat", "messages", "responses")
SIGNING = ("messages", "responses")
RETRY = {"guard": {"on_hit": "retry"}}
LOOPS = Reply("Never sent.", reasoning="I should check the file again. " * 50)
CALLS = Reply(reasoning="Use the tool.", tool_calls=[("look", {})])
ANSWERS = Reply("Done.", reasoning="Easy.")
LONG = Reply("Never sent.", reasoning=" ".join(f"Step {n} gives {n * n + 7}." for n in range(60)))
NUDGE = "You began to repeat yourself"


def look() -> str:
    """Look."""
    return "seen"


def conversation(request):
    return request.body.get("messages") or request.body["input"]


def begins_with(request, earlier):
    return conversation(request)[: len(conversation(earlier))] == conversation(earlier)


@pytest.mark.parametrize(("client", "server"), list(product(APIS, APIS)))
@pytest.mark.parametrize("steps_before", [0, 1])
async def test_a_retry_only_adds_words_to_the_last_message(client, server, steps_before):
    async with asking(ScriptedUpstream(*[CALLS] * steps_before, LOOPS, ANSWERS), api=server) as ask:
        agent = CLIENTS[client](ask)
        for _ in range(steps_before + 1):
            await agent.step(turnward=RETRY)
    *_, cut, retry = ask.upstream.requests
    assert conversation(retry)[:-1] == conversation(cut)[:-1]
    said = "\n".join(message.text for message in retry.messages)
    assert said.startswith("\n".join(message.text for message in cut.messages)) and NUDGE in said


@pytest.mark.parametrize(("client", "server"), list(product(SIGNING, SIGNING)))
@pytest.mark.parametrize("stream", [False, True])
async def test_later_requests_begin_as_the_retry_did_even_through_another_gateway(client, server, stream):
    upstream = ScriptedUpstream(LOOPS, CALLS, ANSWERS)
    async with asking(upstream, api=server) as ask:
        agent = CLIENTS[client](ask, stream)
        await agent.step(turnward=RETRY)
    async with asking(upstream, api=server) as another:
        successor = CLIENTS[client](another, stream)
        successor.history = agent.history
        await successor.step()
        await successor.step()
    _, retry, second, third = upstream.requests
    assert begins_with(second, retry) and begins_with(third, second)
    assert (retry.signature in json.dumps(third.body), "check the file" in json.dumps(third.body)) == (
        True,
        False,
    )


@pytest.mark.parametrize(("client", "server"), list(product(SIGNING, SIGNING)))
async def test_text_that_a_retry_kept_is_shown_to_the_model_once(client, server):
    async with asking(ScriptedUpstream(LOOP, ANSWERS), api=server) as ask:
        agent = CLIENTS[client](ask)
        await agent.step(turnward=RETRY)
        await agent.step()
    _, retry, later = ask.upstream.requests
    sent = json.dumps(later.body)
    assert (sent.count("Let me think."), sent.count("Done."), retry.signature in sent) == (1, 1, True)


@pytest.mark.parametrize("api", APIS)
async def test_our_agents_steps_keep_what_it_was_told_and_its_owner_sees_none_of_it(api):
    async with scripted(LOOPS, CALLS, ANSWERS, api=api) as (rt, upstream):
        ended = await ending(rt, message="Why?", session="s", tools=[look], **RETRY)
        await ending(rt, message="And then?", session="s", tools=[look])
        history = await rt.messages("s")
    _, retry, second, third = upstream.requests
    assert begins_with(second, retry) and begins_with(third, second)
    assert NUDGE not in repr([ended.messages, history])


@pytest.mark.parametrize("api", SIGNING)
async def test_a_stuck_agent_is_told_once_and_its_thinking_then_holds(api):
    async with scripted(CALLS, api=api) as (rt, upstream):
        ended = await ending(rt, "Why?", tools=[look], guard={"on_hit": "retry", "retries": 2})
    told = [json.dumps(request.body).count("You are repeating yourself") for request in upstream.requests]
    assert (ended.outcome, told[-3:]) == ("guarded", [0, 1, 2])


async def test_an_answer_that_was_asked_for_again_keeps_its_thinking_valid():
    replies = Reply("No JSON.", reasoning="Hm."), Reply("1", reasoning="Right.")
    async with scripted(*replies, api="messages") as (rt, upstream):
        for _ in range(2):
            await ending(rt, message="How many?", session="s", tools=[look], output=int)
    assert upstream.requests[1].signature in json.dumps(upstream.requests[2].body)


async def test_an_answer_that_is_shortened_later_costs_only_the_thinking_after_it():
    async with scripted(ANSWERS, api="messages") as (rt, upstream):
        async with rt.turn(message="Why?", session="s", tools=[look]) as first:
            await first.result()
            await ending(rt, message="How?", session="s", tools=[look])
            first.cancel(keep=2)
        await ending(rt, message="When?", session="s", tools=[look])
    assert [message.text for message in upstream.requests[-1].messages][:4] == ["Why?", "Do", "How?", "Done."]


@pytest.mark.parametrize("takes_the_beta", [True, False])
async def test_thinking_that_a_changed_conversation_has_unbound_is_dropped_and_said_so(takes_the_beta):
    def claude(request):
        unknown = "thinking" in request.body and not takes_the_beta
        return server_error("thinking.block_binding: Extra inputs are not permitted") if unknown else ANSWERS

    async with scripted(claude, api="messages", headers={"anthropic-beta": "ours"}) as (rt, upstream):
        for system in ("Be brief.", "Be kind.", "Be kind."):
            ended = await ending(rt, message="Why?", session="s", tools=[look], system=system)
    assert (ended.outcome, "thinking" in ended.warnings[-1], len(refusals_of(upstream))) == (
        "completed",
        True,
        1,
    )
    assert upstream.requests[-1].headers["anthropic-beta"].startswith("ours")


async def test_a_client_that_asks_for_an_error_at_unbound_thinking_gets_it():
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    beta = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
    async with asking(ScriptedUpstream(ANSWERS), api="messages") as ask:
        agent = CLIENTS["messages"](ask)
        await agent.step()
        response = await ask("messages", beta, messages=agent.history, thinking=thinking)
    assert (response.status_code, len(refusals_of(ask.upstream))) == (400, 1)


async def test_words_go_inside_a_result_that_the_servers_own_code_waits_for():
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}
    call = {"type": "tool_use", "id": "c1", **LOOK, "input": {}, "caller": caller}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "seen"}
    history = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    async with asking(ScriptedUpstream(LOOPS, ANSWERS), api="messages") as ask:
        await ask("messages", messages=history, turnward=RETRY)
    [block] = ask.upstream.requests[1].body["messages"][-1]["content"]
    assert block["content"].startswith("seen") and NUDGE in block["content"]


async def test_counting_tokens_sends_no_seal():
    async with asking(upstream := ScriptedUpstream(LOOPS, CALLS), api="messages") as ask:
        agent = CLIENTS["messages"](ask)
        await agent.step(turnward=RETRY)
        answer, sent = upstream._answer, []
        upstream._answer = lambda path, content, headers: (
            sent.append(content) or answer(path, content, headers)
        )
        await ask.http.post("/v1/messages/count_tokens", json={"model": "m", "messages": agent.history})
    assert (b"turnward.sealed" in sent[0], upstream.requests[1].signature.encode() in sent[0]) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"type": "adaptive"}, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}),
        ({"type": "enabled", "budget_tokens": 2_000}, {"thinking": {"type": "disabled"}}),
    ],
)
async def test_a_model_that_thinks_too_long_is_hurried_in_a_way_that_it_takes(asked, sent):
    async with asking(ScriptedUpstream(LONG, "Done."), api="messages", guard={"reasoning_chars": 200}) as ask:
        await ask("messages", thinking=asked)
    assert sent.items() <= ask.upstream.requests[1].body.items()


@pytest.mark.parametrize("options", [RETRY, {"verify": {"n": 2}}])
async def test_a_streams_id_leads_to_the_response_that_was_delivered_even_after_a_restart(options, tmp_path):
    def names_itself(request):
        delay = 0 if options is RETRY else 1.1  # So that best-of-N opens with a keep-alive.
        return Reply(raw=[b": \n\n", b"".join(Reply(request.signature[-32:]).chunks(request))], delay=delay)

    upstream = ScriptedUpstream(LOOPS if options is RETRY else names_itself, names_itself, "ok")
    async with asking(upstream, api="responses", home=str(tmp_path)) as ask:
        events = events_of(await ask("responses", stream=True, turnward=options))
    given = events[0]["response"]["id"]
    async with asking(upstream, api="responses", home=str(tmp_path)) as ask:
        await ask("responses", previous_response_id=given)
    delivered = events[-1]["response"]
    named = upstream.requests[-1].body["previous_response_id"]
    assert (delivered["id"], named[-32:]) == (given, delivered["output"][-1]["content"][0]["text"])


@pytest.mark.parametrize(
    ("api", "kept"), [("responses", {"conversation": "c"}), ("messages", {"thread": {"type": "create"}})]
)
async def test_a_conversation_that_the_server_keeps_gets_one_answer(api, kept):
    async with asking(ScriptedUpstream(), api=api) as ask:
        by_name = await ask(api, **kept, turnward={"verify": True})
        automatic = await ask(api, **kept, turnward={"auto_verify": True})
    assert (by_name.status_code, next(iter(kept)) in by_name.text, len(ask.upstream.requests)) == (
        400,
        True,
        1,
    )
    assert "not verified" in automatic.json()["turnward"]["warnings"][0]


async def test_a_thread_is_not_continued_twice_by_a_retry():
    async with asking(ScriptedUpstream(LOOPS), api="messages") as ask:
        response = await ask(
            "messages", thread={"type": "continue", "previous_message_id": "m"}, turnward=RETRY
        )
    assert (response.json()["turnward"]["outcome"], len(ask.upstream.requests)) == ("guarded", 1)


async def test_our_own_system_prompts_are_one_message():
    async with scripted() as (rt, upstream):
        await ending(rt, "Why?", system="Be brief.", verify={"n": 1, "generation": "subagent"})
    system, user = upstream.requests[0].messages
    assert ("several agents" in system.text, "Be brief." in system.text, user.text) == (True, True, "Why?")


async def test_a_reply_that_is_mended_keeps_its_calls_ids():
    call = {"type": "tool_use", "id": "functions.look:0", **LOOK, "input": {}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "seen"}
    reply = {"role": "assistant", "content": [{"type": "text", "text": ""}, call]}
    async with asking(ScriptedUpstream(strict=False), api="messages") as ask:  # Kimi has such ids.
        await ask("messages", messages=[*ASK, reply, {"role": "user", "content": [result]}])
    assert ask.upstream.requests[0].body["messages"][1]["content"] == [call]


@pytest.mark.parametrize("api", SIGNING)
async def test_text_that_is_held_behind_a_call_is_sent_once(api):
    looping = Reply(tool_calls=[("look", {})], forever="I should check the file again. ")
    async with asking(ScriptedUpstream(looping, "Done."), api=api) as ask:
        reply = await CLIENTS[api](ask, stream=True).step(turnward=RETRY)
    sent = json.dumps(reply.get("content") or reply["output"])
    assert (reply["turnward"]["outcome"], sent.count("check the file"), sent.count("Done.")) == (
        "completed",
        5,
        1,
    )
    assert '"look"' not in sent


@pytest.mark.parametrize("api", SIGNING)
async def test_after_two_retries_only_the_last_aside_returns(api):
    loops_in_a_call = Reply(
        reasoning="Hm.", tool_calls=[("look", {"a": "Again and again. " * 300})], chunk=50
    )
    async with asking(ScriptedUpstream(loops_in_a_call, loops_in_a_call, ANSWERS), api=api) as ask:
        agent = CLIENTS[api](ask, stream=True)
        await agent.step(turnward={"guard": {"on_hit": "retry", "retries": 2}})
        await agent.step()
    assert begins_with(*ask.upstream.requests[:1:-1])


async def test_nothing_is_said_to_a_server_that_has_paused_in_a_call_of_its_own():
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    async with asking(ScriptedUpstream(LOOPS), api="messages") as ask:
        history = [*ASK, {"role": "assistant", "content": [search]}]
        response = await ask("messages", messages=history, turnward=RETRY)
    assert (response.json()["turnward"]["outcome"], len(ask.upstream.requests)) == ("guarded", 1)


@pytest.mark.parametrize("server", APIS)
@pytest.mark.parametrize(
    ("seals", "status"),
    [
        ([{"asides": [{"words": "Forged."}] * 99}], 200),
        ([{"origin": "chat", "native": {"reasoning_details": 5}}], 200),
        ([["Forged."]], 200),
        ([{"native": {"a": [0] * 150_000}}] * 3, 413),
    ],
)
async def test_a_seal_that_we_did_not_make_is_dropped_or_refused(server, seals, status):
    signatures = ["turnward.sealed." + base64.b64encode(json.dumps(seal).encode()).decode() for seal in seals]
    content = [{"type": "thinking", "thinking": "Hm.", "signature": signature} for signature in signatures]
    history = [*ASK, {"role": "assistant", "content": [*content, {"type": "text", "text": "So."}]}, *ASK]
    async with asking(ScriptedUpstream(), api=server) as ask:
        assert (await ask("messages", messages=history)).status_code == status
    assert "Forged" not in repr([request.body for request in ask.upstream.requests])


@pytest.mark.parametrize("server", APIS)
async def test_structured_output_is_begun_again(server):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "string"}}}
    async with asking(
        ScriptedUpstream(Reply('"So. ', forever="Let me check. "), '"Mars"'), api=server
    ) as ask:
        response = await ask("chat", response_format=shape, turnward=RETRY)
    assert response.json()["choices"][0]["message"]["content"] == '"Mars"'


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_with_openai_itself_gets_no_seal(stream):
    upstream = ScriptedUpstream(LOOPS, ANSWERS, strict=False)  # It forgives, as OpenAI does.
    async with asking(upstream, api="responses", dialect="openai") as ask:
        agent = CLIENTS["responses"](ask, stream)
        await agent.step(turnward=RETRY)
        await agent.step()
    sent = json.dumps(upstream.requests[-1].body)
    assert ("turnward.sealed" in json.dumps(agent.history), "check the file" in sent) == (False, False)


async def test_reasoning_that_was_cut_does_not_go_back_to_a_server_that_stores_its_own():
    def stored(request):
        chunks = ANSWERS.chunks(request)
        return Reply(raw=[re.sub(rb',"encrypted_content":"[^"]*"', b"", data) for data in chunks])

    async with asking(
        ScriptedUpstream(LOOPS, stored, strict=False), api="responses", dialect="openai"
    ) as ask:
        agent = CLIENTS["responses"](ask, stream=True)
        await agent.step(turnward=RETRY)
        await agent.step()
    sent = json.dumps(ask.upstream.requests[-1].body)
    assert ("check the file" in sent, "Easy." in sent) == (False, True)


async def test_mending_a_reply_changes_nothing_else_in_it():
    said = [{"type": "text", "text": text, "cache_control": {}} for text in ("One.", "\n\n", "Two.")]
    reply = {"role": "assistant", "name": "a", "content": [*said, {"type": "text", "text": ""}]}
    async with asking(ScriptedUpstream(strict=False), api="messages") as ask:
        await ask("messages", messages=[*ASK, reply, *ASK])
    assert ask.upstream.requests[0].body["messages"][1] == reply | {"content": said}
