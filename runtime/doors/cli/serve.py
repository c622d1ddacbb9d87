"""`turnward serve`: the gateway."""

import gc
import logging
import sys
from argparse import ArgumentParser
from collections.abc import Callable

import trio

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags
from turnward.runtime.observe.logs import log_as_json

log = logging.getLogger("turnward")


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("serve", help="run the gateway")
    parser.add_argument("--host", default="127.0.0.1", help="beyond loopback needs TURNWARD_TOKEN")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: 8765)")
    parser.add_argument("--log-level", choices=["info", "warning", "error"], default="info", type=str.lower)
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    from turnward.runtime.doors.gateway.access import Access  # Starlette is slow to import.
    from turnward.runtime.doors.gateway.server import open_gateway

    args = shell.args
    if not 0 <= args.port < 2**16:
        raise TurnwardError("bad_setting", "--port is from 0 to 65535.")
    Access(shell.load().settings, args.host)  # Refuses a host that needs a token, before any download.
    log_as_json(args.log_level)
    _raise_file_limit()
    async with shell.node(stored=True) as node, open_gateway(node, args.host, args.port) as gateway:
        stopping = trio.Event()
        shell.on_signal = stopping.set
        gc.freeze()  # Otherwise each full collection walks every imported module, while all turns wait.
        print(f"turnward is listening on {gateway.url}", flush=True)
        if not (node.settings.base_url or node.settings.routes):
            log.warning("no model is configured: set TURNWARD_BASE_URL and TURNWARD_MODEL, or pass --local")
        if stored := node.ledger.rows("config"):
            log.warning("settings changed at run time win over flags and files", extra={"keys": list(stored)})
        await stopping.wait()
        await gateway.drain(node.settings.limits.drain_ms / 1000)
    return 0


def _raise_file_limit() -> None:
    """The usual 1,024 is under `limits.connections`."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
