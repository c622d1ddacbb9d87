"""Odd input is read as it was meant, or refused by name before it costs much."""

import gzip
import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import playwright
import pytest
import trio

from tests.rig import (
    chat,
    turn,
    until,
)
from tests.support import (
    asking,
    ending,
    gateway,
    scripted,
    seeds,
    streamed,
    web,
)
from turnward.testing import ScriptedUpstream


def test_half_an_emoji_is_refused_by_the_name_of_its_turn(serve, model):
    assert turn(serve(model()).ws(), "mine", message="hi \ud83d").get("turn") == "mine"


def test_a_session_header_is_read_as_utf_8(serve, model):
    gateway = serve(model())
    response = chat(
        gateway.http(gateway.mint("a", session="会话")), headers={"x-turnward-session": "会话".encode()}
    )
    assert response.status_code == 200, response.text


def test_a_gzipped_request_is_read_or_refused_as_such(serve, model):
    body = gzip.compress(b'{"model": "m", "messages": [{"role": "user", "content": "hi"}]}')
    response = (
        serve(model()).http().post("/v1/chat/completions", content=body, headers={"content-encoding": "gzip"})
    )
    assert response.status_code == 415
    assert "gzip" in response.text


def test_markdown_does_not_grow_without_bound(serve, model):
    text = "[a]: " + "x" * 10_000 + "\n\n" + "[a] " * 5_000
    assert serve(model()).http().post("/api/markdown", json={"text": text}).status_code == 413


def test_a_deep_output_schema_is_refused(serve, model):
    ws = serve(model()).ws()
    ws.send(
        '{"type": "start", "turn": "t", "message": "hi", "output": %s}'
        % ('{"items":' * 600 + "{}" + "}" * 600)
    )
    heard = until(ws)
    assert heard.get("error", heard)["code"] in ("bad_message", "too_large")


async def test_too_many_tags_are_refused_before_they_are_read():
    async with asking(ScriptedUpstream()) as ask:
        response = await ask("chat", turnward={"tags": {f"tag{n}": "a" for n in range(30_000)}})
    assert (response.status_code, "`turnward` has over" in response.text) == (413, True)


@pytest.mark.parametrize("seed", seeds(30))
async def test_calls_with_no_index_part_only_where_their_arguments_close(seed):
    rng = random.Random(seed)
    calls = [json.dumps({"code": "".join(rng.choices('{}"\\ a', k=20)), "more": {"n": n}}) for n in range(3)]
    fragments = []
    for arguments in calls:
        cuts = [0, *sorted(rng.sample(range(1, len(arguments)), 12)), len(arguments)]
        fragments += [arguments[start:end] for start, end in pairwise(cuts)]
    deltas = [{"tool_calls": [{"function": {"name": "f", "arguments": text}}]} for text in fragments]
    async with scripted(streamed(*deltas, finish="tool_calls")) as (rt, _):
        ended = await ending(rt, "Why?", guard=False)
    assert [call.function.arguments for call in ended.tool_calls] == calls


ONLY_THE_RESULT = """
import { Turnward } from "./turnward.mjs";
globalThis.WebSocket = class {
  static OPEN = 1;
  readyState = 1;
  constructor() { setTimeout(() => this.onopen()); }
  close() {}
  async send(text) {
    const { type, turn } = JSON.parse(text);
    const emit = (event) => this.onmessage({ data: JSON.stringify({ turn, ...event }) });
    if (type !== "start") return;
    for (let seq = 0; seq < 110000; seq++) await emit({ type: "delta", seq, stream: "tool", text: "x" });
    emit({ type: "ended", seq: 110000, outcome: "completed", text: "" });
  }
};
const turn = new Turnward({ url: "http://127.0.0.1/" }).start({ message: "Why?" });
console.log(await turn.result().then((ended) => ended.outcome, (error) => error.code));
process.exit();
"""


@pytest.mark.service
async def test_the_browser_clients_result_skips_events_as_pythons_does():
    async with gateway(ScriptedUpstream()) as door, web(door.url) as http:
        Path("turnward.mjs").write_bytes((await http.get("/turnward.js")).content)
    Path("main.mjs").write_text(ONLY_THE_RESULT)
    node = shutil.which("node") or Path(playwright.__file__).with_name("driver") / "node"
    done = await trio.run_process([node, "main.mjs"], capture_stdout=True)
    assert done.stdout.decode().strip() == "completed"
