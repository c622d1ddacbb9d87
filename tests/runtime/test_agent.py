import json

import pytest
import trio

import turnward
from tests.support import HANG, LOOP, gateway, of, run, scripted, socket, text_of
from turnward import Hit, Progress, ToolCalled, ToolReturned
from turnward.testing import Reply, ScriptedUpstream


async def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    await trio.sleep(1)
    return a + b


def shout(text: str) -> str:
    raise ValueError(text)


async def wait() -> str:
    await trio.sleep_forever()


def calls(*pairs, **fields):
    return Reply(tool_calls=pairs, **fields)


def results(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]


def generations(upstream):
    return [request for request in upstream.requests if request.purpose == "generator"]


async def test_calls_run_together_and_results_and_reasoning_go_back(autojump_clock):
    async with scripted(calls(("add", {"a": 1}), ("add", {"a": 2, "b": 5}), reasoning="hm"), "7") as (
        rt,
        upstream,
    ):
        events = await run(rt, tools=[add])
        assert trio.current_time() == 1
    first, second = upstream.requests
    spec = first.body["tools"][0]["function"]
    assert (spec["description"], spec["parameters"]["required"]) == ("Add two numbers.", ["a"])
    assert (results(second), second.body["messages"][1]["reasoning_content"]) == (["2", "7"], "hm")
    assert (events[-1].text, len(of(ToolCalled, events))) == ("7", 2)


async def test_a_tools_error_goes_back_to_the_model(autojump_clock):
    autojump_clock.autojump_threshold = 0.1  # One tool runs in a thread.
    step = calls(("shout", {"text": "no"}), ("add", {"a": "x"}), ("missing", {}), ("wait", ""))
    async with scripted(step, "Sorry") as (rt, upstream):
        events = await run(rt, tools=[add, shout, wait], tool_timeout_ms=500)
    for result, cause in zip(
        results(upstream.requests[1]), ["ValueError: no", "$.a", "missing", "500 ms"], strict=True
    ):
        assert cause in result
    assert [event.error for event in of(ToolReturned, events)] == [True] * 4


async def test_a_call_from_a_cut_stream_never_runs():
    async with scripted(calls(("add", '{"a": 1, "note": "' + "again and " * 500))) as (rt, _):
        events = await run(rt, tools=[add])
    assert (events[-1].outcome, events[-1].hit.stream, of(ToolCalled, events)) == ("guarded", "tool", [])


@pytest.mark.parametrize(("period", "guard", "steps"), [(1, {}, 5), (3, {}, 15), (1, {"on_hit": "retry"}, 6)])
async def test_the_same_calls_with_the_same_results_are_a_loop(autojump_clock, period, guard, steps):
    async with scripted(lambda r: calls(("add", {"a": len(results(r)) % period}))) as (rt, upstream):
        events = await run(rt, tools=[add], guard=guard)
    assert (events[-1].outcome, of(Hit, events)[0].rule, len(upstream.requests)) == (
        "guarded",
        "tool_cycle",
        steps,
    )


async def test_polling_with_changing_results_is_no_loop_but_meets_the_step_limit():
    ticks = iter(range(99))

    def poll() -> int:
        return next(ticks)

    async with scripted(calls(("poll", {}))) as (rt, upstream):
        ended = (await run(rt, tools=[poll], max_steps=9))[-1]
    assert (ended.outcome, "max_steps" in ended.error.message, len(upstream.requests)) == (
        "over_budget",
        True,
        9,
    )


async def test_a_websocket_client_runs_its_own_tools():
    upstream = ScriptedUpstream(calls(("look", {"at": "sky"})), "Blue")
    async with gateway(upstream) as door, socket(door.url) as ws:
        await ws.start(tools=[{"name": "look", "parameters": {"type": "object"}}])
        call = await ws.last("tool_call")
        await ws.send("tool_result", id=call["id"], content={"colour": "blue"})
        assert (await ws.last())["text"] == "Blue"
    assert (json.loads(call["arguments"]), results(upstream.requests[1])) == (
        {"at": "sky"},
        ['{"colour":"blue"}'],
    )


async def test_cancel_is_harmless_before_during_and_after_and_a_deadline_stops_a_turn():
    async with gateway(ScriptedUpstream(HANG)) as door, socket(door.url) as ws:
        await ws.send("cancel")
        await ws.start()
        for _ in range(3):
            await ws.send("cancel")
        assert (await ws.last())["outcome"] == "cancelled"
        await ws.send("cancel")
        await ws.start(deadline_ms=30)
        assert (await ws.last())["outcome"] == "timed_out"


async def test_the_preset_verifies_with_the_turns_model_and_cannot_recurse():
    def model(request):
        if request.prompt == "Inner?":
            assert "tools" not in request.body
            return next(inner)
        return "Done" if results(request) else calls(("verify_answer", {"question": "Inner?", "n": 2}))

    inner = iter(["0.2", "0.9"])
    async with scripted(model, judge=float, verify={"generation": "subagent"}) as (rt, upstream):
        events = await run(rt, preset="deep_verifier", model="mine")
    first = generations(upstream)[0]
    last = generations(upstream)[-1]
    answer = json.loads(results(last)[0])
    usage = events[-1].usage
    assert (answer["best"], answer["candidates"][answer["index"]], text_of(events)) == ("0.9", "0.9", "Done")
    assert (len(first.body["tools"]), json.dumps(first.body["tools"])) == (5, json.dumps(last.body["tools"]))
    assert (usage.generator.calls, usage.verifier.calls) == (4, 6)
    assert {request.body["model"] for request in upstream.requests} == {"mine"}


async def test_the_other_built_in_tools_and_a_model_cannot_name_a_path(tmp_path):
    (tmp_path / "mine.md").write_text("## Criteria\n### A\nB")
    step = calls(
        ("verifier_select", {"problem": "?", "candidates": ["0.1", "0.8"]}),
        ("verifier_compare", {"problem": "?", "trajectory_a": "0.7", "trajectory_b": "0.2"}),
        ("verifier_track", {"problem": "?", "steps": ["0.9"]}),
        ("verifier_criteria", {"template": "code_review"}),
        ("verifier_select", {"problem": "?", "candidates": ["0.1"], "criteria": "mine.md"}),
    )
    async with scripted(step, "ok", judge=lambda text: float(text[-3:])) as (rt, upstream):
        await run(rt, builtin_tools=[name for name, _ in step.tool_calls])
    *good, refused = results(generations(upstream)[-1])
    select, compare, track, criteria = map(json.loads, good)
    assert (select["index"], compare["winner"], track["done"], criteria["name"]) == (
        1,
        "a",
        True,
        "code_review",
    )
    assert refused.startswith("Error: No criteria")


@pytest.mark.parametrize(("include", "pool"), [(True, ["0.5", "0.9"]), (False, ["0.1", "0.9"])])
async def test_auto_verify_replaces_the_draft_and_only_the_winner_enters_the_history(
    autojump_clock, include, pool
):
    script = [calls(("add", {"a": 1}), text="Adding."), "0.5", "0.9", "0.1"]
    async with scripted(
        *script, judge=float, auto_verify=True, verify={"n": 2, "include_draft": include}
    ) as (rt, up):
        events = await run(rt, None, session="s", message="Sum?", tools=[add])
        challenger = generations(up)[-1]
        await run(rt, None, session="s", message="Next", auto_verify=False)
    assert (events[-1].text, sorted(events[-1].verdict.candidates), text_of(events)) == (
        "0.9",
        pool,
        "Adding.",
    )
    assert (results(challenger), challenger.body["tool_choice"]) == (["2"], "none")
    assert [m["content"] for m in up.requests[-1].body["messages"]] == ["Sum?", "Adding.", "2", "0.9", "Next"]


@pytest.mark.parametrize("include", [True, False])
async def test_if_verification_fails_the_draft_stands_unverified(include):
    async with scripted("Draft", "Other", verifier_replies=Reply("no", status=400)) as (rt, _):
        ended = (await run(rt, tools=[add], auto_verify=True, verify={"include_draft": include}))[-1]
    assert (ended.outcome, ended.text, ended.verdict.verified, ended.verdict.error.status) == (
        "completed",
        "Draft",
        False,
        400,
    )


async def test_with_no_tools_auto_verify_starts_all_candidates_together():
    async with scripted(HANG, auto_verify=True) as (rt, upstream), rt.turn("Why?"):
        await upstream.until(lambda: upstream.open == 3)
    assert len(upstream.requests) == 3


@pytest.mark.parametrize("share", [True, False])
async def test_a_sub_agent_is_a_whole_turn_whose_final_text_is_the_candidate(autojump_clock, share):
    finals = iter(["0.9", "", LOOP])

    def model(request):
        assert [m["role"] for m in request.body["messages"][:2]] == ["system", "user"]
        return (
            calls(("add", {"a": 1}), text="Wait.")
            if "tools" in request.body and not results(request)
            else next(finals)
        )

    async with scripted(model, judge=float) as (rt, upstream):
        verdict = await rt.verify("Why?", generation="subagent", subagent_tools=share, tools=[add])
    assert (verdict.best, len(generations(upstream))) == ("0.9", 6 if share else 3)
    assert sorted(loss.error.message[-8:] if loss.error else loss.outcome for loss in verdict.dropped) == [
        "guarded",
        "no text.",
    ]


async def test_providers_are_named_and_nothing_falls_back_to_raw():
    async def mine(task):
        return ["0.3", "0.8", "Round and round. " * 9][task.candidate]

    async with scripted(judge=float, providers={"mine": mine}) as (rt, upstream):
        verdict = await rt.verify("Why?", generation="subagent", subagent_provider="mine")
        with pytest.raises(turnward.TurnwardError, match="spawn, mine"):
            await rt.verify("Why?", generation="subagent", subagent_provider="other")
    assert (verdict.index, verdict.dropped[0].outcome, generations(upstream)) == (1, "guarded", [])
    async with scripted(limits={"depth": 0}) as (rt, _):
        with pytest.raises(turnward.TurnwardError, match=r"limits\.depth"):
            await rt.verify("Why?", generation="subagent")


@pytest.mark.parametrize(
    ("verifier", "outcome", "seconds"),
    [(None, "no_progress", 3), ("?", "completed", 8), (HANG, "completed", 8)],
)
async def test_the_stop_loss_ends_a_stalled_agent_and_never_delays_or_stops_it_otherwise(
    autojump_clock, verifier, outcome, seconds
):
    def model(request):
        return calls(("add", {"a": len(results(request))})) if len(results(request)) < 8 else "Done"

    async with scripted(model, judge=lambda text: 0.1, verifier_replies=verifier) as (rt, _):
        events = await run(rt, tools=[add], track={"patience": 3})
        assert (events[-1].outcome, trio.current_time()) == (outcome, seconds)
    assert all((event.score is None) == bool(event.error) == bool(verifier) for event in of(Progress, events))


async def test_each_sub_agent_has_its_own_stop_loss(autojump_clock):
    def model(request):
        return calls(("add", {"a": len(results(request))}))

    async with scripted(model, judge=lambda text: 0.1) as (rt, _):
        events = await run(rt, tools=[add], track={"patience": 3}, verify={"n": 2, "generation": "subagent"})
    assert events[-1].outcome == "no_progress"
    assert sorted(event.candidate for event in of(Progress, events)) == [0, 0, 0, 1, 1, 1]


async def test_an_unknown_subagent_provider_is_refused():
    async with turnward.open_runtime(transport=ScriptedUpstream()) as rt:
        with pytest.raises(turnward.TurnwardError, match="provider"):
            await rt.verify("Why?", subagent_provider="nobody")


async def test_a_hit_inside_verify_answer_is_not_blamed_on_a_candidate_of_the_turn():
    upstream = ScriptedUpstream(
        Reply(tool_calls=[("verify_answer", {"question": "Which?", "n": 1})]), LOOP, "Mercury"
    )
    async with (
        turnward.open_runtime(transport=upstream) as rt,
        rt.turn("Why?", builtin_tools=["verify_answer"], verify={"n": 2}) as turn,
    ):
        blamed = [event.candidate async for event in turn if isinstance(event, turnward.Hit)]
    assert (turn.ended.verdict.index, turn.ended.verdict.dropped) == (0, [])
    assert 0 not in blamed


async def test_a_provider_is_handed_no_tool_that_needs_approval():
    async def provider(task):
        return f"I have {len(task.tools)} tools."

    verify = {"n": 1, "generation": "subagent", "subagent_provider": "mine"}
    async with scripted(providers={"mine": provider}) as (rt, _):
        with pytest.raises(turnward.TurnwardError, match="no approval"):
            await run(rt, tools=[add], approve=[add], verify=verify)
        ended = (await run(rt, tools=[add], approve=[add], verify=verify | {"subagent_tools": False}))[-1]
    assert ended.text == "I have 0 tools."
