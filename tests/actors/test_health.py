"""What one caller's requests teach about a server is not held against another."""

import pytest

import turnward
from tests.support import (
    LOOP,
    MASTER,
    ending,
    gateway,
    mint,
    scripted,
    server_error,
)
from turnward.testing import ScriptedUpstream, grades


def about(kind):
    image = {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,AAAA"}}
    return [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]}]


@pytest.mark.parametrize(
    "mistake",
    [
        {"params": {"temperature_last": True}},
        {"params": {"temperature_last": True}, "temperature": 0},
        {"temperature": 2},
        {"temperature": 0, "params": {"reasoning_effort": "high"}},
    ],
)
async def test_one_callers_refused_option_does_not_drop_anothers_temperature(mistake):
    def server(request):
        body = request.body
        if "temperature_last" in body:
            return server_error("Unrecognized request argument supplied: temperature_last")
        if body.get("temperature") == 2 or body.keys() >= {"temperature", "reasoning_effort"}:
            return server_error("Unsupported value of temperature.")
        return "Fine"

    async with scripted(server) as (rt, upstream):
        await ending(rt, "Why?", session="ann", **mistake)
        ended = await ending(rt, "Why?", session="bo", temperature=0)
    assert (upstream.requests[-1].body.get("temperature"), ended.warnings) == (0, [])


async def test_a_temperature_that_is_always_refused_is_tried_once_and_each_turn_is_warned():
    def server(request):
        return server_error("Unsupported parameter: temperature") if "temperature" in request.body else "Fine"

    async with scripted(server, temperature=0.2) as (rt, upstream):
        endings = [await ending(rt, "Why?", session=name) for name in ("ann", "bo")]
    assert len(upstream.requests) == 3
    assert all("temperature" in ended.warnings[0] for ended in endings)


@pytest.mark.parametrize("words", ["You uploaded an unsupported image.", "Unsupported image: logprobs.heic"])
async def test_one_callers_bad_image_changes_nothing_for_another(words):
    def verifier(request):
        return server_error(words) if "image/heic" in str(request.body) else grades(request, lambda text: 0.9)

    async with scripted("A cat", verifier_replies=verifier) as (rt, upstream):
        blind = await rt.verify(about("heic"), 1, session="ann")
        verdict = await rt.verify(about("png"), 1, session="bo")
    assert (blind.grading, blind.error.code) == ("partial", "unseen_input")
    assert (verdict.grading, verdict.verified, upstream.requests[-1].body["top_logprobs"]) == (
        "full",
        True,
        20,
    )


async def test_a_server_that_caps_logprobs_is_asked_for_five_from_then_on():
    def verifier(request):
        capped = request.body["top_logprobs"] > 5
        return server_error("top_logprobs must be at most 5") if capped else grades(request, float)

    async with scripted(verifier_replies=verifier) as (rt, upstream):
        await rt.select("Which?", ["0.1", "0.9"], session="ann")
        asked = len(upstream.requests)
        assert (await rt.select("And now?", ["0.1", "0.9"], session="bo")).grading == "full"
    assert {request.body["top_logprobs"] for request in upstream.requests[asked:]} == {5}


def quoting(request):
    if any("private" in text for text in request.candidates):
        return server_error(f"Failed to parse: {request.candidates}", 500)
    return grades(request, lambda text: 0.9)


async def open_the_breaker(client, **options):
    for _ in range(10):
        verdict = await client.select(
            "Which?", ["A private salary", "A private name"], strategy="score", **options
        )
        if verdict.error.code == "breaker_open":
            return
    pytest.fail("the breaker never opened")


async def test_one_sessions_failures_open_only_its_own_breaker(autojump_clock):
    async with scripted(verifier_replies=quoting, limits={"retries": 0}) as (rt, _):
        await open_the_breaker(rt, session="ann")
        assert (await rt.select("Which?", ["a", "b"], session="bo")).grading == "full"


async def test_an_open_breaker_shuts_out_no_other_tenant_and_quotes_no_other_session():
    async with gateway(ScriptedUpstream(verifier=quoting), token=MASTER, limits={"retries": 0}) as door:
        async with turnward.connect(door.url, token=await mint(door, "ann")) as ann:
            await open_the_breaker(ann, session="one")
            refused = await ann.select("Which?", ["a", "b"], session="other")
        async with turnward.connect(door.url, token=await mint(door, "bo")) as bo:
            assert (await bo.select("Which?", ["a", "b"])).grading == "full"
    assert refused.error.code == "breaker_open"
    assert "private" not in refused.reason + refused.error.message


async def test_one_tenants_failure_sends_no_other_to_the_fallback():
    def server(request):
        poisoned = request.prompt == "poison" and request.body["model"] == "m"
        return server_error("It crashed.", 500) if poisoned else "Fine"

    async with gateway(
        ScriptedUpstream(server), token=MASTER, routes={"spare": {}}, fallbacks=["spare"]
    ) as door:
        routes = []
        for name, prompt in [("ann", "poison"), ("ann", "Why?"), ("bo", "Why?")]:
            async with turnward.connect(door.url, token=await mint(door, name)) as client:
                routes.append((await ending(client, prompt)).route)
    assert routes == ["spare", "spare", "default"]


async def test_quirks_are_learnt_even_by_turns_of_one_call_that_are_cut():
    def server(request):
        if "max_tokens" in request.body:
            return server_error("'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return server_error("Unsupported parameter: temperature") if "temperature" in request.body else LOOP

    async with scripted(server, temperature=0.2, max_output_tokens=999) as (rt, _):
        endings = [await ending(rt, "Why?", max_calls=1, params={"seed": seed}) for seed in range(3)]
    assert {ended.outcome for ended in endings} == {"guarded"}
    assert [ended.usage.calls for ended in endings] == [3, 2, 1]


async def test_a_refusal_that_quotes_one_callers_prompt_changes_nothing_for_another():
    def server(request):
        too_hot = request.body.get("temperature", 0) > 1.5
        return server_error(f"Unsupported value of temperature in {request.body}") if too_hot else "Fine"

    async with scripted(server, max_output_tokens=9) as (rt, upstream):
        await ending(rt, "What is max_completion_tokens for?", session="ann", temperature=1.9)
        await ending(rt, "Why?", session="bo")
    assert upstream.requests[-1].body.get("max_tokens") == 9


@pytest.mark.parametrize(("padding", "limit"), [(0, 99999), (5000, 9)])
async def test_a_quoted_name_for_the_output_limit_does_not_rename_that_of_another(padding, limit):
    def server(request):
        if "max_tokens" in request.body and len(str(request.body)) + request.body["max_tokens"] > 4096:
            return server_error(f"Unsupported value of max_tokens in {request.body}")
        return "Fine"

    question = "What is MAX_COMPLETION_TOKENS for?" + "?" * padding
    async with scripted(server, max_output_tokens=9) as (rt, upstream):
        ann = await ending(rt, question, session="ann", max_output_tokens=limit)
        await ending(rt, "Why?", session="bo")
    assert ann.usage.calls == 2
    assert upstream.requests[-1].body.get("max_tokens") == 9


async def test_the_name_of_the_output_limit_is_learnt_once_for_all_limits():
    def server(request):
        refusal = server_error("'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return refusal if "max_tokens" in request.body else "Fine"

    async with scripted(server) as (rt, _):
        endings = [await ending(rt, "Why?", max_output_tokens=limit) for limit in (900, 899, 898)]
    assert [ended.usage.calls for ended in endings] == [2, 1, 1]
