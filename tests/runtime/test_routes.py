import json
from pathlib import Path

import pytest
import trio

import turnward
from tests.support import LOOP, ending, scripted
from turnward.runtime.settings.sources import load, shown
from turnward.testing import Reply


def by_host(**replies):
    def script(request):
        reply = replies[request.headers["host"].partition(".")[0]]
        return reply(request) if callable(reply) else reply

    return script


def route(name, **keys):
    return {"base_url": f"http://{name}.invalid/v1", "model": f"{name}-model", **keys}


def hosts(upstream):
    return [request.headers["host"].partition(".")[0] for request in upstream.requests]


async def test_a_route_has_its_own_format_key_params_headers_and_prices(monkeypatch):
    monkeypatch.setenv("FAST_KEY", "for-fast")
    fast = route(
        "fast",
        api="messages",
        api_key_env="FAST_KEY",
        params={"top_k": 5},
        headers={"X-Team": "a"},
        prices={"input": 2, "output": 10},
    )
    async with scripted("ok", api_key="for-top", routes={"fast": fast}) as (rt, upstream):
        ended = await ending(
            rt, "Why?", model="fast", params={"top_p": 0.5, "stop": "END", "reasoning_effort": "low"}
        )
        other = await ending(rt, "Why?", model="other", params={"stop": ["END"]})
        with pytest.raises(turnward.TurnwardError, match="`stream`"):
            await ending(rt, "Why?", params={"stream": False})
    first, second = upstream.requests
    assert (ended.route, ended.usage.cost, other.route, other.usage.cost) == ("fast", 30e-6, "default", None)
    assert (first.path, first.headers["x-api-key"], first.headers["x-team"]) == (
        "/v1/messages",
        "for-fast",
        "a",
    )
    sent = {
        "model": "fast-model",
        "top_k": 5,
        "top_p": 0.5,
        "stop_sequences": ["END"],
        "output_config": {"effort": "low"},
    }
    assert sent.items() <= first.body.items()
    assert (second.body["model"], second.body["stop"], second.headers["authorization"]) == (
        "other",
        ["END"],
        "Bearer for-top",
    )
    assert "for-top" not in str(first.headers) and "x-team" not in second.headers


async def test_fallbacks_are_tried_in_order_and_one_that_is_down_is_skipped_until_it_recovers(autojump_clock):
    script = by_host(
        a=lambda r: Reply(status=503) if trio.current_time() < 3 else "A", b=Reply(status=401), c="C"
    )
    routes = {"a": route("a", fallbacks=["b", "c"]), "b": route("b"), "c": route("c", api="responses")}
    async with scripted(script, routes=routes, model="a") as (rt, upstream):
        answers = [await ending(rt, "Why?") for _ in range(2)]
        await trio.sleep(6)
        answers.append(await ending(rt, "Why?"))
    assert [(ended.text, ended.route) for ended in answers] == [("C", "c"), ("C", "c"), ("A", "a")]
    assert hosts(upstream) == ["a", "b", "c", "c", "a"]


@pytest.mark.parametrize(
    ("first", "text"),
    [(Reply("Half", finish_reason=None), "Half"), (Reply("bad", status=400), ""), (Reply(hang=True), "B")],
    ids=["after output", "our own fault", "silence"],
)
async def test_only_a_servers_failure_before_any_output_falls_back(autojump_clock, first, text):
    async with scripted(by_host(scripted=first, b="B"), fallbacks=["b"], routes={"b": route("b")}) as (rt, _):
        assert (await ending(rt, "Why?")).text == text


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_an_agent_turn_with_a_judge_on_each_format(api):
    async def look() -> str:
        return "seen"

    script = Reply(reasoning="hm", tool_calls=[("look", {})]), "0.2", "0.9", LOOP
    async with scripted(*script, judge=float, api=api) as (rt, upstream):
        ended = await ending(rt, "Why?", tools=[look], verify={"n": 3})
    verdict = ended.verdict
    second = upstream.requests[1]
    assert (ended.text, verdict.grading, len(verdict.dropped)) == (
        "0.9",
        "partial" if api == "messages" else "full",
        1,
    )
    assert (second.api, second.messages[-1].content) == (api, "seen")
    assert ("hm" if api == "chat" else "signed") in json.dumps(second.body)
    assert api != "messages" or not any("temperature" in request.body for request in upstream.requests)


def test_routes_from_a_file_variables_and_flags(monkeypatch):
    Path("turnward.toml").write_text(
        '[routes."gpt-4.1"]\nbase_url = "http://a.invalid"\napi_key = "sk-old"\n'
        'params.reasoning = {effort = "low"}\n'
        '[routes.b]\nheaders = {Authorization = "Bearer sk-header"}'
    )
    monkeypatch.setenv("TURNWARD_ROUTES_MY_FAST_BASE_URL", "http://b.invalid")
    monkeypatch.setenv("TURNWARD_ROUTES_MY_FAST_API", "Messages")
    monkeypatch.setenv("TURNWARD_ROUTES_MY_FAST_PRICES_INPUT", "0.5")
    monkeypatch.setenv("TURNWARD_PARAMS", '{"top_p": 0.5}')
    settings = load({"routes": {"gpt-4.1": {"base_url": "http://c.invalid"}}}).settings
    moved = settings.routes["gpt-4.1"]
    fast = settings.routes["my_fast"]
    assert (moved.api_key, moved.params, settings.params) == (
        None,
        {"reasoning": {"effort": "low"}},
        {"top_p": 0.5},
    )
    assert (fast.base_url, fast.api, fast.prices.input) == ("http://b.invalid", "messages", 0.5)
    assert "sk-" not in f"{shown(load({}).settings)} {load({})}"
    with pytest.raises(turnward.TurnwardError, match="nowhere"):
        load({"fallbacks": ["nowhere"]})


async def test_a_routes_name_chooses_that_route_when_the_verifier_has_a_server_of_its_own():
    verifier = {"base_url": "http://judge.invalid/v1", "model": "small"}
    routes = {"strong": {"base_url": "http://strong.invalid/v1", "model": "large"}}
    async with scripted(verifier=verifier, routes=routes) as (rt, upstream):
        await rt.select("Which?", ["a", "b"], model="strong")
    assert {(r.headers["host"], r.body["model"]) for r in upstream.requests} == {("strong.invalid", "large")}
