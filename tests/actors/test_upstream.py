import gc
import json
import random
from itertools import pairwise

import pytest
import trio

import turnward
from tests.support import HANG, chunk, ending, listening, run, scripted, seeds, sse, text_of
from turnward.protocol.conversation import Thought
from turnward.protocol.draft import Assembler
from turnward.protocol.formats.chat.reader import ChatReader
from turnward.testing import Reply, ScriptedUpstream


@pytest.mark.parametrize("seed", seeds(40))
def test_the_reply_is_the_same_however_the_bytes_and_tokens_are_split(seed):
    rng = random.Random(seed)
    content = " <think>a < b </thin 想</think>x\u2028y\u0085 <think> 🙂\n"
    cuts = [0, *sorted(rng.sample(range(1, len(content)), 12)), len(content)]
    deltas = [chunk(content=content[a:b], reasoning_content=None) for a, b in pairwise(cuts)]
    lines = [b"data: " + json.dumps(d, ensure_ascii=False).encode() for d in [*deltas, chunk("stop")]]
    wire = rng.choice([b"\n\n", b"\r\n\r\n", b"\n: keep-alive\n\n"]).join([*lines, b"data: [DONE]"])
    reader = ChatReader()
    assembler = Assembler(reader.reply, 1_000)
    frames = []
    while wire:
        size = rng.randint(1, 30)
        frames += reader.feed(wire[:size])
        wire = wire[size:]
    for frame in frames + reader.flush():
        assembler.add(frame.parts)
    completion = assembler.reply()
    assert (completion.text_of(Thought), completion.text) == (
        "a < b </thin 想",
        "x\u2028y\u0085 <think> 🙂\n",
    )


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_answer_and_tool_calls_are_separate_streams(field):
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    raw = sse(chunk(**{field: "hm"}), chunk(content="hi"), chunk(tool_calls=[call]), chunk("stop"))
    async with scripted(Reply(raw=raw)) as (rt, _):
        events = await run(rt)
    assert [text_of(events, stream) for stream in ("reasoning", "answer", "tool")] == ["hm", "hi", "{}"]


@pytest.mark.parametrize(
    ("tail", "code"),
    [
        ([], "upstream_unavailable"),
        (
            [chunk(tool_calls=[{"id": "a", "function": {"arguments": "{"}}]), b"[DONE]"],
            "upstream_unavailable",
        ),
        ([{"error": {"message": "boom"}}, b"[DONE]"], "upstream_unavailable"),
        ([chunk("stop"), {"error": {"message": "boom"}}], "upstream_unavailable"),
        ([chunk("insufficient_system_resource")], "bad_finish"),
        ([b"{nonsense"], "bad_response"),
        ([chunk("length", tool_calls=[{"id": "a", "function": {"arguments": "{"}}])], "cut_tool_call"),
    ],
)
async def test_only_a_good_finish_is_success_and_published_output_is_never_retried(tail, code):
    async with scripted(Reply(raw=[b"".join(sse(chunk(content="Hi"), *tail))])) as (rt, upstream):
        ended = (await run(rt))[-1]
    assert (ended.outcome, ended.error.code, ended.text, len(upstream.requests)) == ("failed", code, "Hi", 1)


@pytest.mark.parametrize(
    ("status", "body", "code", "requests"),
    [
        (500, "oops", "upstream_unavailable", 3),
        (429, '[{"error":{"message":"slow"}}]', "rate_limited", 3),
        (429, '{"error":{"type":"insufficient_quota"}}', "out_of_credit", 1),
        (400, '{"object":"error","message":"maximum context length is 8"}', "context_overflow", 1),
        (401, '{"error":{"message":"bad key sk-secret-1"}}', "upstream_unauthorized", 1),
    ],
)
async def test_only_what_is_retryable_is_retried(autojump_clock, status, body, code, requests):
    async with scripted(Reply(body, status=status), api_key="sk-secret-1") as (rt, upstream):
        ended = (await run(rt))[-1]
    assert (ended.error.code, len(upstream.requests)) == (code, requests)
    assert "sk-secret-1" not in repr(ended)


async def test_retry_after_is_honoured(autojump_clock):
    async with scripted(Reply(status=429, headers={"retry-after": "30"}), "ok") as (rt, _):
        assert (await run(rt))[-1].text == "ok"
        assert 30 <= trio.current_time() < 31


async def test_keep_alives_do_not_move_the_idle_deadline_but_deltas_do(autojump_clock):
    idle = Reply(raw=sse(chunk(content="Hm")) + [b": keep-alive\n\n", *sse(chunk(content=""))] * 50, delay=50)
    async with scripted(idle, Reply("slow but steady", delay=100)) as (rt, _):
        assert (await run(rt))[-1].outcome == "timed_out"
        assert 170 <= trio.current_time() <= 176
        assert (await run(rt))[-1].outcome == "completed"
        assert "timeout_ms" in (await run(rt, timeout_ms=250_000))[-1].error.message


@pytest.mark.parametrize(
    ("url", "model", "generator", "verifier"),
    [
        ("https://api.openai.com/v1", "gpt-5.5", {"max_completion_tokens": 9}, {"reasoning_effort": "none"}),
        ("https://openrouter.ai/api/v1", "m", {"max_tokens": 9}, {"provider": {"require_parameters": True}}),
        ("http://localhost:11434/v1", "m", {"max_tokens": 9}, {"top_logprobs": 20, "temperature": 1}),
    ],
)
async def test_each_server_is_asked_in_its_dialect(url, model, generator, verifier):
    async with scripted("a", base_url=url, model=model, max_output_tokens=9) as (rt, upstream):
        await rt.verify("Why?", n=1)
    first = upstream.requests[0]
    last = upstream.requests[-1]
    assert (first.purpose, last.purpose) == ("generator", "verifier")
    assert generator.items() <= first.body.items()
    assert verifier.items() <= last.body.items()


async def test_thousands_of_cancels_on_real_sockets_leak_no_slot_and_no_generator():
    rng = random.Random(0)
    upstream = ScriptedUpstream(lambda r: "ok" if r.prompt == "last" else HANG)

    async def abandon(rt):
        async with rt.turn("Why?"):
            await trio.sleep(rng.random() * 0.05)

    async with (
        upstream.serve() as url,
        turnward.open_runtime(base_url=url, model="m", limits={"requests": 8}) as rt,
    ):
        for _ in range(40):
            async with trio.open_nursery() as nursery:
                for _ in range(50):
                    nursery.start_soon(abandon, rt)
        assert (await run(rt, "last"))[-1].text == "ok"
        await upstream.until(lambda: not upstream.open)
    gc.collect()  # A ResourceWarning here fails the test.


async def test_a_refused_connection_names_the_server():
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        async with turnward.open_runtime(base_url=url, model="m", limits={"retries": 0}) as rt:
            ended = (await run(rt))[-1]
    assert url in ended.error.message
    assert ended.usage.input_tokens == 0


@pytest.mark.parametrize("heads", [[{"index": 0, "id": "a"}, {"index": 0, "id": "b"}], [{"id": ""}] * 2])
async def test_calls_that_share_an_index_stay_apart(heads):
    calls = [chunk(tool_calls=[head | {"function": {"name": "f", "arguments": "{}"}}]) for head in heads]
    async with scripted(Reply(raw=sse(*calls, chunk("tool_calls")))) as (rt, _):
        first, second = (await run(rt))[-1].tool_calls
    assert (first.function.arguments, second.function.arguments, first.id != second.id) == ("{}", "{}", True)


async def test_an_absurd_usage_fails_only_its_turn():
    usage = {"usage": {"prompt_tokens": 10**400, "completion_tokens": 1}}
    async with scripted(Reply(raw=sse(chunk("stop", content="a"), usage))) as (rt, _):
        assert (await run(rt))[-1].error.code == "bad_response"


async def test_a_web_page_is_named_and_not_retried():
    html = {"content-type": "text/html"}
    async with scripted(Reply(raw=[b"<p>"], headers=html), Reply("A stream", headers=html)) as (rt, _):
        assert "base_url" in (await run(rt))[-1].error.message
        assert (await run(rt))[-1].text == "A stream"


async def test_an_unusable_proxy_variable_is_named(monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1:0")  # Refused before any connection is tried.
    async with turnward.open_runtime(base_url="http://model.invalid", model="m") as rt:
        assert "ALL_PROXY" in (await run(rt))[-1].error.message


@pytest.mark.parametrize(
    "heads",
    [
        [{"index": 0, "id": "a"}, {}],
        [{"id": "a"}, {}],
        [{"index": 0, "id": "a"}, {"index": 0, "id": "b"}],
    ],
)
async def test_fragments_of_one_call_stay_together(heads):
    parts = [
        h | {"function": {"name": "f", "arguments": a}} for h, a in zip(heads, ['{"a":{}', "}"], strict=True)
    ]
    raw = sse(*(chunk(tool_calls=[part]) for part in parts), chunk("tool_calls"))
    async with scripted(Reply(raw=raw)) as (rt, _):
        assert [call.function.arguments for call in (await run(rt))[-1].tool_calls] == ['{"a":{}}']


@pytest.mark.parametrize(
    ("status", "headers", "code"),
    [
        (429, {"retry-after": "Mon, 01 Jan 99999999999 00:00:00 GMT"}, "rate_limited"),
        (302, {"location": "http://xn--/"}, "upstream_unavailable"),
    ],
)
async def test_an_absurd_header_crashes_no_actor(status, headers, code):
    async with scripted(Reply(status=status, headers=headers), limits={"retries": 0}) as (rt, _):
        assert (await run(rt))[-1].error.code == code


async def test_a_request_on_a_connection_that_went_stale_is_sent_again_at_once():
    body = b"".join(sse(chunk("stop", content="ok"), b"[DONE]"))
    asked = []

    async def answers_once(stream):
        received = b""
        async for data in stream:
            received += data
            if received.count(b"POST ") == 2:
                return asked.append("dropped")
            if received.endswith(b"}"):
                asked.append("answered")
                await stream.send_all(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))

    async with (
        listening(answers_once) as url,
        turnward.open_runtime(base_url=url, model="m", limits={"retries": 0}) as rt,
    ):
        assert [(await ending(rt, "Why?")).text for _ in range(2)] == ["ok", "ok"]
    assert asked == ["answered", "dropped", "answered"]


async def test_a_servers_cookie_does_not_go_with_the_next_turn():
    async with scripted(Reply("ok", headers={"set-cookie": "user=first"})) as (rt, upstream):
        await run(rt)
        await run(rt)
        assert not any(client.cookies for client in rt._admin._upstream._pool._idle)
    assert [request.headers.get("cookie") for request in upstream.requests] == [None, None]
