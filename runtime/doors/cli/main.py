"""Parses the command line, and runs one command under Trio."""

import io
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from importlib.metadata import version

import trio

from turnward.actors.kernel.tasks import background, worst_leaf
from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli import ask, doctor, judge, mcp, run, scan, schema, serve
from turnward.runtime.doors.cli.evaluation import command as evaluation
from turnward.runtime.doors.cli.shell import Shell, warn

COMMANDS = (ask, run, serve, scan, judge, evaluation, doctor, schema, mcp)


def main() -> int:
    parser = ArgumentParser("turnward", description="Run an LLM turn so that it can be trusted and stopped.")
    parser.add_argument("--version", action="version", version=version("turnward"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in COMMANDS:
        module.register(commands.add_parser)
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    logging.basicConfig(format="turnward: %(message)s")
    try:
        return trio.run(_run, args)
    except KeyboardInterrupt:
        return 130
    except Exception as raised:
        error = worst_leaf(raised)
        if isinstance(error, BrokenPipeError):  # Whoever read our output has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if not isinstance(error, TurnwardError):
            raise
        warn(str(error))
        return 2


async def _run(args: Namespace) -> int:
    shell = Shell(args)
    async with background() as nursery:
        await nursery.start(shell.watch_signals)
        with shell.scope:
            return int(await args.run(shell))
    return 128 + (shell.signal or 0)
