"""Attempts that ask a model: the guard, the limits, the judge and `--refine`."""

import json
import os
import random
import shlex
import signal
from pathlib import Path

import psutil
import pytest
import trio

from tests.repositories import attempts, copies, each, out, sh
from tests.runs import agent, costing, everywhere, records, until
from tests.support import HANG, LOOP, eventually, process, served, server_error, web
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.usefixtures("repository")
slow = pytest.mark.slow
CHECK = "--check 'sh tests/check.sh'"
VERIFIER = {"TURNWARD_VERIFIER_BASE_URL": "URL", "TURNWARD_VERIFIER_MODEL": "judge"}
PRICES = "--set prices.input=1000 --set prices.output=0"
HELPERS = """
ME = int(os.environ["TURNWARD_ATTEMPT"])
def write(text):
    open("code.txt", "a").write(text + "\\n")
def wait_for(name):
    while not os.path.exists(os.environ["OUT"] + "/" + name): time.sleep(0.02)
"""


def scoring(*scores):
    """An agent whose attempts write these, and a verifier that believes them."""
    upstream = ScriptedUpstream("Fine.", judge=lambda text: float(text.split("\n+worth ")[1].split()[0]))
    return upstream, HELPERS + f"ask('Mend it.'); write('worth %s' % {scores}[ME])"


def judged(upstream):
    return [request for request in upstream.requests if request.purpose == "verifier"]


async def test_a_stuck_attempt_is_ended_and_dropped_and_each_has_its_own_bill():
    upstream = ScriptedUpstream(lambda request: LOOP if request.messages[0].text == "0" else costing(2_000))
    code = HELPERS + "write('fixed %d' % ME); ask(str(ME))\nwhile not ME: time.sleep(1)"
    done = await attempts(f"--attempts 2 {CHECK} {PRICES}", code, upstream)
    assert (done.ending, each(done, "outcome"), each(done, "passed")) == (
        ("finished", 0),
        ["stuck", "finished"],
        [None, True],
    )
    first, second = each(done, "usage")
    assert (second["cost"], second["calls"], each(done, "turns"), done.record["stops"]) == (2, 1, [1, 1], 1)
    assert first["cost"] + second["cost"] == pytest.approx(done.record["usage"]["cost"])
    assert sh("tail -1 code.txt") == "fixed 1" and "+fixed 0" in Path(each(done, "patch")[0]).read_text()
    assert done.record["hits"][0]["session"].endswith("-attempt-0")


@slow
async def test_a_loop_in_a_side_job_does_not_drop_an_attempt():
    upstream = ScriptedUpstream(lambda request: "Fine." if request.body.get("tools") else LOOP)
    done = await attempts(
        "--attempts 1", HELPERS + "ask(tools=TOOLS); ask('A title?'); write('fixed')", upstream
    )
    assert (done.ending, done.record["stops"]) == (("finished", 0), 1)


@slow
async def test_max_stops_ends_the_whole_run():
    done = await attempts(f"--attempts 5 --max-stops 2 {CHECK}", "ask()", ScriptedUpstream(LOOP))
    assert (done.ending, each(done, "outcome")) == (("stuck", 81), ["stuck", "stuck"])


@slow
async def test_the_losers_requests_are_closed_at_once_though_their_processes_linger():
    def model(request):
        out("asked").touch()
        return HANG

    upstream = ScriptedUpstream(model)
    code = (
        HELPERS
        + """
if ME:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=ask, daemon=True).start()
    wait_for("closed")
    print("Bye.")
else:
    wait_for("asked")
    write("fixed")
"""
    )

    async def tell_when_closed():
        await upstream.until(lambda: upstream.requests and not upstream.open)
        out("closed").touch()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tell_when_closed)
        done = await attempts("--attempts 2 --set limits.grace_ms=60000", code, upstream)
    assert (done.ending, len(upstream.requests), each(done, "outcome")[1]) == (
        ("finished", 0),
        1,
        "cancelled",
    )
    assert Path(each(done, "stdout")[1]).read_text() == "Bye.\n"


@slow
async def test_the_limits_are_for_all_attempts_together():
    upstream = ScriptedUpstream("Fine.")
    done = await attempts(
        f"--attempts 9 --max-requests 5 {CHECK}", HELPERS + "write('x'); ask(); ask()", upstream
    )
    assert (done.ending, len(upstream.requests), sh("git status --short")) == (("over_budget", 82), 5, "")
    assert each(done, "outcome") == ["checks_failed", "checks_failed", "over_budget"]


@slow
async def test_strict_refuses_a_winner_that_asked_no_model():
    done = await attempts("--attempts 2 --strict", HELPERS + "write('fixed')")
    assert (done.ending, sh("git status --short")) == (("unguarded", 84), "")


async def test_the_judge_chooses_among_those_that_pass_by_the_task_the_steps_and_the_diff():
    upstream, code = scoring(0.3, 0.99, 0.7)
    check = "--check 'echo Looked.; ! grep -q 0.99 code.txt && grep -q worth code.txt'"
    done = await attempts(f"--attempts 3 --judge {check}", code, upstream, **VERIFIER)
    assert (done.ending, done.record["winner"], sh("tail -1 code.txt")) == (("finished", 0), 2, "worth 0.7")
    assert each(done, "score") == [pytest.approx(0.3), None, pytest.approx(0.7)]
    for words in ("## The task\nMend it.", "[agent] Fine.", "passed.\nLooked.", "## The diff\ndiff --git"):
        assert words in judged(upstream)[0].candidates[0]
    assert "only a claim" in judged(upstream)[0].prompt and "It earns 0.70." in done.err
    assert done.record["usage"]["verifier"]["calls"] == len(judged(upstream)) == done.record["requests"] - 3


@slow
@pytest.mark.parametrize(
    ("scores", "ending", "winner", "drawn"),
    [((0.3, 0.85, 0.99), ("finished", 0), 1, 2), ((0.3, 0.7, 0.5), ("checks_failed", 83), None, 3)],
)
async def test_accept_takes_the_first_that_scores_so_much_and_no_other(scores, ending, winner, drawn):
    upstream, code = scoring(*scores)
    done = await attempts("--attempts 3 --judge --accept 0.8", code, upstream, **VERIFIER)
    assert (done.ending, done.record["winner"]) == (ending, winner)
    assert each(done, "score") == pytest.approx(scores[:drawn])
    assert bool(sh("git status --short")) == (winner is not None)


@slow
@pytest.mark.parametrize(("check", "winner"), [("", None), ("--check 'grep -q worth code.txt'", 0)])
async def test_a_verifier_that_fails_is_told_of_and_only_a_check_can_then_speak_for_a_change(check, winner):
    upstream = ScriptedUpstream("Fine.", verifier=server_error("No such model", 404))
    done = await attempts(f"--attempts 2 --judge {check}", scoring(0.3, 0.9)[1], upstream, **VERIFIER)
    assert (done.record["winner"], each(done, "score")) == (winner, [None, None])
    assert "No such model" in done.err and "gave no grade" in done.err


@slow
async def test_judgements_count_against_the_limits():
    upstream, code = scoring(0.3, 0.9)
    done = await attempts("--attempts 2 --judge --max-requests 4", code, upstream, **VERIFIER)
    assert (done.ending, sh("git status --short")) == (("over_budget", 82), "")
    assert len(upstream.requests) <= 4 and "turnward runs apply" in done.err


@slow
async def test_a_long_run_is_shortened_for_the_judge_without_its_keys_and_the_verdict_says_so():
    upstream, _ = scoring()
    code = (
        HELPERS
        + """
messages = [{"role": "user", "content": "Mend it."}]
for step in range(200):
    call = {"id": f"c{step}", "type": "function", "function": {"name": "look", "arguments": f"[{step}]"}}
    result = f"{os.urandom(1500).hex()} {os.environ['MY_KEY']} seen {step}"
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": result}]
ask(messages=messages, tools=TOOLS); write(f"worth 0.{ME + 5}")
"""
    )
    done = await attempts("--attempts 2 --judge", code, upstream, MY_KEY="sk-0123456789", **VERIFIER)
    shown = judged(upstream)[0].candidates[0]
    assert (done.record["winner"], each(done, "shortened")) == (1, [True, True])
    assert len(shown) <= 60_000 and "Mend it." in shown and "[key] seen 199" in shown
    assert "2 runs were shortened" in done.record["verdict"] and "unverified" in done.record["verdict"]


@slow
async def test_refine_tells_the_next_attempt_in_each_of_its_requests_what_the_check_said():
    upstream = ScriptedUpstream("Fine.")
    code = (
        HELPERS
        + """
first = [{"role": "system", "content": "Be good."}, {"role": "user", "content": "Mend it."}]
ask(messages=first)
ask(messages=[*first, {"role": "assistant", "content": "Fine."}, {"role": "user", "content": "Go on."}])
write("fixed" if "Off by one" in os.environ.get("TURNWARD_FEEDBACK", "") else "wrong")
"""
    )
    check = "--check 'grep -q fixed code.txt || (echo Off by $(echo one).; false)'"
    done = await attempts(f"--attempts 3 --refine {check}", code, upstream)
    tasks = [request.messages[1].text for request in upstream.requests]
    assert (done.record["winner"], tasks[:2], tasks[2]) == (1, ["Mend it."] * 2, tasks[3])
    assert tasks[2].startswith("Mend it.\n\n<earlier_attempt>") and "Off by one." in tasks[2]
    assert "+wrong" in tasks[2] and upstream.requests[3].messages[-1].text == "Go on."


@slow
async def test_refine_with_a_judge_passes_on_its_words_and_still_takes_the_best():
    upstream, code = scoring(0.85, 0.95, 0.4)
    done = await attempts("--attempts 3 --judge --refine", code, upstream, **VERIFIER)
    asked = [request.prompt for request in upstream.requests if request.purpose != "verifier"]
    assert (done.record["winner"], "It earns 0.85." in asked[1], "It earns 0.95." in asked[2]) == (
        1,
        True,
        True,
    )
    assert not any("earlier_attempt" in request.prompt for request in judged(upstream))


@slow
async def test_stop_on_the_page_ends_attempts_that_have_asked_nothing():
    command = ["sh", "-c", "echo fixed >> code.txt; touch $OUT/up; sleep 300"]
    async with (
        served() as (_, url),
        web(url) as http,
        process("run", "--attempts=2", "--", *command) as child,
    ):

        async def busy_sessions():
            return [one for one in (await http.get("/api/state")).json()["sessions"] if one["running"]]

        await until(out("up").exists)
        [session] = await eventually(busy_sessions)
        await http.post("/api/cancel", json={"session": session["session"], "turn": session["running"][0]})
        assert (await child.wait(), records()[0]["outcome"], sh("git status --short")) == (
            143,
            "cancelled",
            "",
        )


STEPS = {
    "chat": """
call = lambda n: {"role": "assistant", "tool_calls": [
    {"id": f"call_{n}_0", "type": "function", "function": {"name": "look", "arguments": "{ }"}}]}
result = lambda n: {"role": "tool", "tool_call_id": f"call_{n}_0", "content": f"seen {n}"}
task = {"role": "user", "content": "Mend it."}
summary = {"role": "user", "content": "This session is being continued from a previous conversation."}
ask("A title?")
for messages in [[task], [task, call(1), result(1)], [summary, call(3), result(3)]]:
    ask(messages=messages, tools=TOOLS, headers={"x-claude-code-session-id": "s"})
""",
    "stored": """
def go(**body):
    body |= {"model": "m", "tools": [TOOLS[0]["function"] | {"type": "function"}]}
    return post(os.environ["OPENAI_BASE_URL"] + "/responses", body)
reply = go(input="Mend it.")
for n in (1, 3):
    result = {"type": "function_call_output", "call_id": reply["output"][0]["call_id"], "output": f"seen {n}"}
    reply = go(input=[result], previous_response_id=reply["id"])
""",
}


@slow
@pytest.mark.parametrize("kind", STEPS)
async def test_the_judge_sees_each_step_once_though_no_request_has_them_all(kind):
    def model(request):
        if not request.body.get("tools"):
            return "A fine title"
        return "Done." if "seen 3" in json.dumps(request.body) else Reply(tool_calls=[("look", {})])

    upstream = ScriptedUpstream(model)
    await attempts("--attempts 1 --judge", HELPERS + STEPS[kind] + "write('x')", upstream, **VERIFIER)
    steps = "[call] look({})\n[tool] seen 1\n[call] look({})\n[tool] seen 3\n[agent] Done.\n[end]"
    assert judged(upstream)[0].candidates[0].startswith(f"## The task\nMend it.\n\n## The steps\n{steps}")


@slow
@pytest.mark.parametrize("seed", range(12))
async def test_a_stop_at_any_moment_leaves_nothing_running_and_the_change_whole_or_absent(seed):
    rng = random.Random(seed)
    upstream = ScriptedUpstream(
        lambda request: rng.choice(["Fine.", "Fine.", "Fine.", LOOP, HANG]), judge=lambda text: 0.9
    )
    flags = rng.choice(["", "--judge", f"{CHECK} --jobs 2 --setup true", f"{CHECK} --accept 0.5 --jobs 3"])
    code = HELPERS + "open('new', 'w').close(); subprocess.Popen(['sleep', '300']); ask(); write('fixed')"
    async with upstream.serve() as url:
        variables = everywhere(url) | VERIFIER | {"TURNWARD_VERIFIER_BASE_URL": url}
        async with process(
            "run", "--attempts=3", *shlex.split(flags), "--", *agent(code), **variables
        ) as child:
            await until(records)
            await trio.sleep(rng.uniform(0, 1.5))
            child.send_signal(signal.SIGTERM)
            await child.wait()
        await upstream.until(lambda: not upstream.open)
    (record,) = records()
    changed = {"finished": "M code.txt\n?? new"}.get(record["outcome"], "")
    assert record["outcome"] in ("finished", "cancelled", "checks_failed")
    assert (sh("git status --short"), copies()) == (changed, [])
    assert all(attempt["outcome"] for attempt in record["attempts"])
    folders = [one.info["cwd"] or "" for one in psutil.process_iter(["cwd"])]
    assert not [folder for folder in folders if folder.startswith(os.environ["TMPDIR"])]
