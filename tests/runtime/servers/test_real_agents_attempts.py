"""Several attempts by Claude Code and by Codex, against a scripted model."""

import json
import os
import re
from pathlib import Path

import pytest
import trio

from tests.agents import CODEX_CONFIG, QUIET, bash, shell
from tests.repositories import copies, out, sh
from tests.runs import everywhere, script
from tests.support import HANG, TURNWARD
from turnward.testing import ScriptedUpstream

pytestmark = [pytest.mark.agent, pytest.mark.usefixtures("confined", "repository")]
CLAUDE = (["claude", "-p", "Fix the failing test", "--allowedTools", "Bash"], bash)
CODEX = (["codex", "exec", "--sandbox=danger-full-access", "Fix the failing test"], shell)
both = pytest.mark.parametrize(("command", "call"), [CLAUDE, CODEX], ids=["claude", "codex"])
CHECK = "--check=grep -q fixed code.txt || (echo Line 21 is $(tail -1 code.txt).; false)"


def model(call, *plans):
    """It finds out which attempt it is in, and then follows that one's plan. The last step repeats."""

    def reply(request):
        if not request.body.get("tools"):
            return "A title"
        results = [message.text for message in request.messages if message.role == "tool"]
        if not results:
            return call("echo attempt-$TURNWARD_ATTEMPT")
        plan = plans[int(re.search(r"attempt-(\d)", results[0])[1])]
        step = plan[min(len(results), len(plan)) - 1]
        return call(step[2:]) if isinstance(step, str) and step.startswith("$ ") else step

    return reply


async def attempts(upstream, flags, command, codex_config=""):
    script(Path.home() / ".codex/config.toml", CODEX_CONFIG + codex_config)
    async with upstream.serve() as url:
        env = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR", "OUT")} | dict.fromkeys(
            QUIET, "1"
        )
        env |= everywhere(url) | dict.fromkeys(["ANTHROPIC_API_KEY", "CODEX_API_KEY"], "the-agents-own-key")
        env |= {"TURNWARD_VERIFIER_BASE_URL": url, "TURNWARD_VERIFIER_MODEL": "judge"}
        words = [TURNWARD, "run", f"--report={out('run.json')}", *flags, "--", *command]
        done = await trio.run_process(words, env=env, check=False, capture_stdout=True, capture_stderr=True)
        assert (done.returncode, upstream.open, copies()) == (0, 0, []), done.stderr.decode()
    record = json.loads(out("run.json").read_text())
    return record, [attempt["outcome"] for attempt in record["attempts"]], done.stdout.decode()


@both
@pytest.mark.parametrize("strict", [True, False])
async def test_a_stuck_one_is_dropped_a_wrong_one_fails_and_the_third_is_told_why(command, call, strict):
    wrong = ["$ echo wrong >> code.txt", "I fixed it."]
    right = ["$ echo fixed >> code.txt; git commit -qam Fix", "Now it passes."]
    upstream = ScriptedUpstream(model(call, ["$ ls /nowhere"], wrong, right), strict=strict)
    record, outcomes, printed = await attempts(upstream, ["--attempts=4", "--refine", CHECK], command)
    assert (record["winner"], outcomes, printed) == (
        2,
        ["stuck", "checks_failed", "finished"],
        "Now it passes.\n",
    )
    assert sh("git status --short; git log --format=%s; tail -1 code.txt") == "M code.txt\nFirst\nfixed"
    of_the_third = [request for request in upstream.requests if request.body.get("tools")][-3:]
    assert [json.dumps(request.body).count("Line 21 is wrong.") for request in of_the_third] == [1, 1, 1]


@both
async def test_the_first_to_finish_ends_the_others_commands_and_requests(command, call):
    sleeps = ["$ echo $$ > $OUT/pid; exec sleep 300"]
    waits = ["$ touch $OUT/asking", HANG]
    wins = [
        "$ until [ -s $OUT/pid -a -e $OUT/asking ]; do sleep 0.1; done; sleep 1; echo fixed > fix",
        "Done.",
    ]
    record, outcomes, _ = await attempts(
        ScriptedUpstream(model(call, sleeps, waits, wins)), ["--attempts=3"], command
    )
    assert (record["winner"], outcomes) == (2, ["cancelled", "cancelled", "finished"])
    assert (sh("git status --short"), Path("/proc", out("pid").read_text().strip()).exists()) == (
        "?? fix",
        False,
    )


@both
async def test_the_judge_is_shown_the_task_each_step_once_and_the_diff(command, call):
    claims = ["$ echo guess >> code.txt", "All the tests pass."]
    shows = ["$ echo fixed >> code.txt; echo $((1 + 2)) passed", "Done."]
    upstream = ScriptedUpstream(
        model(call, claims, shows), judge=lambda text: 0.9 if "3 passed" in text else 0.2
    )
    record, _, _ = await attempts(upstream, ["--attempts=2", "--judge"], command)
    shown = next(text for request in upstream.requests for text in request.candidates if "3 passed" in text)
    marks = re.findall(r"^\[(\w+)\] ", shown, re.MULTILINE)
    assert (record["winner"], record["verified"], marks) == (1, True, ["call", "tool"] * 2 + ["agent", "end"])
    assert shown.startswith("## The task\nFix the failing test\n\n## The steps\n") and "\n+fixed\n" in shown


@pytest.mark.parametrize(
    ("command", "call"), [(["claude", "-p", "Fix it"], bash), (["codex", "exec", "Fix it"], shell)]
)
@pytest.mark.parametrize("linked", [False, True])
async def test_an_agent_may_do_in_a_copy_what_the_projects_settings_allow(monkeypatch, command, call, linked):
    script(".claude/settings.local.json", json.dumps({"permissions": {"allow": ["Bash"]}}))
    script(".codex/config.toml", 'sandbox_mode = "danger-full-access"')
    sh("echo .claude/ >> .gitignore; git add .; git commit -qm Settings")
    trust = f'projects."{Path.cwd()}".trust_level = "trusted"\n'
    if linked:
        sh("git worktree add -q ../linked; cp -r .claude ../linked")
        monkeypatch.chdir("../linked")
    upstream = ScriptedUpstream(model(call, ["$ echo fixed >> code.txt", "Done."]))
    await attempts(upstream, ["--attempts=1"], command, trust)
    assert sh("git status --short") == "M code.txt"
    assert (Path.home() / ".codex/config.toml").read_text().count("projects") == 1
