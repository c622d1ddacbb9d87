"""A quota bounds what a tenant spends and stores, whatever it runs at once, and wherever."""

import random
import sqlite3
from contextlib import closing

import pytest
import trio

import turnward
from tests.service import STORES, served_to_master, shared_store, texts, two_nodes, until
from tests.support import ASK, MASTER, ending, gateway, scripted, seeds, served_before, tenant
from turnward.runtime.state.quota_budget import MARGIN_TOKENS, SHORTEST_STRIDE
from turnward.testing import Reply, ScriptedUpstream

ENDLESS = Reply(forever="la, ", delay=0.001)
ANSWERED = [*ASK, {"role": "assistant", "content": "Because."}]
UNGUARDED = {"guard": False, "tenant": "ann"}


def tokens_of(endings):
    return sum(ended.usage.input_tokens + ended.usage.output_tokens for ended in endings)


async def at_once(clients, **options):
    endings = []

    async def one(client):
        endings.append(await ending(client, "Sing.", **UNGUARDED, **options))

    async with trio.open_nursery() as nursery:
        for client in clients:
            nursery.start_soon(one, client)
    return endings


async def test_a_prompt_that_does_not_fit_is_not_sent_and_a_smaller_one_still_is():
    async with scripted(quota={"tokens": 100}) as (rt, upstream):
        refused = await ending(rt, "Tell me something. " * 100, verify={"n": 8}, tenant="ann")
        assert (refused.error.code, upstream.requests) == ("quota_exceeded", [])
        assert "has only 100 left" in refused.error.message
        assert (await ending(rt, "Hi.", tenant="ann")).outcome == "completed"


@pytest.mark.parametrize("seed", seeds(10))
async def test_parallel_turns_and_their_candidates_share_one_quota(seed, autojump_clock):
    rng = random.Random(seed)
    turns = rng.randint(1, 12)
    n = rng.randint(1, 4)
    most = rng.randint(50, 900)
    quota = rng.choice([{"tokens": most}, {"cost": most / 1e6}])
    async with scripted(ENDLESS, quota=quota, prices={"input": 1, "output": 1}) as (rt, upstream):
        endings = await at_once([rt] * turns, verify=n > 1 and {"n": n})
        assert most <= tokens_of(endings) <= most + MARGIN_TOKENS + turns * n  # Each had one more chunk.
        assert {ended.error.code for ended in endings} <= {"over_budget", "quota_exceeded"}
        assert ((await rt.usage("ann")).period.tokens, upstream.open) == (tokens_of(endings), 0)
        assert (await ending(rt, "Hi.", tenant="ann")).error.code == "quota_exceeded"


async def test_turns_that_fit_together_are_not_cut_and_a_new_period_gives_room_again():
    async with scripted(quota={"tokens": 150, "period_s": 1}) as (rt, _):
        assert {ended.outcome for ended in await at_once([rt] * 12)} == {"completed"}
        await at_once([rt] * 12)
        [refused] = await at_once([rt])
        await trio.sleep(refused.error.retry_after)
        assert {ended.outcome for ended in await at_once([rt] * 12)} == {"completed"}


@pytest.mark.parametrize("kind", STORES)
async def test_two_nodes_share_one_quota(kind):
    upstream = ScriptedUpstream(Reply(forever="la, ", delay=0.01))
    async with two_nodes(kind, upstream, quota={"tokens": 300}) as (one, other):
        spent = tokens_of(await at_once([one, other] * 3))
        assert (await other.usage("ann")).period.tokens == spent
    assert 300 <= spent <= 1.25 * 300 + MARGIN_TOKENS + SHORTEST_STRIDE


@pytest.mark.parametrize("kind", STORES)
async def test_of_two_large_prompts_on_two_nodes_only_the_one_that_fits_is_sent(kind):
    upstream = ScriptedUpstream(Reply("Hm", hang=True))
    async with (
        two_nodes(kind, upstream, quota={"tokens": 1_000}) as (one, other),
        one.turn("word " * 500, tenant="ann") as first,
    ):
        await until(first, turnward.Delta)
        assert (await ending(other, "word " * 500, tenant="ann")).error.code == "quota_exceeded"
    assert len(upstream.requests) == 1


@pytest.mark.slow
async def test_a_locked_store_does_not_cut_a_reply_that_is_within_its_quota(tmp_path):
    reply = Reply("word " * 120, delay=0.002)
    async with (
        scripted(reply, home=tmp_path, quota={"tokens": 400}) as (rt, _),
        rt.turn("Sing.", **UNGUARDED) as turn,
    ):
        await until(turn, turnward.Delta)
        with closing(sqlite3.connect(tmp_path / "tenants.sqlite3")) as db:
            db.execute("BEGIN EXCLUSIVE")
            assert (await turn.result()).text == reply.text


async def test_an_embedded_quota_holds_the_turns_that_name_no_tenant_together():
    async with scripted(quota={"tokens": 1}) as (rt, _):
        outcomes = [(await ending(rt, "Hi.", tenant=name)).outcome for name in (None, None, "ann")]
    assert outcomes == ["completed", "failed", "completed"]


async def test_a_reply_that_turns_out_to_have_no_cost_fails_its_turn_and_keeps_its_text():
    async with scripted("Free?", quota={"cost": 5}) as (rt, upstream):
        endings = [await ending(rt, "Hi.", tenant="ann") for _ in range(2)]
    assert [(ended.error.code, ended.text) for ended in endings] == [("no_price", "Free?"), ("no_price", "")]
    assert (len(upstream.requests), "--set" in endings[0].error.message) == (1, False)


async def test_the_official_engine_is_refused_under_a_quota():
    async with scripted(quota={"tokens": 1_000}) as (rt, _):
        with pytest.raises(turnward.CallerError, match="quota"):
            await rt.select("Which?", ["a", "b"], engine="official", tenant="ann")


async def kept(api, name, sessions):
    return [session for session in sessions if await api.messages(session, tenant=name)]


async def assert_histories_are_bounded(api):
    for name in ("ann", "an"):
        await api.replace_messages("a", ANSWERED, tenant=name)
    for session in "abc":
        await api.replace_messages(session, ANSWERED, tenant="bob")
    await api.delete_messages("c", tenant="bob")
    assert (await ending(api, message="Hi.", session="d", tenant="bob")).warnings == []
    await ending(api, message="Hi.", session="a", tenant="bob")
    assert "oldest 1 of them" in (await ending(api, message="Hi.", session="e", tenant="bob")).warnings[0]
    assert await kept(api, "bob", "abcde") == ["a", "d", "e"]
    await api.replace_messages("f", [{"role": "user", "content": "x" * 1_900}], tenant="bob")
    assert (await kept(api, "bob", "abcdef"), await kept(api, "ann", "a")) == (["f"], ["a"])
    await api.erase("an")
    assert (await kept(api, "an", "a"), await kept(api, "ann", "a")) == ([], ["a"])


@pytest.mark.parametrize("kind", ["memory", *STORES])
async def test_a_tenant_past_its_quota_of_history_loses_its_own_oldest(kind):
    quota = {"sessions": 3, "history_bytes": 2_000}
    async with (
        shared_store("sqlite" if kind == "memory" else kind) as store,
        scripted(quota=quota, **({} if kind == "memory" else store)) as (rt, _),
    ):
        await assert_histories_are_bounded(rt)


@pytest.mark.slow
async def test_workers_hold_a_tenant_to_its_quota_of_history_too():
    flags = ["--workers", "2", "--set", f"token={MASTER}", "--set", "quota.sessions=3"]
    flags += ["--set", "quota.history_bytes=2000"]
    async with (
        served_before(ScriptedUpstream(), *flags) as (url, _),
        turnward.connect(url, token=MASTER) as api,
    ):
        await assert_histories_are_bounded(api)


async def test_a_flood_does_not_push_out_a_tenant_that_has_more():
    async with scripted(limits={"sessions": 8}) as (rt, _):
        for name, sessions in [("ann", "abcdef"), ("bob", "abcdefghij")]:
            for session in sessions:
                await rt.replace_messages(session, ANSWERED, tenant=name)
        assert (len(await kept(rt, "ann", "abcdef")), await kept(rt, "bob", "abcdefghij")) == (6, ["i", "j"])


async def test_a_tokens_own_quota_bounds_what_it_puts():
    async with gateway(ScriptedUpstream(), token=MASTER) as door:
        async with tenant(door, "bob", quota={"sessions": 1}) as bob:
            for session in "ab":
                await bob.http.put(f"/api/sessions/{session}/messages", json={"messages": ANSWERED})
        assert await kept(turnward.Runtime(door.node), "bob", "ab") == ["b"]


async def test_a_turn_that_names_its_tenant_is_under_its_quota_over_one_master_connection():
    async with served_to_master(ScriptedUpstream("Hello."), quota={"tokens": 1}) as (_, master):
        names = ["ann", "ann", "bob", None, None]
        endings = [await ending(master, message="Hi.", session="s", tenant=name) for name in names]
        assert [ended.outcome for ended in endings] == ["completed", "failed", *["completed"] * 3]
        assert texts(await master.messages("s", tenant="ann")) == ["Hi.", "Hello."]
        assert {name: used.total.turns for name, used in (await master.usage_by_tenant()).items()} == {
            "ann": 1,
            "bob": 1,
        }


async def test_a_token_from_another_runtime_changes_only_the_keys_that_it_gives():
    async with (
        scripted(token=MASTER) as (minter, _),
        gateway(ScriptedUpstream(), token=MASTER, quota={"tokens": 1}) as door,
        turnward.connect(door.url, token=await minter.mint("ann", quota={"turns": 2})) as ann,
    ):
        assert [(await ending(ann, "Hi.")).outcome for _ in range(2)] == ["completed", "failed"]


async def test_only_the_operator_gives_a_named_tenant_a_quota_of_its_own():
    paid = {"tenant_quota": {"tokens": 1_000}}
    async with (
        served_to_master(ScriptedUpstream(), quota={"tokens": 1}) as (door, master),
        tenant(door, "ann") as ann,
    ):
        outcomes = [(await ending(master, "Hi.", tenant="ann", **own)).outcome for own in ({}, {}, paid)]
        await ann.start(tenant="ann", **paid)
        assert (outcomes, (await ann.last())["code"]) == (["completed", "failed", "completed"], "forbidden")


async def test_a_tenant_with_many_stored_histories_stays_within_a_hundredth_of_its_quota(tmp_path):
    async with scripted(home=tmp_path, history="stored", quota={"sessions": 200}) as (rt, _):
        await rt.replace_messages("first", ANSWERED, tenant="ann")
        with closing(sqlite3.connect(tmp_path / "history.sqlite3")) as db:
            with db:
                copies = [[f"ann\x1f{number}"] for number in range(199)]
                db.executemany("INSERT INTO vault SELECT ?, expires, value FROM vault LIMIT 1", copies)
            counts = []
            for session in "abcdefgh":
                await rt.replace_messages(session, ANSWERED, tenant="ann")
                counts += db.execute("SELECT count(*) FROM vault").fetchone()
    assert (min(counts), max(counts) <= 202) == (200, True)
