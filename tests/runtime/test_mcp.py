"""`turnward mcp`, through the official client."""

import json
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import mcp
import pytest
import trio

from tests.support import HANG, LOOP, TURNWARD, eventually, process, served, web
from turnward.testing import Reply, ScriptedUpstream


@asynccontextmanager
async def connected(upstream, *args, **options):
    async with upstream.serve() as base_url:
        Path(".env").write_text(
            f"TURNWARD_BASE_URL={base_url}\nTURNWARD_MODEL=m\nTURNWARD_API_KEY=from-dotenv\n"
        )
        server = mcp.StdioServerParameters(command=TURNWARD, args=["mcp", *args], env=dict(os.environ))
        async with mcp.Client(server, **options) as client:
            yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_every_tool_gives_a_structured_result(mode):
    replies = Reply("poor", delay=0.05), "good"
    upstream = ScriptedUpstream(*replies, judge=lambda text: 0.9 if "good" in text else 0.1)
    progress = []

    async def note(*reported):
        progress.append(reported)

    calls = {
        "verify_answer": ({"question": "Why?", "n": 2}, "best", "good"),
        "verifier_select": ({"problem": "Why?", "candidates": ["poor", "good"]}, "index", 1),
        "verifier_compare": ({"problem": "Why?", "trajectory_a": "good", "trajectory_b": "x"}, "winner", "a"),
        "verifier_track": ({"problem": "Why?", "steps": ["poor", "good"]}, "done", True),
        "verifier_criteria": ({"template": True}, "name", "TEMPLATE"),
    }
    async with connected(upstream, mode=mode) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == list(calls)
        for name, (arguments, key, expected) in calls.items():
            result = await client.call_tool(name, arguments, progress_callback=note)
            assert result.structured_content[key] == json.loads(result.content[0].text)[key] == expected
    assert progress
    assert {request.headers["authorization"] for request in upstream.requests} == {"Bearer from-dotenv"}


async def test_a_call_takes_a_turns_options():
    upstream = ScriptedUpstream("4")
    async with connected(upstream) as client:
        dry = await client.call_tool(
            "verifier_select", {"problem": "?", "candidates": ["a", "b"], "dry_run": True}
        )
        assert (dry.structured_content["usage"]["calls"] > 0, upstream.requests) == (True, [])
        asked = {"question": "2 + 2?", "strategy": "vote", "model": "other", "timeout_ms": 9_000}
        assert (await client.call_tool("verify_answer", asked)).structured_content["votes"] == {"4": 2}
    assert {request.body["model"] for request in upstream.requests} == {"other"}


async def test_the_prompt_and_the_rubrics():
    async with connected(ScriptedUpstream()) as client:
        assert "verify_answer" in (await client.get_prompt("deep_verifier")).messages[0].content.text
        for resource in (await client.list_resources()).resources:
            assert "## Criteria" in (await client.read_resource(resource.uri)).contents[0].text
        with pytest.raises(mcp.MCPError, match="No criteria"):
            await client.read_resource("turnward://criteria/.env")


async def test_failures_are_tool_errors_that_name_the_cause():
    upstream = ScriptedUpstream(verifier=Reply("No such key.", status=401))
    async with connected(upstream, "--set", "verify.generation=subagent") as client:
        for name, arguments, named in [
            ("verify_answer", {"question": "Why?", "api_key": "k"}, "api_key"),
            ("verify_answer", {"question": "Why?"}, "parent turn"),
            ("verifier_select", {"problem": "Why?", "candidates": ["a", "b"]}, "No such key"),
        ]:
            result = await client.call_tool(name, arguments)
            assert (result.is_error, named in result.content[0].text) == (True, True)


async def test_a_cancel_stops_the_upstream():
    upstream = ScriptedUpstream(HANG)
    async with connected(upstream) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "verify_answer", {"question": "Why?"})
            await upstream.until(lambda: upstream.open == 3)
            nursery.cancel_scope.cancel()
        await upstream.until(lambda: not upstream.open)
        assert (await client.list_tools()).tools
    assert len(upstream.requests) == 3


@pytest.mark.slow
async def test_its_turns_show_in_the_monitor_and_can_be_stopped_there():
    async with served() as (_, url), web(url) as http, connected(ScriptedUpstream(LOOP, HANG)) as client:

        async def running():
            state = (await http.get("/api/state")).json()
            return state["hits"] and [s for s in state["sessions"] if s["running"]]

        async def stop():
            [session] = await eventually(running)
            await http.post(
                "/api/cancel", json={"session": session["session"], "turn": session["running"][0]}
            )

        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop)
            result = await client.call_tool("verify_answer", {"question": "Why?"})
    assert (result.is_error, result.content[0].text) == (True, "Error: The turn was cancelled.")


async def test_sigterm_ends_it_while_stdin_is_open():
    async with process("mcp") as child:
        await child.stdin.send_all(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
        await child.stdout.receive_some()
        child.send_signal(signal.SIGTERM)
        assert await child.wait() == 143


@pytest.mark.slow
async def test_verify_answer_takes_a_number_for_accept_and_keeps_a_paid_answer_at_a_deadline():
    async with connected(ScriptedUpstream("Venus", "Mercury", HANG)) as client:
        accepted = await client.call_tool("verify_answer", {"question": "Why?", "accept": 0.8})
        late = await client.call_tool("verify_answer", {"question": "Why?", "n": 2, "deadline_ms": 1_500})
    assert accepted.structured_content["stopped"] == "accepted"
    assert (late.structured_content["best"], late.structured_content["stopped"]) == ("Mercury", "interrupted")


@pytest.mark.slow
async def test_verify_answer_marks_an_answer_that_was_cut():
    async with connected(ScriptedUpstream(Reply("The answer i", finish_reason="length"))) as client:
        result = await client.call_tool("verify_answer", {"question": "2 + 2?", "n": 1})
    assert (result.structured_content["truncated"], result.structured_content["verified"]) == ([0], False)
