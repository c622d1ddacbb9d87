"""`turnward serve`: the gateway."""

from argparse import ArgumentParser
from collections.abc import Callable

import trio

from turnward.runtime.cli.shell import Shell, add_settings_flags, warn


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("serve", help="run the gateway")
    parser.add_argument("--host", default="127.0.0.1", help="beyond loopback needs TURNWARD_TOKEN")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: 8765)")
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    from turnward.runtime.gateway.server import open_gateway  # Starlette is slow to import.

    async with shell.engine() as engine, open_gateway(engine, shell.args.host, shell.args.port) as gateway:
        stopping = trio.Event()
        shell.on_signal = stopping.set
        print(f"turnward is listening on {gateway.url}", flush=True)
        if not engine.settings.base_url:
            warn("no model is configured: set TURNWARD_BASE_URL and TURNWARD_MODEL, or pass --local")
        await stopping.wait()
        await gateway.drain(engine.settings.limits.drain_ms / 1000)
    return 0
