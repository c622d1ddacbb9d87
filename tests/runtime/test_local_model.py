"""On the real SmolLM2-135M-Instruct. Its text differs between builds, so these assert behaviour only."""

import contextlib
import json
import os
import threading

import httpx
import pytest

import turnward
from tests.support import PATHS, cli, ending, eventually, run, said, unavailable, web
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.gateway.server import open_gateway
from turnward.runtime.local.fetch import gguf_path
from turnward.runtime.local.model import local_model
from turnward.runtime.settings.sources import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.service, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def model_file():
    try:
        return gguf_path(MODEL)
    except Exception as error:
        unavailable(f"{MODEL} cannot be downloaded: {error}")


def pin(cores):
    """Pin every thread: Trio starts a child from any cached thread, whose cores the child inherits."""
    for thread in threading.enumerate():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.native_id, cores)


@pytest.fixture(autouse=True)
def _one_core(worker_id):
    """llama.cpp's threads spin as they wait for each other, so beside other tests two are slower than one."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    worker = 0 if worker_id == "master" else int(worker_id.removeprefix("gw"))
    pin([cores[worker % len(cores)]])  # Each worker has its own.
    yield
    pin(cores)


async def test_a_real_loop_is_cut_and_the_server_stops_generating(model_file):
    async with local_model(str(model_file)) as route, turnward.open_runtime(**route, temperature=0) as rt:
        for prompt in ("Write a rap about Mondays.", "Make a markdown table of 15 fruits and their colors."):
            ended = (await run(rt, prompt, max_output_tokens=7_000))[-1]
            if ended.outcome == "guarded":
                break
        assert ended.outcome == "guarded"
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {route['api_key']}"}) as http:

            async def idle():  # Left alone, 7,000 tokens would outlast this wait.
                slots = (await http.get(route["base_url"].replace("/v1", "/slots"))).json()
                return not any(slot["is_processing"] for slot in slots)

            assert await eventually(idle)


async def test_real_logprobs_become_a_score_offline(model_file):
    limit = ("--set", "max_output_tokens=30", "--set", "temperature=0")
    code, out, _ = await cli("ask", "Is ice cold?", "--local", MODEL, "--json", *limit, HF_HUB_OFFLINE="1")
    verdict = json.loads(out)["verdict"]
    assert (code, len(verdict["candidates"])) == (0, 3)
    assert 0 < verdict["score"] < 1
    assert verdict["one_hot"] == 0


@pytest.mark.parametrize("content", [None, b"not a model"])
async def test_a_missing_or_broken_file_is_a_clear_error(tmp_path, content):
    if content:
        (tmp_path / "m.gguf").write_bytes(content)
    code, _, err = await cli("ask", "Why?", "--local", "m.gguf")
    assert (code, "Cannot start m.gguf" in err, "Traceback" in err) == (2, True, False)


@pytest.mark.parametrize("server", ["messages", "responses"])
async def test_llama_cpps_own_other_formats_are_real_peers(model_file, server):
    async with local_model(str(model_file)) as route:
        settings = route | {"api": server, "temperature": 0, "max_output_tokens": 12}
        async with (
            open_node(load(settings).settings) as node,
            open_gateway(node, "127.0.0.1", 0) as door,
            web(door.url) as http,
        ):
            ended = await ending(turnward.Runtime(node), "Say hello.")
            assert (ended.outcome, bool(ended.text), ended.usage.estimated) == ("completed", True, False)
            for client, path in PATHS.items():
                body = {
                    "model": "m",
                    "input" if client == "responses" else "messages": [
                        {"role": "user", "content": "Say hello."}
                    ],
                }
                assert said(await http.post(path, json=body))[0].strip()
                stream = await http.post(
                    path, json=body | {"stream": True, "turnward": {"max_tokens": 11, "ending": "notice"}}
                )
                assert ("[turnward stopped" in stream.text, '"over_budget"' in stream.text) == (True, True)
