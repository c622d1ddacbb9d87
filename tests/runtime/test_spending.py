"""What was sent is counted, and a dry run is counted nowhere."""

import re

import pytest

import turnward
from tests.support import (
    ASK,
    LOOP,
    MASTER,
    PATHS,
    asking,
    bearer,
    chunk,
    ending,
    gateway,
    messages_reply,
    scripted,
    sse,
    tenant,
    web,
)
from turnward.testing import Reply, ScriptedUpstream


async def test_a_cut_messages_stream_is_billed_the_input_that_the_server_reported():
    looping = messages_reply(
        {"type": "text", "text": "Let me check again. " * 9}, stop=None, input_tokens=50_000
    )
    async with scripted(looping, api="messages") as (rt, _):
        ended = await ending(rt, "Why?")
    assert (ended.outcome, ended.usage.input_tokens, ended.usage.estimated) == ("guarded", 50_000, True)
    assert ended.usage.output_tokens > 20


async def test_a_cut_stream_is_billed_what_came_after_its_last_usage():
    early = chunk(content="Well. ") | {"usage": {"prompt_tokens": 700, "completion_tokens": 1}}
    async with scripted(Reply(raw=sse(early, chunk(content="Let me check again. " * 9)), hang=True)) as (
        rt,
        _,
    ):
        usage = (await ending(rt, "Why?")).usage
    assert (usage.input_tokens, usage.output_tokens > 20) == (700, True)


async def test_the_declared_tools_count_in_a_prompts_estimate():
    tool = {"name": "look", "description": "word " * 8_000}
    async with scripted() as (rt, _):
        assert (await ending(rt, "Why?", tools=[tool], dry_run=True)).usage.input_tokens > 10_000
    async with asking(ScriptedUpstream(LOOP)) as ask:
        cut = await ask("chat", tools=[{"type": "function", "function": tool}])
        counted = await ask.http.post("/v1/messages/count_tokens", json={"messages": ASK, "tools": [tool]})
    assert 10_000 < cut.json()["usage"]["prompt_tokens"] < 11_000
    assert 10_000 < counted.json()["input_tokens"] < 11_000


@pytest.mark.parametrize("stream", [False, True])
async def test_a_dry_run_counts_in_no_metric_chart_or_quota(stream):
    async with (
        gateway(upstream := ScriptedUpstream(), token=MASTER, prices={"input": 1}) as door,
        tenant(door, "ann") as ann,
        web(door.url, headers=bearer(MASTER)) as operator,
    ):
        for path in PATHS.values():
            body = {"input" if "responses" in path else "messages": ASK, "stream": stream}
            response = await ann.http.post(path, json=body | {"turnward": {"dry_run": True}})
            assert "Dry run" in response.text
        await ann.start(dry_run=True, verify=True)
        assert (await ann.last())["usage"]["input_tokens"] > 0
        metrics = (await operator.get("/metrics")).text
        minutes = (await operator.get("/api/overview")).json()["minutes"]
        usage = (await ann.http.get("/api/usage")).json()["tenants"]["ann"]
    assert (upstream.requests, re.findall(r"^turnward_(?:tokens|turns)_total", metrics, re.M)) == ([], [])
    assert sum(minute["turns"] + minute["tokens"] for minute in minutes) == 0
    assert (usage["total"], usage["running"]) == ({"turns": 0, "tokens": 0, "cost": 0}, 0)
    assert usage["period_ends"] == 0


@pytest.mark.parametrize(
    ("options", "drawn"),
    [({"accept": 0.1}, 8), ({"refine": True}, 8), ({"accept": 0, "checks": [bool]}, 8), ({"accept": 0}, 1)],
)
async def test_a_dry_run_counts_the_most_that_accept_could_draw(options, drawn):
    async with scripted() as (rt, upstream):
        verdict = await rt.verify("Why?", 8, dry_run=True, **options)
    assert (verdict.usage.generator.calls, verdict.dry_run, upstream.requests) == (drawn, True, [])


async def test_a_dry_run_neither_reads_nor_fills_the_cache_and_adds_no_history():
    async with scripted() as (rt, _):
        calls = [(await rt.select("Which?", ["a"], dry_run=dry)).calls for dry in (True, False, True, True)]
        await ending(rt, message="Why?", session="s", dry_run=True)
        assert await rt.messages("s") == []
    assert calls == [3] * 4


@pytest.mark.parametrize("door", ["python", "proxy"])
async def test_candidates_that_share_a_large_prompt_each_send_it_whole_with_their_own_seed(door):
    prompt = "Which é? " * 40_000
    verify = {"n": 3, "strategy": "vote"}
    async with asking(upstream := ScriptedUpstream("1", "2", "3")) as ask:
        if door == "proxy":
            await ask(
                "chat", messages=[{"role": "user", "content": prompt}], seed=5, turnward={"verify": verify}
            )
        else:
            await ending(turnward.Runtime(ask.door.node), prompt, params={"seed": 5}, verify=verify)
    assert sorted((r.body["seed"], r.prompt == prompt) for r in upstream.requests) == [
        (5, True),
        (6, True),
        (7, True),
    ]
