"""`turnward mcp`: the MCP server, on stdio."""

import os
from argparse import ArgumentParser
from collections.abc import Callable

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("mcp", help="offer the verifier to an MCP client, on stdio")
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
        await serve_stdio(node.turns, node.settings.limits)
    return 0
