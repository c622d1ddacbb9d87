"""The tutorial's commands, in order and on a terminal, and the README's transcript of a real agent."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
import trio

from tests.agents import QUIET
from tests.support import ROOT, TURNWARD, examples
from turnward.testing import Reply, ScriptedUpstream

TUTORIAL = "docs/tutorial.md"
PATH = f"{Path(TURNWARD).parent}{os.pathsep}{os.environ['PATH']}"
RACES_WITH_SIGTERM = re.compile(r"^agent: \[turnward stopped this reply\..*\n?", re.MULTILINE)
PANEL = re.compile(r"^╭.*?╯\n", re.MULTILINE | re.DOTALL)


def command_and_output(transcript):
    command, _, shown = transcript.removeprefix("$ ").partition("\n")
    return command, shown


def assert_is_as_shown(printed, shown):
    """`...` stands for a part of one line."""
    lines = printed.splitlines()
    for number, (line, expected) in enumerate(zip(lines, shown.splitlines(), strict=False)):
        if re.fullmatch(".*".join(map(re.escape, expected.split("..."))), line):
            lines[number] = expected
    assert lines == shown.splitlines()


def without_chance(output):
    """Without what the tutorial says may differ: the candidates' order, and an agent's last words."""
    output = re.sub(r"candidate \d", "candidate N", RACES_WITH_SIGTERM.sub("", output))
    return "".join(sorted(PANEL.findall(output))) + PANEL.sub("", output)


class InATerminal:
    """A command on a terminal that cannot redraw, so that it prints only what stays on a reader's screen."""

    def __init__(self, command):
        screen, terminal = os.openpty()
        self._screen = os.fdopen(screen, encoding="utf-8")
        self._process = subprocess.Popen(
            shlex.split(command),
            stdin=subprocess.DEVNULL,
            stdout=terminal,
            stderr=terminal,
            env=os.environ
            | {"PATH": PATH, "TERM": "dumb", "COLUMNS": "100", "LINES": "40", "PYTHONUTF8": "1"},
            start_new_session=True,
        )
        os.close(terminal)

    def line(self):
        return self._screen.readline()

    def rest(self):
        lines = []
        with suppress(OSError):  # On Linux, that is how a terminal's output ends.
            while line := self.line():
                lines.append(line)
        self._process.wait()
        return "".join(lines)

    def press_ctrl_c(self):
        self._process.send_signal(signal.SIGINT)
        assert "Traceback" not in self.rest()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._screen.close()


def assert_the_page_has_the_runs(url):
    with httpx.Client(base_url=url, trust_env=False) as http:
        assert http.get("/").status_code == 200
        rows = {
            kind: http.get(f"/api/search/{kind}").json()["rows"] for kind in ("hits", "sessions", "turns")
        }
    assert {hit["rule"] for hit in rows["hits"]} == {"tool_cycle"}
    assert len(rows["sessions"]) == 2
    assert "guarded" in [turn["outcome"] for turn in rows["turns"]]


@pytest.mark.slow
def test_each_command_of_the_tutorial_prints_what_it_shows(stack):
    for file in (ROOT / "examples/tutorial").glob("*.py"):
        shutil.copy(file, ".")
    (command, shown), *steps = map(command_and_output, examples(TUTORIAL, "console"))
    model = stack.enter_context(closing(InATerminal(command)))
    assert_is_as_shown(model.line(), shown)
    for command, shown in steps:
        step = stack.enter_context(closing(InATerminal(command)))
        if command.startswith("turnward serve"):
            assert_is_as_shown(line := step.line(), shown)
            assert_the_page_has_the_runs(line.split()[-1])
            step.press_ctrl_c()
        else:
            assert_is_as_shown(without_chance(step.rest()), without_chance(shown))
    model.press_ctrl_c()
    assert not Path("turnward.toml").exists()


def test_the_tutorial_shows_the_program_that_it_runs():
    assert examples(TUTORIAL, "python") == [(ROOT / "examples/tutorial/embed.py").read_text("utf-8")]


@pytest.mark.slow
def test_the_pretend_model_leaves_a_readers_own_settings_alone():
    Path("turnward.toml").write_text('model = "mine"\n')
    with closing(InATerminal(shlex.join(["python", str(ROOT / "examples/tutorial/model.py")]))) as model:
        assert "already has a turnward.toml" in model.line()
    assert Path("turnward.toml").read_text() == 'model = "mine"\n'


@pytest.mark.agent
@pytest.mark.usefixtures("confined")
async def test_the_readme_shows_what_is_printed_when_claude_code_is_stopped():
    [(command, shown)] = map(command_and_output, examples("README.md", "console"))
    Path("build.sh").write_text('echo "error: libfoo not found"; exit 1\n')
    Path("home").mkdir()
    async with ScriptedUpstream(Reply(tool_calls=[("Bash", {"command": "sh build.sh"})])).serve() as url:
        env = dict.fromkeys(QUIET, "1") | {
            "PATH": PATH,
            "HOME": str(Path("home").absolute()),
            "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": "childs-key",
            "TURNWARD_PRICE_TABLE": "false",  # As in an install with no extras.
        }
        done = await trio.run_process(
            shlex.split(command), env=env, check=False, capture_stdout=True, stderr=subprocess.STDOUT
        )
    assert_is_as_shown(done.stdout.decode(), shown)
    assert done.returncode == 81
