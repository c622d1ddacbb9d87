"""The proxy, through the `openai` SDK."""

import json
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

import openai
import pytest
import trio
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support import ASK, HANG, LOOK, LOOP, calls_look, chunk, gateway, sse, streamed, tcp, web
from turnward.testing import Reply, ScriptedUpstream

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
THINKING_LOOP = Reply(reasoning="Wait, let me check again. " * 20, hang=True)
both_ways = pytest.mark.parametrize("stream", [False, True])


def _complete(client, stream, **fields):
    fields = {"model": "m", "messages": ASK, **fields}
    if not stream:
        return client.chat.completions.create(**fields).to_dict()
    state = ChatCompletionStreamState()
    extra = {}
    for part in client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **fields):
        list(state.handle_chunk(part))
        extra |= part.model_extra
    return state.current_completion_snapshot.to_dict() | extra


@asynccontextmanager
async def proxied(upstream, stream=False, **settings):
    async with gateway(upstream, token="t0ken", **settings) as door:
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=f"{door.url}/v1", api_key="t0ken", max_retries=0, http_client=http
        ) as sdk:
            door.sdk = sdk
            door.ask = lambda **fields: trio.to_thread.run_sync(partial(_complete, sdk, stream, **fields))
            yield door


async def posted(reply, **fields):
    async with gateway(ScriptedUpstream(reply)) as door, web(door.url) as http:
        return await http.post("/v1/chat/completions", json={"model": "m", "messages": ASK, **fields})


def message_of(reply):
    return reply["choices"][0]["message"]


@both_ways
async def test_what_we_do_not_know_passes_through_both_ways(stream):
    token = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": []}
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5, "cost": 0.25}
    head = {"id": "up-1", "object": "chat.completion.chunk", "created": 1, "model": "m-0613", "provider": "P"}
    said = {"index": 0, "delta": {"content": "Hi\u2028", "mood": "glad"}, "logprobs": {"content": [token]}}
    chunks = [chunk(role="assistant", reasoning_content="Hm."), {"choices": [said]}, chunk("content_filter")]
    upstream = ScriptedUpstream(
        Reply(raw=sse(*(head | c for c in [*chunks, {"choices": [], "usage": usage}])))
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [image], "cache_control": {"type": "ephemeral"}}]
    async with proxied(upstream, stream, api_key="upstream-key") as door:
        reply = await door.ask(messages=messages, tools=TOOLS, logprobs=True, extra_body={"top_k": 7})
    [request] = upstream.requests
    [choice] = reply["choices"]
    assert (request.body["messages"], request.body["tools"], request.body["top_k"]) == (messages, TOOLS, 7)
    assert request.headers["authorization"] == "Bearer upstream-key"
    assert {"content": "Hi\u2028", "reasoning_content": "Hm.", "mood": "glad"}.items() <= choice[
        "message"
    ].items()
    assert (choice["finish_reason"], choice["logprobs"]["content"]) == ("content_filter", [token])
    assert (reply["id"], reply["model"], reply["provider"], reply["usage"]) == ("up-1", "m-0613", "P", usage)


async def test_a_plain_turn_streams_as_it_comes_and_lists_models():
    async with proxied(ScriptedUpstream(HANG)) as door:

        def first():
            with door.sdk.chat.completions.create(model="m", messages=ASK, stream=True) as parts:
                return next(parts).choices[0].delta.content, [model.id for model in door.sdk.models.list()]

        assert await trio.to_thread.run_sync(first) == ("Thin", ["scripted"])


@both_ways
async def test_a_loop_ends_as_length_exactly_at_the_hit(stream):
    upstream = ScriptedUpstream(Reply(LOOP.text, forever=LOOP.forever, chunk=9))
    async with proxied(upstream, stream) as door:
        reply = await door.ask()
        await upstream.until(lambda: not upstream.open)
    hit = reply["turnward"]["hit"]
    assert (reply["choices"][0]["finish_reason"], hit["rule"]) == ("length", "cycle")
    assert message_of(reply)["content"] == (LOOP.text + LOOP.forever * 9)[: hit["offset"]]


@both_ways
async def test_tool_calls_arrive_whole_or_not_at_all(stream):
    calls = [("read", {"path": "a.txt"}), ("read", {"path": "b.txt"})]
    looping = Reply(tool_calls=[("read", '{"path": "' + "again and " * 900)])
    upstream = ScriptedUpstream(
        Reply(tool_calls=calls), looping, Reply(tool_calls=calls, finish_reason="length")
    )
    async with proxied(upstream, stream) as door:
        whole, *cut = [await door.ask(tools=TOOLS) for _ in range(3)]
    functions = [call["function"] for call in message_of(whole)["tool_calls"]]
    assert [(f["name"], json.loads(f["arguments"])) for f in functions] == calls
    assert whole["choices"][0]["finish_reason"] == "tool_calls"
    for reply in cut:
        assert (reply["choices"][0]["finish_reason"], message_of(reply).get("tool_calls")) == ("length", None)


@pytest.mark.parametrize(
    ("stream", "first", "has_gone_out"),
    [
        (True, THINKING_LOOP, False),
        (True, LOOP, True),
        (True, Reply("<think>", forever=LOOP.forever), True),
        (False, LOOP, False),
    ],
)
async def test_a_retry_shows_only_if_text_has_gone_out(stream, first, has_gone_out):
    upstream = ScriptedUpstream(first, "Done.")
    async with proxied(upstream, stream, guard={"on_hit": "retry"}) as door:
        reply = await door.ask()
    content = message_of(reply)["content"]
    assert (reply["choices"][0]["finish_reason"], content.endswith("Done.")) == ("stop", True)
    assert ("[turnward cut a loop" in content, content.count("check") > 1) == (has_gone_out, has_gone_out)


@both_ways
async def test_a_loop_of_tool_calls_is_seen_in_the_history(stream):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    step = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "x"},
    ]
    upstream = ScriptedUpstream("fine")
    async with proxied(upstream, stream) as door:
        replies = [await door.ask(messages=ASK + step * steps, tools=TOOLS) for steps in (4, 5)]
    assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["stop", "length"]
    assert (replies[1]["turnward"]["hit"]["rule"], len(upstream.requests)) == ("tool_cycle", 1)


@both_ways
@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"auto_verify": True}, {}),
        ({"auto_verify": True}, {"tools": TOOLS}),
        ({}, {"model": "m+verify3"}),
        ({}, {"extra_body": {"turnward": {"verify": {"n": 3}}}}),
    ],
)
async def test_a_verified_answer_is_the_best_and_its_usage_covers_every_call(stream, settings, fields):
    upstream = ScriptedUpstream("poor", "good", LOOP, judge=lambda text: 0.9 if text == "good" else 0.1)
    async with proxied(upstream, stream, **settings) as door:
        reply = await door.ask(**fields)
    assert (message_of(reply)["content"], reply["choices"][0]["finish_reason"]) == ("good", "stop")
    assert reply["turnward"]["verdict"]["verified"]
    assert reply["usage"]["prompt_tokens"] >= 10 * (len(upstream.requests) - 1)
    assert all(r.body["model"] == "m" and "turnward" not in r.body for r in upstream.requests)


@both_ways
async def test_under_auto_verify_a_step_that_calls_tools_passes_untouched(stream):
    upstream = ScriptedUpstream(Reply("Looking.", tool_calls=[("read", {})]))
    async with proxied(upstream, stream, auto_verify=True) as door:
        message = message_of(await door.ask(tools=TOOLS))
    assert (message["content"], len(message["tool_calls"]), len(upstream.requests)) == ("Looking.", 1, 1)


@both_ways
async def test_an_upstream_error_keeps_its_status_body_and_retry_after(stream):
    body = {"error": {"message": "Slow down.", "code": "rate_limit_exceeded"}}
    upstream = ScriptedUpstream(Reply(json.dumps(body), status=429, headers={"retry-after": "7"}))
    async with proxied(upstream, stream) as door:
        with pytest.raises(openai.RateLimitError) as raised:
            await door.ask()
    response = raised.value.response
    assert (response.json(), response.headers["retry-after"], len(upstream.requests)) == (body, "7", 1)


async def test_a_waiting_client_gets_keep_alives_and_then_an_error_in_the_stream():
    async with gateway(ScriptedUpstream(HANG), idle_timeout_ms=2_500) as door, web(door.url) as http:
        body = {"model": "m+verify", "messages": ASK, "stream": True}
        alive, error = (await http.post("/v1/chat/completions", json=body)).text.strip().split("\n\n")
    assert (alive, json.loads(error.removeprefix("data:"))["error"]["code"]) == (": keep-alive", "timeout")


@both_ways
async def test_a_stream_that_breaks_is_an_error_not_a_short_answer(stream):
    async with proxied(ScriptedUpstream(Reply("Half", finish_reason=None)), stream) as door:
        with pytest.raises(openai.APIError, match="finish_reason"):
            await door.ask()


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"n": 2}, "`n`"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"turnward": {"base_url": "http://x.invalid"}}, "base_url"),
        ({"turnward": {"verify": {"generation": "subagent"}}}, "parent turn"),
        ({"model": "m+verify99"}, "<= 64"),
        ({"messages": []}, "messages"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_says_so(extra, named):
    async with proxied(upstream := ScriptedUpstream()) as door:
        with pytest.raises(openai.BadRequestError, match=named):
            await door.ask(extra_body=extra)
    assert not upstream.requests


@both_ways
@pytest.mark.parametrize("phase", ["plain", "generator", "verifier"])
async def test_a_client_that_leaves_stops_all_work(stream, phase):
    upstream = ScriptedUpstream(*("a", "b", "c") if phase == "verifier" else [HANG], verifier=HANG)
    body = json.dumps({"model": "m" if phase == "plain" else "m+verify", "messages": ASK, "stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    async with gateway(upstream) as door:
        async with await tcp(door.url) as client:
            await client.send_all((head + body).encode())
            await upstream.until(lambda: len(upstream.requests) > 3 * (phase == "verifier"))
            [job] = door.turns.live.values()
        await job.life.wait_for_the_end()
        await upstream.until(lambda: not upstream.open)
    assert job.ended.outcome == "cancelled"
    assert len(upstream.requests) <= job.ended.usage.calls


async def test_requests_group_by_header_or_by_conversation():
    later = [*ASK, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
    async with proxied(ScriptedUpstream()) as door:
        replies = [
            await door.ask(),
            await door.ask(messages=later),
            await door.ask(messages=later[2:]),
            await door.ask(extra_headers={"X-Turnward-Session": "mine"}),
        ]
    first, same, other, named = (reply["turnward"]["session"] for reply in replies)
    assert (first == same != other, named) == (True, "mine")


async def test_a_candidate_that_the_server_aborted_cannot_win():
    replies = Reply("Mercury is abo", finish_reason="abort"), "Venus"
    async with proxied(ScriptedUpstream(*replies, judge=lambda text: 0.5 if text == "Venus" else 1)) as door:
        reply = await door.ask(model="m+verify")
    assert reply["choices"][0]["message"]["content"] == "Venus"
    assert [lost["error"]["code"] for lost in reply["turnward"]["verdict"]["dropped"]] == ["bad_finish"]


@both_ways
async def test_a_refusal_passes_through_verification_unverified(stream):
    refusal = Reply(raw=sse(chunk(refusal="I cannot."), chunk("stop")))
    async with proxied(ScriptedUpstream(refusal), stream) as door:
        reply = await door.ask(model="m+verify")
    assert reply["choices"][0]["message"]["refusal"] == "I cannot."
    assert reply["turnward"]["verdict"]["grading"] == "none"


async def test_the_proxy_does_not_double_a_label_that_every_chunk_repeats():
    response = await posted(streamed(*({"content": part, "channel": "final"} for part in ("Mer", "cury"))))
    message = response.json()["choices"][0]["message"]
    assert (message["content"], message["channel"]) == ("Mercury", "final")


async def test_the_proxy_passes_on_unknown_fields_of_a_tool_call():
    response = await posted(calls_look(signature="abc"), tools=[{"type": "function", "function": LOOK}])
    [call] = response.json()["choices"][0]["message"]["tool_calls"]
    assert call.get("signature") == "abc"


async def test_the_proxy_passes_on_the_servers_request_id_and_rate_limits():
    headers = {"x-request-id": "req_1", "x-ratelimit-remaining-requests": "7"}
    response = await posted(Reply("Mercury", headers=headers))
    assert {name: response.headers.get(name) for name in headers} == headers


async def test_a_seed_does_not_make_every_candidate_the_same_sample():
    unseeded = count(1_000)

    def sample(request):
        return f"Sample {request.body.get('seed', next(unseeded))}"

    response = await posted(sample, seed=7, turnward={"verify": {"n": 3}})
    if response.status_code != 400:  # To refuse the pair is fair too.
        assert len(set(response.json()["turnward"]["verdict"]["candidates"])) == 3
