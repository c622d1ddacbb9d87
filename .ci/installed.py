"""Runs `turnward ask` from an installed copy, against a scripted server."""

import sys
from pathlib import Path

import trio

from turnward.testing import ScriptedUpstream


async def main() -> None:
    async with ScriptedUpstream("Mercury").serve() as url:
        command = [
            Path(sys.executable).with_name("turnward"),
            "ask",
            "Which?",
            "--base-url",
            url,
            "--model",
            "m",
        ]
        done = await trio.run_process(command, capture_stdout=True)
    assert done.stdout == b"Mercury\n", done.stdout


trio.run(main)
