import json

import pytest

from tests.support import cli, model_env
from turnward.runtime.doors.cli.doctor import QUESTIONS
from turnward.testing import Reply, ScriptedUpstream, grades

RIGHT = {right for _, right, _ in QUESTIONS}
CALL = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
CHAT = [
    {"role": "user", "content": "Fix it"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "a.py"},
    {"role": "assistant", "content": "Fixed"},
]
ATIF = {
    "schema_version": "ATIF-v1.2",
    "steps": [
        {"source": "user", "message": "Fix it"},
        {
            "source": "agent",
            "tool_calls": [{"function_name": "ls"}],
            "observation": {"results": [{"content": "a.py"}]},
        },
        {"source": "agent", "message": "Fixed"},
    ],
}


async def test_a_batch_prints_in_order_and_a_bad_line_fails_alone():
    def verifier(request):
        reply = grades(request, float)
        reply.delay = 0.1 * ("slow" in request.prompt)
        return reply

    rows = [
        {"id": "a", "problem": "slow", "candidates": ["0.1", "0.9"]},
        {},
        {"problem": "?", "candidates": ["0.3"]},
    ]
    async with ScriptedUpstream(verifier=verifier).serve() as url:
        code, out, _ = await cli(
            "select", "--jsonl", stdin="\n".join(map(json.dumps, rows)), **model_env(url)
        )
    first, second, third = map(json.loads, out.splitlines())
    assert (code, first["id"], first["index"], second["line"], third["best"]) == (1, "a", 1, 2, "0.3")


@pytest.mark.parametrize("document", [CHAT, {"trajectory": ATIF, "reward": 1}])
async def test_track_reads_a_chat_or_an_atif_trajectory(document):
    upstream = ScriptedUpstream(judge=lambda text: 0.9 if "Fixed" in text else 0.2)
    async with upstream.serve() as url:
        _, out, _ = await cli("track", stdin=json.dumps(document), **model_env(url))
    assert (json.loads(out)["scores"], json.loads(out)["done"]) == (pytest.approx([0.2, 0.9]), True)
    assert all(word in request.prompt for request in upstream.requests for word in ("Fix it", "ls(", "a.py"))


async def test_dry_runs_and_criteria_need_no_model():
    pair = json.dumps({"problem": "?", "trajectory_a": "a", "trajectory_b": "b"})
    assert json.loads((await cli("compare", "--dry-run", stdin=pair))[1])["calls"] == 6
    _, out, _ = await cli("track", "--dry-run", "--online", "Fix it", stdin="looked\nfixed\n")
    assert [json.loads(line).get("step") for line in out.splitlines()] == [1, 2, None]
    assert "code_review" in (await cli("criteria"))[1]


async def test_doctor_shows_where_settings_came_from_without_the_key():
    code, out, _ = await cli("doctor", "--set", "guard.repeats=7", TURNWARD_API_KEY="sk-secret")
    assert (code, "guard.repeats = 7  [arguments]" in out, "--local" in out) == (1, True, True)
    assert "api_key = (hidden)  [environment]" in out


async def test_doctor_finds_the_form_in_which_a_verifier_works():
    def small_model(request):
        if len(request.candidates) == 2:
            return grades(request, lambda text: 0.9 if text == request.candidates[0] else 0.2)
        return (
            grades(request, lambda text: 0.9 if text in RIGHT else 0.1)
            if "Yes or No" in request.prompt
            else Reply("?")
        )

    async with ScriptedUpstream("One", verifier=small_model).serve() as url:
        code, out, _ = await cli("doctor", **model_env(url))
    assert (code, "slot bias +0.70" in out, "--set verifier.scale=yes_no" in out) == (1, True, True)
    async with ScriptedUpstream("One", judge=lambda text: 0.9 if text in RIGHT else 0.1).serve() as url:
        assert (await cli("doctor", **model_env(url)))[0] == 0
