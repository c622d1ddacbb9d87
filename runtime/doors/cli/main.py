"""Parses the command line, and runs one command. Only that command's module is imported."""

import gc
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NamedTuple


class Subcommand(NamedTuple):
    """A command of `turnward`. Its module has `add_arguments(parser, name)`, which also sets `run`."""

    module: str
    help: str


COMMANDS = {
    "ask": Subcommand("ask", "generate several guarded answers and print the best"),
    "run": Subcommand("run", "run an agent with turnward between it and its model: turnward run -- claude"),
    "runs": Subcommand("runs", "list the records of runs, show one, or apply an attempt's change"),
    "serve": Subcommand("serve", "run the gateway"),
    "scan": Subcommand("scan", "look for a loop in text or in an agent's run; exit 1 if there is one"),
    "select": Subcommand("judge", 'the best of {"problem","candidates","criteria"}'),
    "compare": Subcommand("judge", 'both rewards for {"problem","trajectory_a","trajectory_b","criteria"}'),
    "track": Subcommand(
        "judge", 'progress over {"problem","steps"}, a chat `messages` list or an ATIF trajectory'
    ),
    "criteria": Subcommand("listings", "list the rubrics, or check and print one"),
    "eval": Subcommand("eval", "compare one sample, `vote`, `accept` and the judge on your own questions"),
    "doctor": Subcommand("doctor", "show the settings in force, and test the model and the verifier"),
    "schema": Subcommand("listings", "print the JSON Schema of the WebSocket protocol"),
    "mcp": Subcommand("mcp", "offer the verifier to an MCP client, on stdio"),
}


def parse(words: Sequence[str]) -> Namespace:
    parser = ArgumentParser("turnward", description="Run an LLM turn so that it can be trusted and stopped.")
    parser.add_argument("--version", action="version", version=version("turnward"))
    parsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, command in COMMANDS.items():
        own = parsers.add_parser(name, help=command.help, description=command.help)
        if name == chosen:
            import_module(f"{__package__}.{command.module}").add_arguments(own, name)
    return parser.parse_args(words)


def main() -> int:
    try:
        gc.disable()  # Imports make little garbage, and looking for it takes a sixth of a command's start.
        # httpx imports its own command line if it can, with rich and click. That takes another tenth.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        args = parse(sys.argv[1:])
        from turnward.runtime.doors.cli.shell import run_command  # `--version` and `--help` need no Trio.

        gc.freeze()
        gc.enable()
        return run_command(args)
    except KeyboardInterrupt:
        return 130
