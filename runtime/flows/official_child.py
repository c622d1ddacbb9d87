"""The subprocess of `engine: official`: one request on standard input, one answer on standard output."""

import json
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from typing import Any


def operate(request: dict[str, Any]) -> dict[str, Any]:
    import llm_verifier
    from llm_verifier import fine_grained_reward as core

    route = request["route"]
    operation = request["operation"]
    # Never None, or it would send some other server's key from the environment.
    client = core.create_openai_client(route["base_url"], route["api_key"] or "EMPTY")
    client._custom_headers = {"x-turnward-purpose": "verifier"}
    options = request["options"] | {"model": route["model"], "client": client}
    if operation == "select":  # Without a cache file it forgets the ring that it paid for.
        options |= {"on_error": "raise", "progress": False, "cache": "cache.json"}
    answer: dict[str, Any]
    try:
        result = getattr(llm_verifier, operation)(*request["arguments"], **options)
        answer = {"scores": list(result) if operation == "compare" else result.scores}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    used = core.USAGE.snapshot()
    return answer | {"spend": used | {"cached_tokens": used["cached_input_tokens"]}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(sys.stderr):
        reply = operate(json.load(sys.stdin.buffer))
    json.dump(reply, sys.stdout)
