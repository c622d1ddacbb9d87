"""A program written against the Python names of release 21bd458. Never loosen these."""

import asyncio

import msgspec
import pytest

import turnward
from turnward.testing import Reply, Request, ScriptedUpstream, grades

NAMES = """AsyncioRuntime CandidateEnded Client Comparison CriteriaListing Curve Delta Discard Ended Failure
Hit HitRecord Message Notice Progress Route Runtime Scores Started Subtask SyncRuntime SyncTurn ToolCalled
ToolReturned TurnHandle TurnwardError Usage Verdict connect open_asyncio_runtime open_runtime
open_sync_runtime testing"""
GRADED = "grading calls failed_calls cached_calls error over_budget dry_run letter_mass one_hot usage"
FIELDS = {
    "CandidateEnded": "turn seq session candidate outcome error",
    "Comparison": f"{GRADED} reward_a reward_b winner reason breakdown",
    "CriteriaListing": "available name text rubric",
    "Curve": f"{GRADED} checkpoint_steps scores done advice",
    "Delta": "turn seq session stream candidate step text",
    "Discard": "stream candidate step keep",
    "Ended": "outcome text usage error finish_reason tool_calls hit loop_start verdict comparison curve",
    "Failure": "code message status body retry_after",
    "Hit": "stream candidate step rule unit repeats offset start cancelled alarm",
    "HitRecord": "id time session turn stream rule unit repeats offset start cancelled alarm acknowledged",
    "Message": "role content name tool_calls tool_call_id reasoning_content reasoning_details",
    "Notice": "kind session turn detail",
    "Progress": "step score advice candidate reason error",
    "Route": "base_url model api_key dialect",
    "Scores": "scores calls",
    "ToolCalled": "id name candidate step arguments client",
    "ToolReturned": "id name candidate step content error",
    "Usage": "calls input_tokens output_tokens cached_tokens reasoning_tokens estimated generator verifier",
    "Verdict": f"{GRADED} index best score verified reason strategy candidates ranking scores dropped",
}
LOOP = Reply("So. ", forever="I should check the file again. ")


def test_every_name_and_field_is_there():
    assert set(NAMES.split()) <= set(turnward.__all__)
    for name, fields in FIELDS.items():
        assert set(fields.split()) <= set(getattr(turnward, name).__struct_fields__), name
    error = turnward.TurnwardError("mine", "Why.")
    assert (error.code, str(error), error.failure) == ("mine", "Why.", turnward.Failure("mine", "Why."))


async def test_a_trio_program():
    async def add(a: int, b: int) -> int:
        return a + b

    upstream = ScriptedUpstream(LOOP, Reply(tool_calls=[("add", {"a": 1, "b": 2})], reasoning="hm"), "3")
    async with turnward.open_runtime(transport=upstream, guard={"repeats": 6}) as rt:
        rt.configure(guard={"repeats": None})
        with rt.observe() as notices:
            async with rt.turn("Why?", session="s", turn="t") as turn:
                events = [event async for event in turn]
            assert await anext(notices) == turnward.Notice("started", "s", "t")
        assert isinstance(events[0], turnward.Started)
        assert (turn.name, turn.ended.outcome, turn.ended.hit.repeats) == ("t", "guarded", 6)
        assert turn.ended.text[: turn.ended.loop_start].count("check") == 1
        assert ([hit.rule for hit in await rt.hits()], await rt.acknowledge()) == (["cycle"], 1)
        route = turnward.Route(base_url="http://other.invalid/v1", model="o", api_key="k")
        parts = [{"type": "text", "text": "Sum?", "cache_control": {"type": "ephemeral"}}]
        prompt = [turnward.Message("developer", "Be brief."), {"role": "user", "content": parts, "name": "u"}]
        async with rt.turn(prompt, tools=[add], route=route, temperature=0.5, max_output_tokens=9) as turn:
            assert (await turn.result()).text == "3"
    last = upstream.requests[-1]
    assert isinstance(last, Request)
    assert (last.purpose, last.headers["authorization"], last.finished) == ("generator", "Bearer k", True)
    assert {"model": "o", "temperature": 0.5, "max_tokens": 9, "stream": True}.items() <= last.body.items()
    call = {"type": "function", "id": "call_2_0", "function": {"name": "add", "arguments": '{"a":1,"b":2}'}}
    assert last.body["messages"] == [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "u"},
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "hm"},
        {"role": "tool", "content": "3", "tool_call_id": "call_2_0"},
    ]


def test_a_plain_script():
    upstream = ScriptedUpstream("0.2", "0.9", verifier=lambda asked: grades(asked, lambda t: float(t[-3:])))
    with turnward.open_sync_runtime(transport=upstream) as rt:
        verdict = rt.verify(question="Why?", n=2, strategy="round_robin", criteria={"right": "Right?"})
        assert (verdict.best, verdict.verified, list(verdict.breakdown)) == ("0.9", True, ["right"])
        assert rt.select(problem="?", candidates=["0.9", "0.1"], seed=1).index == 0
        assert rt.compare("?", trajectory_a="0.1", trajectory_b="0.9").winner == "b"
        assert rt.track("?", steps=["0.1", "0.9"], checkpoint_steps=[2]).done
        assert rt.criteria(name="code_review").rubric.criteria
        with rt.tracking("?") as turn:
            assert (turn.step("0.9").advice, len(turn.finish().scores)) == ("done", 1)
        with pytest.raises(turnward.TurnwardError) as refused:
            rt.select("?", [])
    assert refused.value.code == "bad_message"


def test_an_asyncio_service_with_a_provider_and_a_tool_of_its_own():
    async def mine(task: turnward.Subtask) -> str:
        return f"{task.candidate} {task.messages[-1].text}"

    async def main():
        upstream = ScriptedUpstream(*[Reply(tool_calls=[("look", {})])] * 2, "Seen")
        async with turnward.open_asyncio_runtime(transport=upstream, providers={"mine": mine}) as rt:
            verdict = await rt.verify("Why?", 2, generation="subagent", subagent_provider="mine")
            assert verdict.candidates == ["0 Why?", "1 Why?"]
            async with rt.turn("Why?") as turn:
                [call] = (await turn.result()).tool_calls
            assert msgspec.to_builtins(call.function) == {"name": "look", "arguments": "{}"}
            async with rt.turn(message="Why?", session="s", tools=[{"name": "look"}]) as turn:
                async for event in turn:
                    if isinstance(event, turnward.ToolCalled):
                        turn.tool_result(event, {"sky": "blue"})
            return turn.ended.text, upstream.requests[-1].body["messages"][-1]["content"]

    assert asyncio.run(main()) == ("Seen", '{"sky":"blue"}')
