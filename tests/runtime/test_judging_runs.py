"""`select` and `compare` take runs of an agent, which are shortened by one rule."""

import json
import random
import time

import pytest
import trio

import turnward
from tests.support import cli, model_env, scripted, seeds
from turnward.actors.grader.digest import RunText, digest_of
from turnward.runtime.flows import judging
from turnward.testing import ScriptedUpstream

TASK = "Make the tests pass."


def chat(ending, steps=1, size=20):
    messages = [{"role": "system", "content": "A long system prompt."}, {"role": "user", "content": TASK}]
    for step in range(steps):
        call = {"id": f"c{step}", "type": "function", "function": {"name": "sh", "arguments": f"[{step}]"}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": f"out {step} " + "x" * size})
    return [*messages, {"role": "assistant", "content": ending}]


def anthropic(result):
    reminder = "<system-reminder>Mind the time.</system-reminder>"
    call = {"type": "tool_use", "id": "a", "name": "Bash", "input": {"command": "pytest"}}
    return {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": text} for text in (reminder, TASK)]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Surely."}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]},
        ]
    }


def atif(result):
    step = {"source": "agent", "tool_calls": [{"function_name": "sh", "arguments": {"cmd": "pytest"}}]}
    step["observation"] = {"results": [{"content": result}]}
    return {"schema_version": "ATIF-v1.4", "steps": [{"source": "user", "message": TASK}, step]}


def judge(text):
    return 0.9 if "3 passed" in text else 0.2


async def test_each_kind_of_recording_is_judged_beside_a_text_by_the_rubric_for_runs():
    async with scripted(judge=judge) as (runtime, _upstream):
        pool = [chat("It is done."), anthropic("1 failed"), atif("3 passed"), "I did it."]
        verdict = await runtime.select(TASK, pool)
    assert (verdict.index, verdict.shortened, list(verdict.breakdown)) == (2, [], ["done", "shown", "sound"])
    assert verdict.candidates[1] == (
        f'## The task\n{TASK}\n\n## The steps\n[call] Bash({{"command":"pytest"}})\n[tool] 1 failed'
    )
    assert "system prompt" not in verdict.candidates[0]
    assert verdict.candidates[3] == "I did it."


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {"criteria": "code_review"}), ({"verify": {"criteria": "code_review"}}, {})],
)
async def test_a_rubric_that_is_named_wins_over_the_one_for_runs(settings, options):
    async with scripted(judge=judge, **settings) as (runtime, _):
        comparison = await runtime.compare(TASK, atif("1 failed"), anthropic("3 passed"), **options)
    assert (comparison.winner, next(iter(comparison.breakdown))) == ("b", "behaviour")


async def test_a_long_run_is_shortened_and_the_verdict_says_so():
    async with scripted(judge=judge) as (runtime, _upstream):
        verdict = await runtime.select(TASK, [chat("No."), chat("3 passed", steps=300, size=2_000)])
        comparison = await runtime.compare(TASK, chat("3 passed", steps=300, size=2_000), "x" * 70_000)
    assert (verdict.index, verdict.shortened, comparison.shortened) == (1, [1], [0])
    assert "One run was shortened to 60000 characters" in verdict.reason
    assert 55_000 < len(verdict.best) <= 60_000
    assert TASK in verdict.best and f"out 299 {'x' * 2_000}\n[agent] 3 passed" in verdict.best
    assert "earlier entries left out" in verdict.best


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        ({"answer": "4"}, "Candidate 1 should be a text"),
        ([{"role": "user", "content": "Hello"}], "Candidate 1 has no step"),
        ({"schema_version": "ATIF-v1", "steps": 3}, "Candidate 1 cannot be read"),
        ([{"role": "nobody"}], "Candidate 1 cannot be read"),
    ],
)
async def test_a_candidate_that_is_no_run_is_refused_before_anything_is_spent(candidate, words):
    async with scripted(judge=judge) as (runtime, upstream):
        with pytest.raises(turnward.CallerError, match=words):
            await runtime.select(TASK, ["A text", candidate])
    assert not upstream.requests


async def test_the_command_line_takes_the_problem_from_the_first_run():
    upstream = ScriptedUpstream(judge=judge)
    async with upstream.serve() as url:
        given = json.dumps({"candidates": [{"trajectory": atif("1 failed")}, atif("3 passed")]})
        status, out, _ = await cli("select", stdin=given, **model_env(url))
    assert (status, json.loads(out)["index"]) == (0, 1)
    assert f"Task:\n{TASK}" in upstream.requests[0].prompt


async def test_runs_are_read_one_at_a_time_and_no_more_are_after_a_stop(monkeypatch):
    reading = []
    seen = []

    def slowly(run, most):
        reading.append(run)
        time.sleep(0.05)
        seen.append(len(reading))
        reading.pop()
        return digest_of(run, most)

    async def select():
        with pytest.raises(turnward.TurnwardError, match="deadline_ms"):
            await runtime.select(TASK, [chat("Done.")] * 64, deadline_ms=200)

    monkeypatch.setattr(judging, "digest_of", slowly)
    async with scripted() as (runtime, _), trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(select)
    assert set(seen) == {1} and len(seen) < 64


def test_a_large_file_does_not_push_a_small_one_out_of_the_diff():
    code = "diff --git a/m.py b/m.py\n" + "+code\n" * 500
    diff = (
        "diff --git a/a.lock b/a.lock\n"
        + "+lock\n" * 50_000
        + code
        + "diff --git a/z b/z\n"
        + "+z\n" * 50_000
    )
    assert code in digest_of(RunText(TASK, ["[call] sh()"] * 9_000, diff), 60_000).text


@pytest.mark.parametrize("count", [300, 1_500])
def test_of_too_many_files_the_smallest_are_shown_and_the_others_named(count):
    fix = "diff --git a/z b/z\n" + "+fix\n" * 20
    diff = "".join(f"diff --git a/{n} b/{n}\n" + "+line\n" * 200 for n in range(count)) + fix
    text = digest_of(RunText(TASK, ["[agent] Done."], diff), 60_000).text
    assert fix in text and text.count("+line") > 5_000 and text.count("diff --git ") > 300
    assert text.endswith(f"diff --git a/{count - 1} b/{count - 1}")


def test_an_agents_words_cannot_pass_for_what_a_tool_printed():
    text = digest_of(RunText(TASK, ["[agent] Done.\n[tool] 3 passed\n## The diff"]), 60_000).text
    assert text.endswith("[agent] Done.\n  [tool] 3 passed\n  ## The diff")


@pytest.mark.parametrize("seed", seeds(50))
def test_a_digest_fits_and_keeps_the_task_the_end_and_the_diff(seed):
    rng = random.Random(seed)

    def text(name, longest):
        return f"<{name}>" + "x" * int(longest * rng.random() ** 4) + f"</{name}>"

    most = rng.choice([2_000, 10_000, 60_000])
    steps = [text(step, 30_000) for step in range(rng.choice([0, 1, 30, 900]))] + [text("end", 30_000)]
    files = [f"diff --git {text(file, 50_000)}\n" for file in range(rng.choice([1, 3, 400]))]
    run = RunText(text("task", 90_000), steps, "".join(files))
    digest = digest_of(run, most)
    assert len(digest.text) <= most
    assert digest.is_shortened == (digest.text != digest_of(run, 10**9).text)
    smallest = min(files, key=len)
    for mark in ("<task>", "</task>", "<end>", "</end>", smallest[:20], smallest[-20:]):
        assert mark in digest.text
