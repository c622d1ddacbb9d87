"""Starts the local model, and gives the settings that suit it.

The model is served by this module, run as a child process. That ends when its standard input closes, so it
cannot outlive its parent, however the parent dies.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Patch

SLOTS = 4
CONTEXT = 8_192


def _serve(model: str) -> None:
    """In the child: prepare the model, run llama.cpp's server, and print its address or what went wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's, which has turns to end first.
    threading.Thread(target=_exit_with_parent).start()
    try:
        import xllamacpp

        from turnward.runtime.local.fetch import gguf_path

        params = xllamacpp.CommonParams()
        params.model.path = str(gguf_path(model))
        params.hostnames = ["127.0.0.1"]
        params.port = 0
        params.ui = False
        params.api_keys = [os.environ["LLAMA_API_KEY"]]
        params.n_parallel = SLOTS
        params.n_ctx = CONTEXT
        params.kv_unified = True
        params.cache_ram_mib = 0
        params.verbosity = 0
        params.endpoint_slots = True
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        threads = min(cores, max(4, cores // 2))
        params.cpuparams.n_threads = threads
        params.cpuparams_batch.n_threads = threads
        server = xllamacpp.Server(params)
        print(server.listening_address, flush=True)
    except ImportError as error:
        print(f"{error.name} is missing: install turnward with its `local` extra", flush=True)
    except Exception as error:
        print(" ".join(str(error).split()), flush=True)
    threading.Event().wait()


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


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
        [sys.executable, "-P", "-m", __name__, model],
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


if __name__ == "__main__":
    _serve(sys.argv[1])
