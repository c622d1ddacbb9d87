"""`turnward serve`: the gateway."""

import logging
from argparse import ArgumentParser

import trio

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.process_limits import fitted, tune_memory
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags
from turnward.runtime.doors.cli.workers import run_workers
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.server import open_gateway
from turnward.runtime.observe.logs import log_as_json
from turnward.runtime.observe.tracer import open_traced_node

log = logging.getLogger("turnward")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="beyond loopback needs TURNWARD_TOKEN")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: 8765)")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="processes, each on a core")
    parser.add_argument("--log-level", choices=["info", "warning", "error"], default="info", type=str.lower)
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:

    args = shell.args
    if not 0 <= args.port < 2**16:
        raise TurnwardError("bad_setting", "--port is from 0 to 65535.")
    if not 1 <= args.workers <= 64:
        raise TurnwardError("bad_setting", "--workers is from 1 to 64.")
    Access(shell.load().settings, args.host)  # Refuses a host that needs a token, before any download.
    log_as_json(args.log_level)
    async with shell.settings(stored=True) as given:
        settings = fitted(given)
        if not (settings.base_url or settings.routes):
            log.warning("no model is configured: set TURNWARD_BASE_URL and TURNWARD_MODEL, or pass --local")
        if args.workers > 1:
            await run_workers(shell, settings)
            return 0
        async with open_traced_node(settings) as node, open_gateway(node, args.host, args.port) as gateway:
            stopping = trio.Event()
            shell.on_signal = stopping.set
            tune_memory()
            print(f"turnward is listening on {gateway.url}", flush=True)
            if stored := node.admin.changed_settings():
                log.warning(
                    "settings changed at run time win over flags and files", extra={"keys": list(stored)}
                )
            await stopping.wait()
            await gateway.drain(settings.limits.drain_ms / 1000)
    return 0
