"""Starts the local model, and gives the settings that suit it."""

import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Patch
from turnward.runtime.local.child import SLOTS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

SMALL_MODEL_DEFAULTS: Patch = {
    # A model this small picks the first slot of a pair, and reads no long rubric.
    "verifier": {"scale": "yes_no", "form": "single", "reasoning": False},
    "verify": {"criteria": {"correctness": "Is the proposed answer correct?"}},
    "max_output_tokens": 1_024,
    "idle_timeout_ms": 600_000,  # A CPU can take minutes to read a long prompt.
    "limits": {"requests": SLOTS},
}


@asynccontextmanager
async def local_model(model: str) -> AsyncIterator[Patch]:
    """Yields the route to a llama.cpp server on loopback, which ends with the block."""
    key = secrets.token_hex(16)
    process = await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", "turnward.runtime.local.child", model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "LLAMA_API_KEY": key},
    )
    assert process.stdin and process.stdout
    try:
        line = b""
        while not line.endswith(b"\n") and (more := await process.stdout.receive_some()):
            line += more
        said = line.decode().strip()
        if not said.startswith("http://"):
            raise TurnwardError(
                "local_model", f"Cannot start {model}: {said or 'llama.cpp could not load it'}"
            )
        yield {"base_url": f"{said}/v1", "model": model, "api_key": key, "dialect": "llamacpp"}
    finally:
        process.kill()
        await trio.aclose_forcefully(process.stdin)
        await trio.aclose_forcefully(process.stdout)
        with trio.move_on_after(5, shield=True):
            await process.wait()
