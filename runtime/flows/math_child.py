"""The process that runs Math-Verify. It answers each line of JSON on standard input with one line.

It sets no timeout, since its parent kills it.
"""

import json
import logging
import resource
import sys
from contextlib import redirect_stdout, suppress
from functools import lru_cache
from typing import Any

MEMORY_BYTES = 2 * 2**30
"""A tower of powers would take all that there is."""


@lru_cache(maxsize=256)
def parsed(text: str) -> list[Any]:
    import math_verify

    found: list[Any] = math_verify.parse(text, parsing_timeout=None)
    return found


def reply_to(texts: list[str]) -> str | bool | None:
    """For one text, the mathematics in it. For two, whether the second gives the answer of the first."""
    import math_verify

    if len(texts) == 2:
        return bool(math_verify.verify(parsed(texts[0]), parsed(texts[1]), timeout_seconds=None))
    match parsed(texts[0]):
        case [_, str() as written]:
            return written
    return None


if __name__ == "__main__":
    logging.disable()
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    reply_to(
        [r"$\frac{x}{2}$", "$x/2 + 0$"]
    )  # The first parse is slow, and is not to count against an answer.
    print("null", flush=True)
    for line in sys.stdin.buffer:
        with redirect_stdout(sys.stderr):
            reply = reply_to(json.loads(line))
        print(json.dumps(reply), flush=True)
