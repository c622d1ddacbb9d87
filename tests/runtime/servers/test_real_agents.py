"""Claude Code and Codex, headless under `turnward run`, against a strict server. `.ci/agents` runs these."""

import json
from pathlib import Path

import pytest

from tests.agents import bash, claude, codex, filling_the_context, shell
from tests.support import LOOP, chunk, refusals_of, server_error, sse
from turnward.testing import Reply, ScriptedUpstream

pytestmark = [pytest.mark.agent, pytest.mark.usefixtures("confined")]
every_server = pytest.mark.parametrize("server", ["chat", "messages", "responses"])
LOOPS = Reply("Never sent.", reasoning="I should check the file again. " * 50)
PDF = (
    b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
    b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
)


def results_in(request):
    return [message.text for message in request.messages if message.role == "tool"]


def holds_results(request, *results):
    return all(wanted in got for wanted, got in zip(results, results_in(request), strict=True))


@every_server
async def test_claude_code_goes_on_after_a_retry_at_any_step(server):
    upstream = ScriptedUpstream(
        LOOPS, bash("expr 6 + 36"), LOOPS, bash("expr 7 + 36"), bash("expr 8 + 36"), "Done."
    )
    assert (await claude(upstream, server)).strip() == "Done."
    last = upstream.requests[-1]
    assert (len(upstream.requests), holds_results(last, "42", "43", "44")) == (6, True)
    if server != "chat":  # None of its thinking had to be dropped.
        assert all(upstream.requests[step].signature in json.dumps(last.body) for step in (1, 3, 4))


@every_server
async def test_codex_goes_on_after_a_retry_and_is_told_of_a_loop(server):
    upstream = ScriptedUpstream(LOOPS, shell("expr 6 + 36"), shell("expr 7 + 36"), LOOP)
    assert "turnward cut this reply" in await codex(upstream, server)
    last = upstream.requests[-1]
    assert (len(upstream.requests), holds_results(last, "42", "43")) == (5, True)
    if server != "chat":
        assert all(upstream.requests[step].signature in json.dumps(last.body) for step in (1, 2))


@pytest.mark.parametrize("vendor", ["gemini", "mistral"])
@pytest.mark.parametrize(("agent", "call"), [(claude, bash), (codex, shell)])
async def test_an_agent_works_with_geminis_signatures_and_mistrals_ids(agent, call, vendor):
    upstream = ScriptedUpstream(call("expr 6 + 36"), call("expr 7 + 36"), "Done.", strict=vendor)
    assert "Done." in await agent(upstream, "chat")
    assert holds_results(upstream.requests[-1], "42", "43")


async def test_claude_code_sees_every_result_of_a_server_that_repeats_its_ids():
    def call(command):
        function = {"name": "Bash", "arguments": json.dumps({"command": command})}
        return Reply(
            raw=sse(chunk("tool_calls", tool_calls=[{"index": 0, "id": "call_0", "function": function}]))
        )

    upstream = ScriptedUpstream(call("expr 6 + 36"), call("expr 7 + 36"), call("expr 8 + 36"), "Done.")
    await claude(upstream, "chat")
    assert holds_results(upstream.requests[-1], "42", "43", "44")


async def test_claude_code_works_on_a_model_with_no_reasoning_and_a_low_output_limit():
    replies = iter([bash("expr 6 + 36"), "Done."])

    def plain_model(request):
        if "reasoning_effort" in request.body:
            return server_error("Unrecognized request argument supplied: reasoning_effort")
        if request.body.get("max_tokens", 0) > 16_384:
            return server_error(
                "max_tokens is too large. This model supports at most 16384 completion tokens."
            )
        return next(replies)

    upstream = ScriptedUpstream(plain_model)
    assert (await claude(upstream, "chat")).strip() == "Done."
    assert len(upstream.requests) == 4  # Each refusal came once.


@pytest.mark.parametrize(("server", "takes_files"), [("responses", True), ("chat", True), ("chat", False)])
async def test_claude_code_survives_reading_a_pdf(server, takes_files):
    Path("paper.pdf").write_bytes(PDF)
    read = Reply(tool_calls=[("Read", {"file_path": str(Path("paper.pdf").absolute())})])
    replies = iter([read, bash("expr 6 + 36"), "Done."])

    def model(request):
        refuses = "file_data" in json.dumps(request.body) and not takes_files
        return server_error("unknown variant `file`, expected `text`") if refuses else next(replies)

    upstream = ScriptedUpstream(model)
    assert (await claude(upstream, server)).strip() == "Done."
    last = json.dumps(upstream.requests[-1].body)
    assert ("data:application/pdf;base64,JVBER" in last, "cannot read it" in last) == (
        takes_files,
        not takes_files,
    )
    # In Chat Completions a file follows its result as the user's, which only some templates refuse.
    assert set(refusals_of(upstream)) <= {"Unexpected role 'user' after role 'tool'"}


async def test_claude_code_waits_for_a_long_argument():
    def slow(request):
        chunks = list(bash("expr 6 + 36").chunks(request))
        at = next(place for place, data in enumerate(chunks) if b"input_json_delta" in data)
        pings = [b'event: ping\ndata: {"type": "ping"}\n\n'] * 30
        return Reply(raw=[b"".join(chunks[:at]), *pings, b"".join(chunks[at:])], delay=0.1)

    upstream = ScriptedUpstream(slow, "Done.")
    await claude(upstream, "messages", TURNWARD_IDLE_TIMEOUT_MS="400")
    assert (len(upstream.requests), holds_results(upstream.requests[-1], "42")) == (2, True)


@pytest.mark.parametrize("server", ["chat", "messages"])
async def test_codex_survives_its_compaction(server):
    full = filling_the_context(shell("expr 6 + 36"))
    upstream = ScriptedUpstream(full, "The sum was 42.", shell("expr 7 + 36"), "Done.")
    assert "Done." in await codex(upstream, server)
    _, asked, after, last = upstream.requests
    assert "replaced by a summary" in json.dumps(asked.body)
    assert ("The sum was 42." in json.dumps(after.body), results_in(after)) == (True, [])
    assert holds_results(last, "43")


async def test_codex_is_told_why_a_stream_failed():
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "The scale broke."}}
    upstream = ScriptedUpstream(Reply(raw=sse(chunk(content="Half"), error), delay=0.1))
    last_line = (await codex(upstream, "chat", status=1)).splitlines()[-1]
    assert ("The scale broke." in last_line, len(upstream.requests)) == (True, 1)
