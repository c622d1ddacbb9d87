import json
import os
import signal

import pytest
import trio

from tests.support import HANG, LOOP, cli, model_env, process
from turnward.testing import ScriptedUpstream


async def test_piped_it_prints_only_the_answer():
    async with ScriptedUpstream(
        "Venus", "Mercury", LOOP, judge={"Venus": 0.2, "Mercury": 0.9}.get
    ).serve() as url:
        assert await cli("ask", "Which?", **model_env(url)) == (0, "Mercury\n", "")
        code, out, err = await cli("ask", "Which?", "--json", "-n", "2", **model_env(url))
    assert (code, json.loads(out)["outcome"], "guarded" in err) == (1, "guarded", True)


async def test_a_dash_reads_the_question_from_stdin():
    upstream = ScriptedUpstream("Mercury")
    async with upstream.serve() as url:
        saved = "\ufeffWhich?\r\n哪个\r\n"
        assert await cli("ask", "-", stdin=saved, **model_env(url)) == (0, "Mercury\n", "")
        code, _, err = await cli("ask", "-", stdin=b"caf\xe9", **model_env(url))
    assert upstream.requests[0].body["messages"][-1]["content"] == "Which?\n哪个"
    assert (code, "UTF-8" in err) == (2, True)


async def test_with_no_model_it_says_how_to_get_one():
    code, out, err = await cli("ask", "Which?")
    assert (code, out) == (2, "")
    assert "TURNWARD_BASE_URL" in err
    assert "--local" in err


async def test_ctrl_c_stops_the_upstream_and_exits_cleanly():
    upstream = ScriptedUpstream(HANG)
    async with upstream.serve() as url, process("ask", "Which?", "--json", **model_env(url)) as child:
        await upstream.until(lambda: upstream.open == 3)
        child.send_signal(signal.SIGINT)
        assert json.loads(await child.stdout.receive_some())["outcome"] == "cancelled"
        assert await child.wait() == 130
        await upstream.until(lambda: upstream.open == 0)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
async def test_a_terminal_shows_candidates_hits_and_scores_but_obeys_no_escape_from_the_model():
    ours, theirs = os.openpty()
    screen = b""
    async with (
        ScriptedUpstream("Mercury [red]\x1b]0;owned\x07", LOOP).serve() as url,
        process("ask", "Which?", stdout=theirs, TERM="xterm", COLUMNS="100", **model_env(url)),
        trio.lowlevel.FdStream(ours) as terminal,
    ):
        os.close(theirs)
        while b"tokens in" not in screen:
            screen += await terminal.receive_some()
    for shown in (b"candidate 2", b"loop (cycle)", b"score 0.90", b"[red]"):
        assert shown in screen
    assert b"\x1b]0;" not in screen
