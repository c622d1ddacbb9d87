"""Each limit and outcome of a run, with Claude Code and Codex, in a terminal and without one."""

import json
import os
import pty
import shlex
import signal
import subprocess
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import trio

from tests.agents import CODEX_CONFIG, QUIET, bash, reporting, shell
from tests.runs import alive, everywhere, family_of, script, until
from tests.support import TURNWARD
from turnward.actors.kernel.tasks import background
from turnward.testing import Reply, ScriptedUpstream

pytestmark = [pytest.mark.agent, pytest.mark.usefixtures("confined")]
CLAUDE = SimpleNamespace(command=["claude", "-p", "Fix it", "--allowedTools", "Bash,Agent"], call=bash)
CODEX = SimpleNamespace(
    command=["codex", "exec", "--skip-git-repo-check", "--sandbox=danger-full-access", "Fix it"], call=shell
)
both = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude", "codex"])
either_way = pytest.mark.parametrize("terminal", [True, False], ids=["terminal", "pipes"])
PRICES = "--set prices.input=1000 --set prices.output=1000"


@asynccontextmanager
async def started(upstream, flags, command, terminal=False, **env):
    """Yields turnward's process, with all that it has printed so far as `shown`, and `type` for keys."""
    home = Path("home").absolute()
    script(home / ".codex/config.toml", CODEX_CONFIG + env.pop("codex_config", ""))
    ours, theirs = pty.openpty() if terminal else os.pipe()
    async with upstream.serve() as url, trio.lowlevel.FdStream(ours) as screen, background() as nursery:
        env |= {"PATH": os.environ["PATH"], "HOME": str(home), "TERM": "xterm"} | dict.fromkeys(QUIET, "1")
        env |= everywhere(url) | dict.fromkeys(["ANTHROPIC_API_KEY", "CODEX_API_KEY"], "the-agents-own-key")
        words = [TURNWARD, "run", "--report=run.json", *shlex.split(flags), "--", *command]
        streams = {"stdin": theirs if terminal else subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
        words = ["setsid", "--ctty", *words] if terminal else ["setsid", *words]
        child = await nursery.start(partial(trio.run_process, words, env=env, check=False, **streams))
        os.close(theirs)
        session = SimpleNamespace(child=child, shown=b"", type=screen.send_all)

        async def read():
            with suppress(trio.BrokenResourceError):
                async for data in screen:
                    session.shown += data

        nursery.start_soon(read)
        yield session


async def ending_of(session):
    status = await session.child.wait()
    session.record = json.loads(Path("run.json").read_text())
    await until(lambda: b"Its record: " in session.shown)
    assert session.record["exit_status"] == status
    return session.record["outcome"], status


def working(agent, steps=100):
    """A model that never repeats itself."""
    numbers = count()

    def model(request):
        number = next(numbers)
        return agent.call(f"touch file-{number}; ls") if number < steps else "Done."

    return ScriptedUpstream(model)


def stuck(agent):
    return ScriptedUpstream(agent.call("ls /nowhere"))


def sleeping(agent):
    return ScriptedUpstream(
        agent.call("setsid sleep 100 & echo $! $$ > pids.new; mv pids.new pids; sleep 100")
    )


async def sleepers():
    await until(Path("pids").exists)
    return [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]


@both
@either_way
@pytest.mark.parametrize(
    ("model", "flags", "ending"),
    [
        (partial(working, steps=1), "--strict --check 'test -f file-0'", ("finished", 0)),
        (partial(working, steps=1), "--check 'test -f file-1'", ("checks_failed", 83)),
        (stuck, "--strict", ("stuck", 81)),
        (working, "--max-requests 4", ("over_budget", 82)),
        (working, "--max-tokens 1000", ("over_budget", 82)),
    ],
    ids=["finished", "checks_failed", "stuck", "requests", "tokens"],
)
async def test_an_outcome(agent, terminal, model, flags, ending):
    upstream = model(agent)
    async with started(upstream, flags, agent.command, terminal) as session:
        assert await ending_of(session) == ending, session.shown.decode()
    assert session.record["requests"] == len(upstream.requests)
    assert (b"`ls /nowhere`" in session.shown or b'"ls /nowhere"' in session.shown) == (model is stuck)
    assert "Fix it" not in json.dumps(session.record)


@both
@either_way
async def test_the_cost_is_kept_to_and_an_agent_that_heeds_the_warning_finishes(agent, terminal):
    numbers = count()

    def model(request):
        is_told = "Finish now" in json.dumps(request.body) and heeds
        reply = Reply("Done.") if is_told else agent.call(f"touch file-{next(numbers)}; ls")
        return reporting(reply, 40_000)(request)

    for heeds, ending in [(True, ("finished", 0)), (False, ("over_budget", 82))]:
        upstream = ScriptedUpstream(model)
        async with started(upstream, f"--max-cost 165 {PRICES}", agent.command, terminal) as session:
            assert await ending_of(session) == ending, (heeds, session.shown.decode())
        assert (len(upstream.requests), session.record["usage"]["cost"]) == (4, pytest.approx(160, abs=1))


@both
@either_way
@pytest.mark.parametrize(
    ("flags", "stop", "outcome"),
    [("--max-time 8s", None, "over_budget"), ("", signal.SIGTERM, "cancelled"), ("", signal.SIGKILL, None)],
    ids=["time", "SIGTERM", "SIGKILL"],
)
async def test_a_stop_in_the_middle_of_a_tool_leaves_no_process(agent, terminal, flags, stop, outcome):
    in_a_shell = ["sh", "-c", f"{shlex.join(agent.command)}; true"]
    async with started(sleeping(agent), flags, in_a_shell, terminal) as session:
        processes = [*await sleepers(), *family_of(session.child)]
        if stop:
            session.child.send_signal(stop)
        if outcome:
            assert ((await ending_of(session))[0], alive(processes)) == (outcome, [])
        await until(lambda: not alive(processes))


@both
async def test_ctrl_c_cancels_the_run_and_nothing_is_checked(agent):
    async with started(sleeping(agent), "--check true", agent.command, terminal=True) as session:
        processes = await sleepers()
        await session.type(b"\x03")
        assert ((await ending_of(session))[0], session.record["checks"], alive(processes)) == (
            "cancelled",
            [],
            [],
        )


@both
@either_way
async def test_an_agent_that_is_started_again_and_again_is_ended_by_its_stops(agent, terminal):
    loop = ["sh", "-c", f"while :; do {shlex.join(agent.command)}; done"]
    async with started(stuck(agent), "--max-stops 2", loop, terminal) as session:
        assert (await ending_of(session), session.record["stops"]) == (("stuck", 81), 2)


@both
@either_way
async def test_an_agent_that_asks_nothing_is_unguarded(agent, terminal):
    async with started(ScriptedUpstream(), "--strict", [agent.command[0], "--version"], terminal) as session:
        assert await ending_of(session) == ("unguarded", 84)


async def test_a_sub_agent_spends_from_the_same_limit():
    task = {"description": "Look", "prompt": "Find it.", "run_in_background": False}
    numbers = count()
    upstream = ScriptedUpstream(
        Reply(tool_calls=[("Agent", task)]), lambda request: bash(f"touch file-{next(numbers)}; ls")
    )
    async with started(upstream, "--max-requests 5", CLAUDE.command) as session:
        assert await ending_of(session) == ("over_budget", 82)
    assert ["x-claude-code-agent-id" in one.headers for one in upstream.requests] == [False] + [True] * 4


@pytest.mark.parametrize("way", ["timeout 60 {}", "sh -c {!r}"], ids=["wrapper", "script"])
@both
async def test_a_base_url_in_the_agents_own_settings_is_guarded_and_still_gets_the_requests(agent, way):
    theirs = stuck(agent)
    other = ScriptedUpstream()
    async with theirs.serve() as url:
        variables = {"ANTHROPIC_BASE_URL": url.removesuffix("/v1")}
        script("home/.claude/settings.json", json.dumps({"env": variables}))
        provider = f'model_providers.own = {{name = "own", base_url = "{url}", env_key = "CODEX_API_KEY"}}'
        chosen = ["-c", "model_provider=own"] if agent is CODEX else []
        command = shlex.split(way.format(shlex.join([*agent.command, *chosen])))
        async with started(other, "--strict", command, codex_config=provider) as session:
            assert await ending_of(session) == ("stuck", 81), session.shown.decode()
    assert (len(theirs.requests), other.requests) == (6, [])
