"""A run's checks: shell commands that say whether the agent's work is right."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import trio

from turnward.protocol.runs import CheckResult
from turnward.runtime.processes.tree import as_a_shell_gives_it, run_tree

LAST_BYTES = 16_384
"""More than is kept, so that a key at the beginning of that is seen whole."""


async def run_check(
    command: str,
    timeout_ms: int | None,
    note: Callable[[CheckResult], None],
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> None:
    """By default the folder and the variables are ours. `note` gets its result even if it is cancelled."""
    began = trio.current_time()
    output = bytearray()
    status = None
    try:
        with trio.move_on_after(timeout_ms / 1000 if timeout_ms else math.inf) as limit:
            done = await run_tree(
                ["/bin/sh", "-c", command],
                b"",
                last_bytes=LAST_BYTES,
                environment=variables,
                folder=folder,
                output=output,
            )
            status = as_a_shell_gives_it(done.status)
        if limit.cancelled_caught:
            output += f"\n(It took over {timeout_ms} ms, which is check_timeout_ms.)".encode()
    except (OSError, ValueError) as error:
        output += f"(It could not start: {error}.)".encode(errors="replace")
    finally:
        seconds = trio.current_time() - began
        text = output.decode(errors="replace")
        note(
            CheckResult(command=command, passed=status == 0, exit_status=status, seconds=seconds, output=text)
        )
