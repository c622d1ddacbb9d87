"""What the proxy remembers of an agent's steps from one request to the next."""

import gc
import json
import random

import pytest

from tests.histories import say, step
from tests.support import asking, seeds
from turnward import Guard
from turnward.actors.guard.steps.memory import Memory
from turnward.actors.guard.steps.trail import Trail
from turnward.testing import Reply, ScriptedUpstream

TASK = say("user", "Fix the build.")
SESSION = {"x-turnward-session": "night"}
SUMMARIES = [
    "This session is being continued from a previous conversation that ran out of context. It fails.",
    "Another language model started to solve this problem and produced a summary of its thinking.",
    "Summary of the conversation so far: the build fails.",
]


def failing(first, count, command="make"):
    return [
        m for n in range(first, first + count) for m in step("sh", {"cmd": command}, "Error 2", id=f"c{n}")
    ]


async def is_stopped(ask, messages, headers=SESSION, **fields):
    response = await ask("chat", headers, messages=messages, **fields)
    return response.json()["turnward"]["outcome"] == "guarded"


@pytest.mark.parametrize("summary", SUMMARIES)
@pytest.mark.parametrize(("keeps_the_task", "headers"), [(False, SESSION), (True, SESSION), (True, None)])
@pytest.mark.parametrize("kept_steps", [0, 1])
async def test_a_loop_is_seen_across_compactions_at_its_fifth_step(
    summary, keeps_the_task, headers, kept_steps
):
    async with asking(ScriptedUpstream(strict=False)) as ask:
        messages = TASK
        for done in range(5):
            assert not await is_stopped(ask, messages, headers)
            if done in (2, 4):
                assert not await is_stopped(ask, messages + say("user", "Sum it all up."), headers)
                messages = (
                    TASK * keeps_the_task + say("user", summary) + failing(done - kept_steps, kept_steps)
                )
                assert not await is_stopped(ask, messages, headers)
            messages = messages + failing(done, 1)
        assert await is_stopped(ask, messages, headers)
        assert not await is_stopped(ask, messages + say("user", "I mended it. Try once more."), headers)


async def test_a_loop_is_seen_through_a_window_that_slides():
    async with asking(ScriptedUpstream()) as ask:
        stopped = [await is_stopped(ask, TASK + failing(first, 2)) for first in range(4)]
    assert stopped == [False, False, False, True]


async def test_the_same_short_run_may_be_made_again_and_again():
    async with asking(ScriptedUpstream()) as ask:
        for _ in range(6):
            for count in (0, 1, 2, 3, 3, 4):
                assert not await is_stopped(ask, TASK + failing(0, count))


@pytest.mark.parametrize(
    ("parent", "child", "childs_prompt"),
    [
        (
            {"x-claude-code-session-id": "s"},
            {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"},
            [],
        ),
        (SESSION | {"thread-id": "1"}, SESSION | {"thread-id": "2"}, []),
        (SESSION, SESSION, say("system", "You are a helper.")),
    ],
)
async def test_a_sub_agent_and_a_side_request_do_not_mix_with_their_parent(parent, child, childs_prompt):
    summary = say("user", SUMMARIES[0])
    async with asking(ScriptedUpstream()) as ask:
        assert not await is_stopped(ask, TASK + failing(0, 3), parent)
        assert not await is_stopped(ask, childs_prompt + summary + failing(10, 4), child)
        assert not await is_stopped(ask, say("user", "Give this a title."), parent)
        assert not await is_stopped(ask, summary + failing(3, 1), parent)
        assert await is_stopped(ask, summary + failing(3, 2), parent)


@pytest.mark.parametrize("task", ["## Summary\nThe build fails.", SUMMARIES[2]])
async def test_a_task_that_looks_like_a_summary_can_be_run_again(task):
    async with asking(ScriptedUpstream()) as ask:
        assert await is_stopped(ask, say("user", task) + failing(0, 5))
        assert not await is_stopped(ask, say("user", task))


async def test_steps_are_not_carried_past_new_words_or_from_a_twin():
    summary = say("user", SUMMARIES[0])
    async with asking(ScriptedUpstream(strict=False)) as ask:
        assert await is_stopped(ask, TASK + failing(0, 5))
        assert not await is_stopped(ask, TASK + say("user", "Forget that, and write the docs.") + summary)
        assert not await is_stopped(ask, TASK + failing(10, 1, "ls"), None)
        assert await is_stopped(ask, TASK + failing(20, 5), None)
        assert not await is_stopped(ask, TASK + summary, None)


async def test_the_memory_has_as_much_room_after_many_turns():
    calls = Reply(tool_calls=[("sh", {})])
    async with asking(ScriptedUpstream(calls, strict=False), limits={"remembered_steps": 20}) as ask:
        for n in range(12):
            await is_stopped(
                ask, TASK + failing(0, 4) + say("user", "Try this."), {"x-turnward-session": f"{n}"}
            )
        await is_stopped(ask, TASK + failing(0, 4))
        assert await is_stopped(ask, say("user", SUMMARIES[0]) + failing(4, 1))


@pytest.mark.parametrize("prompt", ["Step {} of 50. Do something.", "What is your next action?"])
async def test_the_same_talk_is_a_loop_only_for_one_who_could_act(prompt):
    talk = [
        m for n in range(14) for m in say("assistant", "I will look at it.") + say("user", prompt.format(n))
    ]
    async with asking(ScriptedUpstream()) as ask:
        assert await is_stopped(ask, TASK + talk, tools=[{"type": "function", "function": {"name": "sh"}}])
        assert not await is_stopped(ask, TASK + talk)


async def test_a_person_who_spoke_just_before_a_compaction_is_not_forgotten():
    async with asking(ScriptedUpstream(Reply(tool_calls=[("sh", {"cmd": "make"})]), strict=False)) as ask:
        assert not await is_stopped(ask, TASK + failing(0, 5) + say("user", "I mended it. Try once more."))
        assert not await is_stopped(ask, say("user", SUMMARIES[0]) + failing(5, 1))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("results", "requests"), [(["Error 2"] * 9, 5), (list("abcdefghi"), 10)])
async def test_steps_are_followed_through_previous_response_id(stream, results, requests):
    upstream = ScriptedUpstream(Reply(tool_calls=[("sh", {"cmd": "make"})]), strict=False)
    fields = {"input": "Fix the build."}
    async with asking(upstream, api="responses") as ask:
        for result in [*results, None]:
            response = await ask("responses", stream=stream, **fields)
            last_event = response.text.rpartition("data: ")[2]
            reply = json.loads(last_event)["response"] if stream else response.json()
            if reply["turnward"]["outcome"] == "guarded":
                break
            output = {
                "type": "function_call_output",
                "call_id": reply["output"][0]["call_id"],
                "output": result,
            }
            fields = {"input": [output], "previous_response_id": reply["id"]}
    assert len(upstream.requests) == requests


@pytest.mark.parametrize("seed", seeds(25))
async def test_memory_never_changes_the_judgement_of_a_history_that_is_whole(seed):
    rng = random.Random(seed)
    histories = [list(TASK), list(TASK)]
    async with asking(ScriptedUpstream(strict=False)) as ask:
        for n in range(40):
            messages = rng.choice(histories)
            if rng.random() < 0.1:
                del messages[rng.randrange(1, len(messages) + 1, 2) :]
            command = rng.choices(["make", "ls", "sleep 1"], [12, 2, 1])[0]
            messages += step("sh", {"cmd": command}, rng.choices(["Error 2", "fine"], [9, 1])[0], id=f"c{n}")
            sent = messages + say("user", f"What about part {'x' * n}?") * (rng.random() < 0.1)
            assert await is_stopped(ask, sent) == bool(Guard().stuck(sent)), n


async def test_a_history_that_has_only_grown_is_not_read_again(monkeypatch):
    read = []
    add = Trail.add
    monkeypatch.setattr(Trail, "add", lambda trail, entry: read.append(entry) or add(trail, entry))
    messages = TASK + [m for n in range(200) for m in step("read", {"n": n}, f"page {n}", id=f"c{n}")]
    async with asking(ScriptedUpstream()) as ask:
        await is_stopped(ask, messages[:-2])
        read.clear()
        await is_stopped(ask, messages)
    assert len(read) == 2


def everything_in(root):
    held = {id(root): root}
    unseen = [root]
    while unseen:
        for one in gc.get_referents(unseen.pop()):
            if id(one) not in held and not (callable(one) or isinstance(one, type(gc))):
                held[id(one)] = one
                unseen.append(one)
    return held.values()


async def test_memory_holds_no_text_and_is_bounded():
    secret = "a secret " * 99
    async with asking(ScriptedUpstream(), limits={"remembered_steps": 20}) as ask:
        for n in range(30):
            messages = say("user", secret) + step("sh", {"cmd": secret}, secret) + failing(0, 3)
            await is_stopped(ask, messages, {"x-turnward-session": f"s{n}"})
        gc.collect()
        held = [one for memory in gc.get_objects() if type(memory) is Memory for one in everything_in(memory)]
        assert not await is_stopped(
            ask, say("user", SUMMARIES[0]) + failing(3, 2), {"x-turnward-session": "s0"}
        )
        assert await is_stopped(ask, say("user", SUMMARIES[0]) + failing(3, 2), {"x-turnward-session": "s29"})
    assert any(type(one) is Trail for one in held)
    assert not [one for one in held if isinstance(one, str | bytes) and "secret" in repr(one)]
