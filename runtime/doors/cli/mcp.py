"""`turnward mcp`: the MCP server, on stdio."""

import os
from argparse import ArgumentParser

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags


def add_arguments(parser: ArgumentParser, name: str) -> None:
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    try:
        from turnward.runtime.doors.mcp_server import serve_stdio
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"`turnward mcp` needs the extra `mcp`: {error}.") from None
    # The SDK reads stdin in a thread that no cancel reaches. Exiting closes every upstream stream.
    shell.on_signal = lambda: os._exit(128 + (shell.signal or 0))
    async with shell.node(stored=True) as node:
        await serve_stdio(node.turns)
    return 0
