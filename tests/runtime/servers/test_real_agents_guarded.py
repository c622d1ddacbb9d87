"""The guard under Claude Code and Codex: what it must stop, and what it must leave alone."""

import json
import re
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from tests.agents import claude, codex, filling_the_context
from tests.data_that_repeats import DATA, PLAN, SUMMARY
from tests.support import LOOP, cli
from turnward.testing import Reply, ScriptedUpstream

pytestmark = [pytest.mark.agent, pytest.mark.usefixtures("confined")]
STOPPED = "turnward stopped this agent"
NUMBERS = count()


class ClaudeCode:
    """With a model of this age, it ends each result with a count of the tokens that are left."""

    run = staticmethod(partial(claude, server="messages", ANTHROPIC_MODEL="claude-sonnet-4-6"))
    asks_for_a_summary = "create a detailed summary"

    def call(self, command, text="I will run it."):
        arguments = {"command": command, "description": f"Try it, for time number {next(NUMBERS)}"}
        return Reply(text, tool_calls=[("Bash", arguments)], chunk=64)


class Codex:
    run = staticmethod(partial(codex, server="chat"))
    asks_for_a_summary = "replaced by a summary, which you are to write"

    def call(self, command, text="I will run it."):
        arguments = {"cmd": command, "yield_time_ms": 5_000 + next(NUMBERS)}
        return Reply(text, tool_calls=[("exec_command", arguments)], chunk=64)


class CodexOnResponses(Codex):
    """With a provider of its own, it asks for a summary in words."""

    run = staticmethod(partial(codex, server="responses", own_provider=True))
    asks_for_a_summary = "CONTEXT CHECKPOINT COMPACTION"


both = pytest.mark.parametrize("agent", [ClaudeCode(), CodexOnResponses()], ids=["claude", "codex"])
every_way_to_compact = pytest.mark.parametrize(
    "agent", [ClaudeCode(), Codex(), CodexOnResponses()], ids=["claude", "codex", "codex in words"]
)


def is_for_a_summary(agent, request):
    return agent.asks_for_a_summary in json.dumps(request.body)


@both
@pytest.mark.parametrize("command", ["ls /nowhere", "cat waitlist.ts poll.ts", "echo same"])
async def test_the_same_step_is_stopped_after_the_agent_was_told_once(agent, command):
    upstream = ScriptedUpstream(
        lambda request: agent.call(command) if len(upstream.requests) < 40 else "Done."
    )
    assert STOPPED in await agent.run(upstream)
    told = ["You are repeating yourself" in json.dumps(request.body) for request in upstream.requests]
    assert told == [False] * 5 + [True]


@every_way_to_compact
async def test_a_loop_is_seen_across_compactions(agent):
    steps = []

    def model(request):
        if is_for_a_summary(agent, request):
            return "<summary>Nothing works yet.</summary>"
        steps.append(request)
        reply = agent.call("ls /nowhere") if len(steps) < 30 else Reply("Done.")
        reply = filling_the_context(reply)(request) if len(steps) == 3 else reply
        # The scripted server numbers calls by the length of the history, so it would use an id again.
        data = re.sub(rb'"call_\d+_', b'"call_%d_' % len(steps), b"".join(reply.chunks(request)))
        return Reply(raw=[data])

    upstream = ScriptedUpstream(model)
    assert STOPPED in await agent.run(upstream)
    assert (len(steps), len(upstream.requests)) == (6, 7)


async def test_a_stuck_sub_agent_is_stopped_and_its_parent_goes_on():
    agent = ClaudeCode()
    task = {"description": "Look", "prompt": "Find it.", "run_in_background": False}
    parent = iter([*[agent.call("ls /nowhere")] * 3, Reply(tool_calls=[("Agent", task)]), "Done."])

    def model(request):
        return (
            agent.call("ls /nowhere")
            if "x-claude-code-agent-id" in request.headers
            else next(parent, "Done.")
        )

    upstream = ScriptedUpstream(model)
    assert "Done." in await agent.run(upstream)
    assert len([one for one in upstream.requests if "x-claude-code-agent-id" in one.headers]) == 6


@both
async def test_data_and_a_plan_in_uniform_lines_are_written_whole(agent):
    writes = [
        agent.call(f"cat > {name}.txt <<'END'\n{text}END", PLAN)
        for name, text in DATA.items()
        if len(text) < 9_000
    ]
    upstream = ScriptedUpstream(*writes, "Done.")
    assert "turnward" not in await agent.run(upstream)
    written = {path.stem: path.read_text() for path in Path().glob("*.txt")}
    assert (len(written), len(upstream.requests)) == (len(writes), len(writes) + 1)
    assert written.items() <= DATA.items() and {"rows", "fixture", "tests"} <= written.keys()


@both
async def test_a_gate_may_fail_until_the_last_file_is_made(agent):
    gate = "ls part_13.py > /dev/null"
    steps = [agent.call(command) for n in range(14) for command in (f"touch part_{n}.py", gate)]
    upstream = ScriptedUpstream(*steps, "Done.")
    assert "Done." in await agent.run(upstream)
    assert "You are repeating" not in json.dumps([request.body for request in upstream.requests])


@both
async def test_repeats_that_the_person_asked_for_are_made(agent):
    upstream = ScriptedUpstream(*[agent.call("ls /nowhere")] * 12, "Done.")
    assert "Done." in await agent.run(upstream, prompt="The test is flaky. Run it 12 times.")
    assert len(upstream.requests) == 13


@both
async def test_a_command_that_sleeps_may_wait(agent):
    upstream = ScriptedUpstream(*[agent.call("sleep 0.01; echo unchanged")] * 12, "Done.")
    assert "Done." in await agent.run(upstream)


@both
async def test_a_loop_in_the_text_or_in_a_call_does_not_end_the_work(agent):
    loops_in_a_call = agent.call("echo " + "again and again, " * 900)
    upstream = ScriptedUpstream(
        LOOP, agent.call("touch one", "Now the work."), loops_in_a_call, agent.call("touch two"), "Done."
    )
    assert "Done." in await agent.run(upstream)
    assert (Path("one").exists(), Path("two").exists(), len(upstream.requests)) == (True, True, 5)


@every_way_to_compact
@pytest.mark.parametrize("loops", [0, 1, 99])
async def test_a_summary_is_adopted_whole_or_not_at_all(agent, loops):
    summaries = iter([Reply("<summary>A stump. ", forever="It goes round. ", chunk=64)] * loops)
    steps = iter([agent.call("echo 1"), agent.call("echo 2"), filling_the_context(agent.call("echo 3"))])

    def model(request):
        reply = next(summaries, SUMMARY) if is_for_a_summary(agent, request) else next(steps, "Done.")
        return reply(request) if callable(reply) else reply

    upstream = ScriptedUpstream(model)
    await agent.run(upstream, status=None)
    later = [json.dumps(one.body) for one in upstream.requests if not is_for_a_summary(agent, one)]
    assert len(later) < len(upstream.requests) and "A stump" not in "".join(later)
    assert ("Never touch the file LICENSE" in later[-1]) == (loops < 99)


@both
async def test_scan_finds_the_loop_in_the_agents_own_log(agent):
    upstream = ScriptedUpstream(*[agent.call("ls /nowhere")] * 8, "Done.")
    await agent.run(upstream, TURNWARD_GUARD_ENABLED="false")
    folder = "home/.claude/projects" if isinstance(agent, ClaudeCode) else "sessions"
    status, out, _ = await cli("scan", folder)
    after, in_all = map(int, re.search(r"(\d+) tokens were spent after that point, of (\d+)", out).groups())
    assert (status, "at step 5 of 9" in out, "ls /nowhere" in out, 0 < after < in_all) == (
        1,
        True,
        True,
        True,
    )
