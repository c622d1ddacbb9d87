"""Servers as they are, each by the smallest input that shows its way."""

import json

import httpx
import pytest
import trio

import turnward
from tests.support import chunk, ending, listening, run, scripted, sse, streamed, text_of
from turnward.actors.upstream.pool import Proxies
from turnward.testing import Reply, ScriptedUpstream, grades


def refusal(message, status=400, **fields):
    return Reply(json.dumps({"error": {"message": message, **fields}}), status=status)


def with_usage(reply, **chunk_fields):
    def script(request):
        said = reply(request) if callable(reply) else Reply(reply)
        *chunks, _ = said.chunks(request)
        return Reply(raw=[*chunks, *sse({"choices": [], **chunk_fields}, b"[DONE]")])

    return script


async def look() -> str:
    return "seen"


CALL = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "look", "arguments": "{}"}}]}


class Ollama(ScriptedUpstream):
    context = 4_096

    async def handle_async_request(self, request):
        if request.url.path == "/api/ps":
            return httpx.Response(
                200, json={"models": [{"name": "scripted:latest", "context_length": self.context}]}
            )
        return await super().handle_async_request(request)


@pytest.mark.parametrize(("counted", "size"), [(4_096, 40_000), (2_050, 40_000), (2_050, 4_500)])
@pytest.mark.parametrize("context", [4_096, None])
async def test_a_prompt_that_ollama_cut_is_never_graded_or_cached(counted, size, context):
    usage = {"prompt_tokens": counted, "completion_tokens": 30}
    upstream = Ollama(
        verifier=with_usage(lambda r: grades(r, lambda t: 0.9), usage=usage, system_fingerprint="fp_ollama")
    )
    upstream.context = context
    async with turnward.open_runtime(transport=upstream) as rt:
        for _ in range(2):
            with pytest.raises(turnward.TurnwardError, match=r"candidate \d.*OLLAMA_CONTEXT_LENGTH"):
                await rt.select("Which?", ["a" * size, "b" * size])


async def test_ollama_grades_a_prompt_that_fits_and_an_answer_from_a_cut_one_has_a_warning():
    ollama = {"usage": {"prompt_tokens": 300, "completion_tokens": 30}, "system_fingerprint": "fp_ollama"}
    upstream = Ollama(with_usage("ok", **ollama), verifier=with_usage(lambda r: grades(r, float), **ollama))
    async with turnward.open_runtime(transport=upstream) as rt:
        assert (await rt.select("Which?", ["0.1", "0.9"])).grading == "full"
        assert (await ending(rt, "Why?")).warnings == []
        assert "4096 tokens" in (await ending(rt, "long " * 9_000)).warnings[0]


TOOLS_REFUSED = refusal(
    "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions."
)


@pytest.mark.parametrize(
    ("settings", "refuses", "refused", "requests"),
    [
        (
            {"base_url": "https://eu.api.openai.com/v1", "model": "gpt-5.6"},
            lambda b: "reasoning_effort" not in b,
            TOOLS_REFUSED,
            3,
        ),
        ({}, lambda body: body.get("reasoning_effort") != "none", TOOLS_REFUSED, 4),
        (
            {},
            lambda body: "reasoning" in str(body["messages"]),
            refusal("property 'reasoning' is unsupported"),
            4,
        ),
        (
            {"max_output_tokens": 9},
            lambda body: "max_tokens" in body,
            refusal("'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
            4,
        ),
        (
            {"base_url": "https://r.openai.azure.com/openai/v1", "max_output_tokens": 9},
            lambda b: "max_tokens" in b,
            refusal("no"),
            3,
        ),
        ({}, lambda body: "reasoning_content" in str(body), refusal("no"), 3),
    ],
    ids=["known model", "effort", "reasoning back", "output limit", "azure", "under its own name"],
)
async def test_a_refusal_that_says_how_to_ask_is_heeded_and_remembered(settings, refuses, refused, requests):
    replies = iter([streamed({"reasoning": "hm"}, CALL, finish="tool_calls"), "Done", "Again"])
    async with scripted(lambda r: refused if refuses(r.body) else next(replies), **settings) as (
        rt,
        upstream,
    ):
        assert [(await ending(rt, "Why?", tools=[look])).text for _ in range(2)] == ["Done", "Again"]
    assert len(upstream.requests) == requests


async def test_a_model_that_refuses_tools_either_way_is_said_to_need_responses():
    async with scripted(TOOLS_REFUSED, refusal("'reasoning_effort' does not support 'none'")) as (rt, _):
        assert 'api = "responses"' in (await ending(rt, "Why?", tools=[look])).error.message


async def test_hidden_reasoning_is_given_time_and_named_when_it_takes_the_whole_limit(autojump_clock):
    patient = Reply(raw=[b": keep-alive\n\n"] * 4 + streamed({"content": "ok"}).raw, delay=60)
    thinking = streamed(*[{"reasoning_details": [{"type": "reasoning.encrypted"}]}] * 12, finish="length")
    thinking.delay = 100
    async with scripted(patient, thinking) as (rt, _):
        assert (await ending(rt, "Why?")).text == "ok"
        assert "went on thinking" in (await ending(rt, "Why?")).warnings[0]


async def test_a_verifier_that_thinks_first_gets_room_to():
    def verifier(request):
        return Reply(finish_reason="length") if "max_tokens" in request.body else grades(request, float)

    async with scripted(
        verifier_replies=verifier, verifier={"form": "single", "scale": "yes_no", "reasoning": False}
    ) as (rt, _):
        assert (await rt.select("Which?", ["0.1", "0.9"])).grading == "full"


async def test_openrouters_pieces_of_reasoning_go_back_as_one_signed_block():
    pieces = [
        {"type": "reasoning.text", "index": 0, **part}
        for part in ({"text": "a"}, {"text": "b"}, {"signature": "S"})
    ]
    first = streamed(*({"reasoning_details": [piece]} for piece in pieces), CALL, finish="tool_calls")
    async with scripted(first, "Done", dialect="openrouter") as (rt, upstream):
        await ending(rt, "Why?", tools=[look])
    assert upstream.requests[1].body["messages"][1]["reasoning_details"] == [
        pieces[0] | {"text": "ab", "signature": "S"}
    ]


@pytest.mark.parametrize(
    ("body", "seconds", "outcome"),
    [
        ('[{"error":{"code":429,"details":[{"retryDelay":"7.5s"}]}}]', 7.5, "completed"),
        (
            '[{"error":{"details":[{"violations":[{"quotaId":"RequestsPerDay"}]},{"retryDelay":"7s"}]}}]',
            0,
            "failed",
        ),
        ('{"error":{"code":"insufficient_quota","message":"Allocated quota exceeded."}}', 0.45, "completed"),
    ],
)
async def test_a_429_is_read_for_when_to_come_back(autojump_clock, body, seconds, outcome):
    async with scripted(Reply(body, status=429), "ok") as (rt, _):
        assert (await ending(rt, "Why?")).outcome == outcome
        assert trio.current_time() == pytest.approx(seconds, abs=0.1)


async def test_certificates_and_proxies_are_blamed_only_where_they_are_used(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    async with ScriptedUpstream("ok").serve() as url, listening(lambda stream: stream.aclose()) as dead:

        async def asked(base_url):
            async with turnward.open_runtime(base_url=base_url, model="m", limits={"retries": 0}) as rt:
                return await ending(rt, "Why?")

        monkeypatch.setenv("http_proxy", dead)
        monkeypatch.setenv("no_proxy", "fd00::/8")
        assert (await asked(url)).text == "ok"
        assert "SSL_CERT_FILE" in (await asked(url.replace("http", "https"))).error.message
        assert "through the proxy" in (await asked("http://model.invalid/v1")).error.message
    monkeypatch.setenv("no_proxy", "fd00::/8, 192.0.2.0/24,.example")
    hosts = ("192.0.2.7", "[fd00::1]", "a.example", "198.51.100.1")
    assert [Proxies().for_url(httpx.URL(f"http://{host}")) for host in hosts] == [None, None, None, dead]


@pytest.mark.parametrize(
    "words",
    [
        "the prompt is longer than the context length",
        "the input length exceeds the context length",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "This model's maximum prompt length is 8",
        "tokens to keep is greater than the context length",
        "Input is too long for requested model",
        "exceeded model token limit",
        "context window exceeds limit",
        "Range of input length should be [1, 8]",
    ],
)
async def test_each_wording_of_an_overflow(words):
    async with scripted(refusal(words), refusal(words, 429), limits={"retries": 0}) as (rt, _):
        assert [(await ending(rt, "Why?")).error.code for _ in range(2)] == [
            "context_overflow",
            "rate_limited",
        ]


THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}


@pytest.mark.parametrize(
    ("reply", "settings", "reasoning", "text"),
    [
        (streamed({"content": [THINKING_PART]}, {"content": "hi"}), {}, "hm", "hi"),
        (Reply("Two and two.</think>4"), {"opens_thinking": True}, "Two and two.", "4"),
        (Reply("Two and two.</think>4"), {}, "", "Two and two.</think>4"),
        (Reply("hi", finish_reason="eos"), {}, "", "hi"),
        (Reply(raw=[b'data: {"choices":\ndata: []}\n\n', *streamed({"content": "hi"}).raw]), {}, "", "hi"),
        (Reply(raw=sse(chunk(content="hi"), b"[DONE]")), {}, "", "hi"),
    ],
    ids=["parts", "lone tag", "quoted tag", "eos", "split data", "no finish"],
)
async def test_each_shape_of_a_stream(reply, settings, reasoning, text):
    async with scripted(reply, **settings) as (rt, _):
        events = await run(rt)
    assert (text_of(events, "reasoning"), events[-1].text, events[-1].finish_reason) == (
        reasoning,
        text,
        "stop",
    )


@pytest.mark.parametrize(
    "arguments", [['{"town":"Oslo"}', '{"town":"Lima"}'], [{"town": "Oslo"}, {"town": "Lima"}]]
)
async def test_calls_with_no_id_or_with_an_object_for_arguments(arguments):
    calls = (
        {"tool_calls": [{"index": 0, "function": {"name": "weather", "arguments": a}}]} for a in arguments
    )
    async with scripted(streamed(*calls, finish="tool_calls")) as (rt, _):
        ended = await ending(rt, "Why?")
    assert [json.loads(call.function.arguments)["town"] for call in ended.tool_calls] == ["Oslo", "Lima"]


async def test_thinking_that_is_only_in_the_total_is_counted():
    async with scripted(
        with_usage("ok", usage={"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 512})
    ) as (rt, _):
        assert (await ending(rt, "Why?")).usage.output_tokens == 502


@pytest.mark.parametrize(
    ("reply", "code", "said"),
    [
        (streamed({"refusal": "I cannot."}), "model_refused", "I cannot."),
        (refusal("Provider returned error", metadata={"raw": "at most 5"}), "upstream_error", "at most 5"),
        (
            Reply(raw=sse({"choices": [], "x_groq": {"error": "over capacity"}})),
            "upstream_unavailable",
            "over capacity",
        ),
        (
            Reply(status=307, headers={"location": "http://other.invalid/v1"}),
            "upstream_error",
            "other.invalid",
        ),
    ],
)
async def test_a_failure_carries_the_servers_words(reply, code, said):
    async with scripted(reply, limits={"retries": 0}) as (rt, upstream):
        error = (await ending(rt, "Why?")).error
    assert (error.code, said in error.message, len(upstream.requests)) == (code, True, 1)


async def test_a_redirect_within_the_origin_is_followed():
    async with scripted(Reply(status=307, headers={"location": "/v2/chat/completions"}), "ok") as (
        rt,
        upstream,
    ):
        assert ((await ending(rt, "Why?")).text, upstream.requests[1].path) == ("ok", "/v2/chat/completions")


async def test_azures_older_path_gets_its_key_in_its_own_header():
    async with scripted(base_url="https://r.invalid/openai/deployments/d?api-version=1", api_key="k") as (
        rt,
        upstream,
    ):
        await ending(rt, "Why?")
    assert (upstream.requests[0].headers["api-key"], "authorization" in upstream.requests[0].headers) == (
        "k",
        False,
    )


def test_an_image_part_with_a_null_text_is_an_image():
    assert turnward.Message("user", [{"type": "image", "text": None}]).text == "[image]"
