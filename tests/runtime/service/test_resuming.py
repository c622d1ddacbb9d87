"""A service that restarts takes up its turns, with their tools, their types and their approvals."""

import asyncio

import pydantic
import pytest
import trio

import turnward
from tests.service import REFUND, STORES, calls_then_echoes, master_of, served_to_master, two_nodes, until
from tests.support import ending, gateway, of, run, scripted
from turnward.runtime.agent import output
from turnward.testing import Reply, ScriptedUpstream

DETACHED = {"session": "s", "turn": "t", "detach": True}


class Ticket(pydantic.BaseModel):
    title: str

    @pydantic.field_validator("title")
    @classmethod
    def is_specific(cls, title):
        assert title != "bug", "say what is wrong"
        return title


def refunding(ran):
    async def refund(order: str) -> str:
        ran.append(order)
        return "Refunded."

    return refund


@pytest.mark.parametrize("kind", ["one node", pytest.param("broker", marks=pytest.mark.service)])
async def test_a_new_client_answers_the_approval_that_was_waiting_and_repeats_nothing(kind):
    ran = []
    refund = refunding(ran)
    calls = [Reply(tool_calls=[("refund", {"order": order})]) for order in ("A1", "B2")]
    upstream = ScriptedUpstream(*calls, '{"title": "bug"}', '{"title": "Refunds"}')
    options = {"tools": [refund], "output": Ticket, "tenant": "ann"}

    async def restart(old, new):
        async with old.turn("Go.", approve=[refund], **options, **DETACHED) as turn:
            turn.approve(await until(turn, turnward.ApprovalNeeded))
            await until(turn, turnward.ApprovalNeeded)
        async with new.resume("t", "s", **options) as turn:
            asked = [await until(turn, turnward.ApprovalNeeded) for _ in range(2)]
            turn.approve(asked[1])
            return [one.answered for one in asked], (await turn.result()).output

    if kind == "broker":
        async with two_nodes(kind, upstream) as (old, new):
            seen = await restart(old, new)
    else:
        async with served_to_master(upstream) as (door, old), master_of(door) as new:
            seen = await restart(old, new)
    assert (seen, ran) == (([True, False], Ticket(title="Refunds")), ["A1", "B2"])


async def test_a_call_that_the_old_client_began_is_not_run_again_and_one_that_it_did_not_is():
    began = trio.Event()

    async def refund(order: str) -> str:
        began.set()
        await trio.sleep_forever()

    ran = []
    async with served_to_master(ScriptedUpstream(calls_then_echoes())) as (door, old), master_of(door) as new:
        async with old.turn("Go.", tools=[refund], **DETACHED):
            await began.wait()
        async with new.resume("t", "s", tools=[refunding(ran)]) as turn:
            assert ("may have taken effect" in (await turn.result()).text, ran) == (True, [])
        async with old.turn("Go.", tools=[REFUND], **DETACHED) as turn:
            await until(turn, turnward.ToolCalled)
        async with new.resume("t", "s", tools=[refunding(ran)]) as turn:
            assert ((await turn.result()).text, ran) == ("Refunded.", ["A1"])


async def test_asyncio_and_threads_resume_with_tools_too():
    ran = []

    async def with_asyncio(url):
        async with (
            turnward.connect_asyncio(url) as client,
            client.resume("t", "s", tools=[refunding(ran)]) as turn,
        ):
            return (await turn.result()).text

    def with_threads(url):
        with turnward.connect_sync(url) as client, client.resume("t", "s", tools=[refunding(ran)]) as turn:
            return turn.result().text

    async with gateway(ScriptedUpstream(calls_then_echoes())) as door, turnward.connect(door.url) as old:
        for resume in (lambda url: asyncio.run(with_asyncio(url)), with_threads):
            async with old.turn("Go.", tools=[REFUND], **DETACHED) as turn:
                await until(turn, turnward.ToolCalled)
            assert await trio.to_thread.run_sync(resume, door.url) == "Refunded."
    assert ran == ["A1", "A1"]


@pytest.mark.parametrize("leaves_at", [turnward.Started, turnward.ApprovalNeeded])
async def test_a_turn_that_waits_for_approval_outlives_its_grace(leaves_at):
    settings = {"limits": {"detach_ms": 400}, "builtin_tools": ["verifier_criteria"]}
    upstream = ScriptedUpstream(Reply(tool_calls=[("verifier_criteria", {})], delay=0.01), "Done.")
    async with gateway(upstream, **settings) as door:
        async with (
            turnward.connect(door.url) as old,
            old.turn("Go.", approve=["verifier_criteria"], **DETACHED) as turn,
        ):
            await until(turn, leaves_at)
        await trio.sleep(0.6)
        async with turnward.connect(door.url) as new, new.resume("t", "s") as turn:
            turn.approve(await until(turn, turnward.ApprovalNeeded))
            assert (await turn.result()).text == "Done."


async def test_a_turn_that_nobody_comes_to_approve_stops_and_asks_the_model_no_more():
    settings = {
        "limits": {"detach_ms": 20},
        "approval_timeout_ms": 300,
        "builtin_tools": ["verifier_criteria"],
    }
    async with gateway(
        upstream := ScriptedUpstream(calls_then_echoes("verifier_criteria", {})), **settings
    ) as door:
        async with (
            turnward.connect(door.url) as old,
            old.turn("Go.", approve=["verifier_criteria"], **DETACHED) as turn,
        ):
            await until(turn, turnward.ApprovalNeeded)
        [live] = door.turns.live.values()
        await live.life.wait_for_the_end()
    assert (live.ended.error.code, len(upstream.requests)) == ("not_resumed", 1)


async def test_nobody_is_asked_to_approve_what_a_clients_own_validator_refuses():
    async def file(ticket: Ticket) -> str:
        return "Filed."

    async with served_to_master(
        ScriptedUpstream(calls_then_echoes("file", {"ticket": {"title": "bug"}}))
    ) as (_, client):
        events = await run(client, tools=[file], approve=[file])
    assert (of(turnward.ApprovalNeeded, events), "say what is wrong" in events[-1].text) == ([], True)


@pytest.mark.parametrize("verify", [False, {"n": 2}])
async def test_a_clients_validator_turns_an_answer_down_as_an_embedded_one_does(verify):
    upstream = ScriptedUpstream('{"title": "bug"}', '{"title": "Login fails"}')
    async with served_to_master(upstream) as (_, client):
        events = await run(client, None, message="File it.", session="s", output=Ticket, verify=verify)
        kept = await client.messages("s")
    assert (events[-1].output, of(turnward.CheckNeeded, events)) == (Ticket(title="Login fails"), [])
    assert (len(kept), verify or "say what is wrong" in upstream.requests[-1].prompt) == (2, verify or True)


async def test_an_owner_checks_an_answer_itself_and_one_who_does_not_is_not_waited_for_long(monkeypatch):
    async with scripted("[1]", "[2]") as (rt, _):
        async with rt.turn("Go.", output={"type": "array"}, check_output=True) as turn:
            turn.tool_result(await until(turn, turnward.CheckNeeded), "Too small.", error=True)
            turn.tool_result(await until(turn, turnward.CheckNeeded), "")
            assert (await turn.result()).output == [2]
        monkeypatch.setattr(output, "OWNER_SECONDS", 0.01)
        assert "did not check" in (await ending(rt, "Go.", output={}, check_output=True)).warnings[0]


@pytest.mark.parametrize("kind", STORES)
async def test_a_service_gets_a_call_once_and_only_after_its_approval_from_any_node(kind):
    async def claims(service, call_id, tenant="ann"):
        try:
            return (await service.claim("t", "s", call_id, tenant=tenant)).arguments
        except turnward.TurnwardError as error:
            return error.code

    options = {"tools": [REFUND], "approve": ["refund"], "tenant": "ann", "session": "s", "turn": "t"}
    async with (
        two_nodes(kind, ScriptedUpstream(calls_then_echoes())) as (holder, service),
        holder.turn("Go.", **options) as turn,
    ):
        needed = await until(turn, turnward.ApprovalNeeded)
        seen = [await claims(service, needed.id)]
        turn.approve(needed)
        await until(turn, turnward.ToolCalled)
        seen += [await claims(service, needed.id, "bob"), await claims(service, "another")]
        seen += [await claims(service, needed.id), await claims(holder, needed.id)]
    assert seen == ["not_found", "not_found", "not_found", '{"order":"A1"}', "not_found"]


async def test_a_client_starts_no_call_after_its_cancel():
    ran = []
    refund = refunding(ran)
    async with (
        served_to_master(ScriptedUpstream(calls_then_echoes())) as (_, client),
        client.turn("Go.", tools=[refund], approve=[refund]) as turn,
    ):
        turn.approve(await until(turn, turnward.ApprovalNeeded))
        turn.cancel()
        assert ((await turn.result()).outcome, ran) == ("cancelled", [])


async def test_a_resume_from_after_a_waiting_call_runs_it_and_repeats_no_event():
    ran = []
    async with served_to_master(ScriptedUpstream(calls_then_echoes())) as (door, old), master_of(door) as new:
        async with old.turn("Go.", tools=[REFUND], **DETACHED) as turn:
            seen = await until(turn, turnward.ToolCalled)
        async with new.resume("t", "s", seen.seq, tools=[refunding(ran)]) as turn:
            events = [event async for event in turn]
    assert (type(events[0]), events[-1].text, ran) == (turnward.ToolReturned, "Refunded.", ["A1"])


async def test_a_resume_with_tools_goes_on_from_after_if_the_start_is_no_longer_kept():
    upstream = ScriptedUpstream(Reply("One two three four five six.", delay=0.01))
    async with served_to_master(upstream, limits={"replay_bytes": 1}) as (_, client):
        async with client.turn("Go.", **DETACHED) as turn:
            events = [event async for event in turn]
        async with client.resume("t", "s", events[-2].seq, tools=[refunding([])]) as turn:
            assert [event async for event in turn] == events[-1:]


async def test_leaving_a_detached_turn_in_the_middle_of_a_call_is_logged_and_the_model_is_told(caplog):
    began = trio.Event()

    async def refund(order: str) -> str:
        began.set()
        await trio.sleep_forever()

    async with served_to_master(ScriptedUpstream(calls_then_echoes())) as (door, client):
        async with client.turn("Go.", tools=[refund], **DETACHED):
            await began.wait()
            [live] = door.turns.live.values()
        await live.life.wait_for_the_end()
    assert ("may have taken effect" in live.ended.text, "left before its calls" in caplog.text) == (
        True,
        True,
    )
