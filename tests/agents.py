"""Runs Claude Code and Codex headless under `turnward run`. `.ci/agents` runs the tests that use this."""

import json
import os
import re
from pathlib import Path

import trio

from tests.support import TURNWARD
from turnward.testing import Reply

QUIET = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
CODEX_CONFIG = """
model = "mock"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {plugins = false, apps = false, daemon_auto_start = false, daemon_updates = false}
"""


async def run(upstream, server, own_format, *command, status=0, **env):
    """The command's standard output. A server of its own format is reached with its own key."""
    home = Path("home").absolute()
    home.mkdir(exist_ok=True)
    async with upstream.serve() as url:
        env |= {"PATH": os.environ["PATH"], "HOME": str(home), "TURNWARD_HOME": str(home)}
        env |= {
            "OPENAI_BASE_URL": url,
            "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
            "DEEPSEEK_BASE_URL": url,
        }
        if server != own_format:
            env |= {"TURNWARD_BASE_URL": url, "TURNWARD_MODEL": "m", "TURNWARD_API": server}
        pipes = {"capture_stdout": True, "capture_stderr": True}
        done = await trio.run_process([TURNWARD, "run", "--", *command], env=env, check=False, **pipes)
    assert status in (None, done.returncode), (done.stdout + done.stderr).decode()
    return done.stdout.decode()


async def claude(upstream, server, prompt="Why?", **env):
    env |= dict.fromkeys(QUIET, "1") | {"ANTHROPIC_API_KEY": "childs-key"}
    tools = "Bash,Read,Write,Agent"
    return await run(upstream, server, "messages", "claude", "-p", prompt, "--allowedTools", tools, **env)


async def codex(upstream, server, prompt="Why?", status=0, own_provider=False, **env):
    """A `status` of None stands for any."""
    provider = 'model_provider = "own"\nmodel_providers.own = {name = "own", env_key = "CODEX_API_KEY"}\n'
    Path("config.toml").write_text(CODEX_CONFIG + (provider if own_provider else ""))
    flags = ["--json", "--skip-git-repo-check", "--sandbox=danger-full-access"]
    env |= {"CODEX_HOME": os.getcwd(), "CODEX_API_KEY": "childs-key"}
    out = await run(upstream, server, "responses", "codex", "exec", *flags, prompt, status=status, **env)
    ending = json.loads(out.splitlines()[-1])["type"]
    assert status is None or ending == ("turn.failed" if status else "turn.completed"), out
    return out


def bash(command):
    return Reply(reasoning="hm", tool_calls=[("Bash", {"command": command, "description": "Work it out"})])


def shell(command):
    return Reply(reasoning="hm", tool_calls=[("exec_command", {"cmd": command})])


def filling_the_context(reply):
    """The reply, with a usage at which an agent compacts its history."""
    return reporting(reply, 990_000)


def reporting(reply, input_tokens):
    def script(request):
        data = b"".join(reply.chunks(request))
        return Reply(
            raw=[re.sub(rb'"(input|prompt|total)_tokens":\d+', rb'"\1_tokens":%d' % input_tokens, data)]
        )

    return script
