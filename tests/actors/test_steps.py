"""Loops across an agent's steps, through `turnward.Guard` and the proxy."""

import json
import random

import pytest

import turnward
from tests.histories import history, say, step
from tests.support import PATHS, asking, cli, ending, last_conversation, scripted, streamed
from turnward.testing import Reply, ScriptedUpstream

WORDS = ["alder", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew"]
ORDER = random.Random(0).choices(WORDS[:3], k=20)
STUCK = {
    "identical": history(lambda i: step("read", {"path": "a"}, "one two three four five"), 5),
    "times and pids": history(lambda i: step("sh", {"cmd": "make"}, f"12:00:0{i} pid {40 + i} failed"), 6),
    "jitter": history(lambda i: step("book", {"seats": i}, "Error: the flight is full"), 12),
    "edits": history(
        lambda i: step("edit", {"text": WORDS[i]}, "saved") + step("test", {}, "FAILED test_a"), 12
    ),
    "irregular": history(lambda i: step("read", {"path": ORDER[i]}, f"the notes on {ORDER[i]} say so"), 20),
    "go on": history(
        lambda i: step("sh", {}, "Error: no") + say("assistant", WORDS[i]) + say("user", "Continue."), 6
    )[:-2],
    "text": history(
        lambda i: say("assistant", f"{WORDS[i]}\n```bash\nmake\n```") + say("user", "make: Error 2"), 6
    ),
}
HEALTHY = {
    "polling": history(lambda i: step("sh", {"cmd": "sleep 30; status"}, "job 7: running"), 25),
    "asked for": history(lambda i: step("press", {"key": "down"}, "ok"), 8, "Press down eight times."),
    "ok, then news": history(
        lambda i: step("next", {}, "ok") + step("read", {}, f"this page is about {WORDS[i]}"), 12
    ),
    "separate requests": history(
        lambda i: step("now", {}, "noon") + say("assistant", "Noon.") + say("user", f"And at {WORDS[i]}?"), 9
    ),
}


@pytest.mark.parametrize("kind", STUCK)
def test_an_agent_that_learns_nothing_is_stuck_until_a_person_steps_in(kind):
    assert turnward.Guard().stuck(STUCK[kind]).summary
    helped = STUCK[kind] + say("user", "I have mended the config. Try it now.") + STUCK[kind][-2:]
    assert turnward.Guard().stuck(helped) is None


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_agent_is_left_alone_at_every_step(kind):
    assert turnward.Guard().feed(HEALTHY[kind]) is None


@pytest.mark.parametrize("api", PATHS)
async def test_a_stuck_history_in_any_format_is_not_sent_upstream(api):
    pairs = {
        "chat": step("sh", {}, "Error: no"),
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "sh", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Error"}]},
        ],
        "responses": [
            {"type": "function_call", "call_id": "c", "name": "sh", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Error: no"},
        ],
    }
    messages = history(lambda i: pairs[api], 5)
    async with asking(ScriptedUpstream("Never asked.")) as ask:
        response = await ask(api, **{"input" if api == "responses" else "messages": messages})
    assert response.json()["turnward"]["outcome"] == "guarded"
    assert ask.upstream.requests == []
    status, out, err = await cli("scan", "--jsonl", stdin=json.dumps({"id": 1, "messages": messages}))
    assert (status, json.loads(out)["hit"]["rule"]) == (0, "tool_cycle")
    assert "1 of 1 would have been stopped (1 tool_cycle)" in err


@pytest.mark.parametrize("stream", [True, False])
async def test_copies_of_one_call_do_not_reach_the_client(stream):
    function = {"name": "pay", "arguments": '{"to": "gardener"}'}
    calls = ({"tool_calls": [{"index": i, "id": f"d{i}", "function": function}]} for i in range(9))
    async with asking(ScriptedUpstream(streamed(*calls, finish="tool_calls"))) as ask:
        response = await ask("chat", stream=stream)
    assert "repeated_call" in response.text
    assert '"d1"' not in response.text


async def test_with_retry_a_stuck_agent_is_told_once_and_then_stopped():
    def look() -> str:
        return "Error: it is dark"

    looks = Reply(tool_calls=[("look", {})])
    async with scripted(looks, guard={"on_hit": "retry"}) as (rt, upstream):
        ended = await ending(rt, "Find it.", tools=[look], max_steps=20)
    assert (ended.outcome, len(upstream.requests)) == ("guarded", 6)
    assert "look({})" in last_conversation(upstream)[-1]


async def test_thinking_past_its_limit_is_cut_and_the_model_answers():
    thinking = " ".join(f"Perhaps {a} or {b}." for a in WORDS for b in WORDS)
    async with scripted(Reply("Late.", reasoning=thinking), "Oak.") as (rt, upstream):
        ended = await ending(rt, "Which?", guard={"reasoning_chars": 200})
    assert (ended.outcome, ended.text) == ("completed", "Oak.")
    assert thinking[:150] in "".join(last_conversation(upstream))


def test_word_salad_hits_and_data_does_not():
    rng = random.Random(0)
    syllables = [c + v for c in "bcdfghlmnprstvw" for v in "aeiou"]
    salad = " ".join("".join(rng.choices(syllables, k=4)) for _ in range(200))
    assert turnward.Guard().feed(salad).rule == "salad"
    assert turnward.Guard(profile="rice").feed(salad) is None
    for alphabet in ("acgt", "ACDEFGHIKLMNPQRSTVWY", "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOP0123456789/"):
        assert turnward.Guard().feed("".join(rng.choices(alphabet, k=5_000))) is None


def test_lines_that_carry_data_pass_and_a_running_count_does_not():
    numbers = random.Random(0).sample(range(900), 14)
    line = "sed -i '{}s/old_name/new_name/' module.py\n"
    assert turnward.Guard().feed("```bash\n" + "".join(map(line.format, numbers))) is None
    assert turnward.Guard().feed("".join(f"Step {i}: look at it again\n" for i in range(14)))
