"""Where a request's price comes from, and that no model is billed at another's."""

from pathlib import Path

import pytest

from tests.runs import costing
from tests.support import MASTER, ending, gateway, scripted, sse, tenant
from turnward.testing import Reply, ScriptedUpstream

MILLION = costing(1_000_000)
CHEAP = {"model": "small", "prices": {"input": 1}}


async def cost_of(reply, turn=None, **settings):
    async with scripted(reply, **settings) as (rt, _):
        return (await ending(rt, "Why?", **turn or {})).usage.cost


@pytest.mark.parametrize(
    ("reported", "settings", "cost"),
    [
        ({"cost": 7}, {"prices": {"input": 1}}, 1),
        ({"cost": 7}, {}, 7),
        ({"cost": 0}, {}, 0),
        ({"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 20}}, {}, 21),
        ({}, {}, 2.5),
        ({"cost": "free"}, {}, 2.5),
        ({"cost": -1}, {}, 2.5),
        ({"prompt_tokens_details": {"cached_tokens": 2_000_000}}, {}, 1.25),
        ({"cost": 7}, {"currency": "EUR"}, None),
        ({}, {"price_table": False}, None),
    ],
)
async def test_the_settings_come_first_then_the_server_then_the_table(reported, settings, cost):
    given = {"model": "gpt-4o", "price_table": True} | settings
    assert await cost_of(costing(1_000_000, **reported), **given) == cost


async def test_the_table_knows_an_hours_cache_and_searches():
    usage = {
        "input_tokens": 0,
        "output_tokens": 0,
        "cache_creation_input_tokens": 100_000,
        "cache_creation": {"ephemeral_1h_input_tokens": 100_000},
        "server_tool_use": {"web_search_requests": 2},
    }
    start = {"type": "message_start", "message": {"usage": usage}}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}}
    reply = Reply(raw=sse(start, end, {"type": "message_stop"}))
    cost = await cost_of(reply, model="claude-sonnet-4-6", api="messages", price_table=True)
    assert cost == pytest.approx(0.6 + 0.02)


async def test_a_reply_that_is_cut_before_its_cost_comes_is_billed_as_the_last_was():
    async with scripted(costing(1_000, cost=1), Reply(forever="Again and again. ")) as (rt, _):
        await ending(rt, "Why?")
        usage = (await ending(rt, "Why?")).usage
    assert usage.cost == pytest.approx((usage.input_tokens + 5 * usage.output_tokens) / 1_000)


@pytest.mark.parametrize(
    ("turn", "routes", "cost"),
    [
        ({}, {}, 1),
        ({"model": "large"}, {}, None),
        ({"model": "large"}, {"large": {"prices": {"input": 9}}}, 9),
        ({"model": "alias"}, {"alias": {"model": "small"}}, 1),
        ({"route": {"model": "large"}}, {}, None),
        ({"route": {"model": "large", "prices": {"input": 5}}}, {}, 5),
    ],
)
async def test_prices_are_for_the_model_that_they_were_given_with(turn, routes, cost):
    assert await cost_of(MILLION, turn, routes=routes, **CHEAP) == cost


@pytest.mark.parametrize(("verifier", "is_priced"), [({}, True), ({"model": "huge"}, False)])
async def test_a_verifier_of_another_model_is_not_billed_as_the_generator_and_that_is_said(
    verifier, is_priced
):
    async with scripted("a", "b", verifier=verifier, **CHEAP) as (rt, _):
        ended = await ending(rt, "Why?", verify={"n": 2})
    assert (ended.usage.verifier.cost is not None) == is_priced
    assert ended.warnings == (
        [] if is_priced else ["The cost leaves out the model huge, which has no price."]
    )


async def test_a_judgement_by_another_model_does_not_get_the_verifiers_prices():
    async with scripted(verifier={"model": "judge", "prices": {"input": 1}}) as (rt, _):
        own = await rt.select("Why?", ["a", "b"])
        other = await rt.select("Why?", ["a", "b"], model="other")
    assert (own.usage.cost > 0, other.usage.cost) == (True, None)


async def test_a_dry_run_estimates_the_cost():
    async with scripted(prices={"input": 1, "output": 4}) as (rt, upstream):
        usage = (await rt.verify("Why?", 3, dry_run=True)).usage
    assert usage.cost == pytest.approx((usage.input_tokens + 4 * usage.output_tokens) / 1e6)
    assert (usage.cost > 0, upstream.requests) == (True, [])


async def test_a_tenant_cannot_get_round_a_cost_quota_by_naming_another_model():
    upstream = ScriptedUpstream()
    async with (
        gateway(upstream, token=MASTER, **CHEAP) as door,
        tenant(door, "bob", quota={"cost": 1}) as bob,
    ):
        errors = []
        for model in ("large", "large", "small"):
            await bob.start(model=model)
            errors.append(((await bob.last()).get("error") or {}).get("code"))
    assert (errors, len(upstream.requests)) == (["no_price", "no_price", None], 1)


async def test_a_turn_sends_no_more_once_its_tenants_quota_is_used():
    upstream = ScriptedUpstream(costing(200))
    async with gateway(upstream, token=MASTER) as door, tenant(door, "bob", quota={"tokens": 300}) as bob:
        await bob.start(verify={"n": 8, "accept": 1, "refine": True})
        ended = await bob.last()
    assert (ended["outcome"], ended["text"]) == ("over_budget", "Fine")
    assert len(upstream.requests) <= 3


async def test_prices_do_not_follow_a_model_that_a_higher_source_has_changed():
    Path("turnward.toml").write_text("model = 'small'\nprices.input = 1")
    assert [await cost_of(MILLION, model=model) for model in ("small", "large")] == [1, None]


async def test_a_model_that_the_prices_are_not_for_is_logged_once(caplog):
    async with scripted(MILLION, **CHEAP) as (rt, _):
        counts = []
        for model in ("small", "large", "huge"):
            await ending(rt, "Why?", model=model)
            counts.append(caplog.text.count("`prices` are for `model` alone"))
    assert counts == [0, 1, 1]


async def test_what_one_tenant_was_charged_does_not_price_anothers_cut_reply():
    replies = [costing(1_000, cost=0.001), costing(1_000, cost=50), Reply(forever="Again and again. ")]
    async with (
        gateway(ScriptedUpstream(*replies), token=MASTER) as door,
        tenant(door, "alice") as alice,
        tenant(door, "bob") as bob,
    ):
        for client in (bob, alice, bob):
            await client.start()
            usage = (await client.last())["usage"]
    assert usage["cost"] == pytest.approx((usage["input_tokens"] + 5 * usage["output_tokens"]) / 1e6)


@pytest.mark.parametrize(("cost", "rate"), [(0.001, 1e-6), (50, 30e-6)])
async def test_a_newcomers_cut_replies_are_priced_by_anothers_report_as_far_as_that_is_believable(cost, rate):
    upstream = ScriptedUpstream(costing(1_000, cost=cost), Reply(forever="Again and again. "))
    async with (
        gateway(upstream, token=MASTER) as door,
        tenant(door, "alice") as alice,
        tenant(door, "bob", quota={"cost": 100}) as bob,
    ):
        for client in [alice] + [bob] * 6:
            await client.start()
            usage = (await client.last())["usage"]
    assert usage["cost"] == pytest.approx(rate * (usage["input_tokens"] + 5 * usage["output_tokens"]))


async def test_a_tenant_whose_replies_are_all_cut_does_not_have_an_unpriced_model_for_ever():
    upstream = ScriptedUpstream(*[Reply(forever="Again and again. ")] * 4, costing(cost=0.1))
    async with (
        gateway(upstream, token=MASTER) as door,
        tenant(door, "alice", quota={"cost": 1}) as alice,
        tenant(door, "bob", quota={"cost": 1}) as bob,
    ):
        endings = []
        for client in [bob] * 5 + [alice]:
            await client.start()
            endings.append(await client.last())
    assert [ended["outcome"] for ended in endings[:4]] == ["guarded"] * 4
    assert (endings[4]["error"]["code"], endings[5]["usage"]["cost"]) == ("no_price", 0.1)


@pytest.mark.parametrize(
    ("model", "is_listed"),
    [("claude-opus-4-5-20251101", True), ("claude-opus-4-5-larger", False), ("deepseek-r1:7b", False)],
)
async def test_the_table_does_not_price_a_model_whose_name_only_begins_like_one_of_its_own(model, is_listed):
    assert (await cost_of(MILLION, model=model, price_table=True) is not None) == is_listed


async def test_the_table_prices_the_tier_that_was_asked_for_unless_the_server_gave_another():
    def given(tier):
        return Reply(raw=[b'data: {"choices": [], "service_tier": "%b"}\n\n' % tier, *MILLION.raw])

    asking = {"model": "gpt-4o", "price_table": True, "params": {"service_tier": "priority"}}
    assert [await cost_of(reply, **asking) for reply in (MILLION, given(b"default"))] == [4.25, 2.5]


@pytest.mark.parametrize(
    ("outage", "options"),
    [
        (Reply(raw=[costing().raw[0], *sse({"error": {"code": 502, "message": "Gone"}})]), {}),
        (Reply(raw=[], hang=True), {"timeout_ms": 50}),
    ],
    ids=["it breaks off", "it says nothing"],
)
async def test_an_outage_is_not_taken_for_a_model_with_no_price(outage, options):
    upstream = ScriptedUpstream(*[outage] * 4, costing(cost=0.001))
    async with gateway(upstream, token=MASTER) as door, tenant(door, "bob", quota={"cost": 1}) as bob:
        for given in [options] * 4 + [{}]:
            await bob.start(**given)
            ended = await bob.last()
    assert (ended["outcome"], ended["usage"]["cost"], len(upstream.requests)) == ("completed", 0.001, 5)
