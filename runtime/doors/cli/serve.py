"""`turnward serve`: runs the gateway, in this process or in workers that accept from one socket.

Each worker is this module, run as a script.
"""

import logging
import os
import resource
import signal
import socket
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.cluster.hub import FrozenWorker, Hub, HubClient
from turnward.runtime.core.storage import histories_in_memory
from turnward.runtime.doors.cli.heap import tuned_heap
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.server import gateway_on, listen, open_gateway, url_of
from turnward.runtime.observe.logs import log_as_json
from turnward.runtime.observe.tracer import open_traced_node
from turnward.runtime.state.vault import MemoryVault

log = logging.getLogger("turnward")

SPARE_DESCRIPTORS = 160
"""For the store, checks, and connections that are being refused."""


def fitted(settings: Settings) -> Settings:
    """Raise the limit on open files. If it is still low, give settings that fit it: a turn takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    limits = settings.limits
    each = max(8, (soft - SPARE_DESCRIPTORS) // 2)
    if limits.connections + limits.requests <= 2 * each:
        return settings
    logging.getLogger("turnward").warning(
        "ulimit -n is low, so limits are lowered", extra={"connections": each}
    )
    lowered = replace(limits, connections=min(limits.connections, each), requests=min(limits.requests, each))
    return replace(settings, limits=lowered)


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
    shell.untrusted = ()  # A gateway's folder is its operator's own.
    Access(shell.load().settings, args.host)  # Refuses a host that needs a token, before any download.
    log_as_json(args.log_level)
    async with shell.settings(stored=True) as given:
        settings = fitted(given)
        if not (settings.base_url or settings.routes):
            log.warning("no model is configured: set TURNWARD_BASE_URL and TURNWARD_MODEL, or pass --local")
        if args.workers > 1:
            await run_workers(shell, settings)
            return 0
        async with (
            open_traced_node(settings) as node,
            open_gateway(node, args.host, args.port) as gateway,
            tuned_heap(),
        ):
            stopping = trio.Event()
            shell.on_signal = stopping.set
            print(f"turnward is listening on {gateway.url}", flush=True)
            if stored := node.admin.changed_settings():
                log.warning(
                    "settings changed at run time win over flags and files", extra={"keys": list(stored)}
                )
            await stopping.wait()
            await gateway.drain(settings.limits.drain_ms / 1000)
    return 0


RESTART_SECONDS = 0.5
EXIT_SECONDS = 10.0
"""What a worker gets at shutdown, beyond draining its turns and delivering their ends."""
KILL_SECONDS = 5.0
DETACHED_TURNS = 100_000


class Workers:
    """Starts the worker processes, and replaces one that dies."""

    def __init__(self, hub: Hub, listeners: Sequence[trio.socket.SocketType], host: str, level: str) -> None:
        self._hub = hub
        self._options = [host, level]
        self._listeners = [listener.fileno() for listener in listeners]
        self._children: dict[trio.Process, trio.CancelScope] = {}
        self._stopping = False

    def stop(self, seconds: float) -> None:
        """Ask each worker to exit. One that has not in that time is killed."""
        self._stopping = True
        for child, life in self._children.items():
            child.terminate()
            life.deadline = trio.current_time() + seconds

    async def keep_one(self, ready: trio.Event) -> None:
        while not self._stopping:
            status = await self._run_one(ready)
            if not (ready.is_set() or self._stopping):
                raise TurnwardError("cannot_listen", f"A worker exited with status {status} as it started.")
            if not self._stopping:
                log.error("a worker died, and is being replaced", extra={"status": status})
                await trio.sleep(RESTART_SECONDS)
        ready.set()

    async def _run_one(self, ready: trio.Event) -> int | None:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno(), *self._listeners]
            child = await trio.lowlevel.open_process(
                [sys.executable, "-P", "-m", __name__, *self._options, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # A terminal's Ctrl-C comes to us alone, and we pass it on once.
            )
        life = trio.CancelScope()
        self._children[child] = life
        try:
            if not self._stopping:
                with life:
                    await self._hub.serve(trio.SocketStream(trio.socket.from_stdlib_socket(ours)), ready)
                    with trio.move_on_after(KILL_SECONDS):
                        await child.wait()
            if life.cancelled_caught:
                log.error("a worker did not exit, and is being killed", extra={"pid": child.pid})
        except FrozenWorker:
            log.error("a worker is frozen, and is being killed", extra={"pid": child.pid})
        finally:
            del self._children[child]
            ours.close()
            child.kill()
            with trio.move_on_after(KILL_SECONDS, shield=True):
                await child.wait()
        return child.returncode


async def run_workers(shell: Shell, settings: Settings) -> None:
    args = shell.args
    listeners = await listen(args.host, args.port)
    vaults = {"history": histories_in_memory(settings.limits), "turn": MemoryVault(DETACHED_TURNS, 2**31)}
    async with background(), trio.open_nursery() as nursery:
        workers = Workers(Hub(settings, vaults), listeners, args.host, args.log_level)
        shell.on_signal = partial(workers.stop, 2 * settings.limits.drain_ms / 1000 + EXIT_SECONDS)
        started = [trio.Event() for _ in range(args.workers)]
        for ready in started:
            nursery.start_soon(workers.keep_one, ready)
        for ready in started:
            await ready.wait()
        print(f"turnward is listening on {url_of(listeners)}", flush=True)


async def _work(host: str, to_the_hub: int, listening: list[int]) -> None:
    hub = HubClient(trio.SocketStream(trio.socket.socket(fileno=to_the_hub)))
    listeners = [trio.socket.socket(fileno=descriptor) for descriptor in listening]

    async def hear(task_status: trio.TaskStatus[Settings]) -> None:
        await hub.run(task_status)
        log.error("the first process has gone, so this worker is stopping")
        os.kill(os.getpid(), signal.SIGTERM)

    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with background() as nursery:
            settings = await nursery.start(hear)
            async with (
                open_traced_node(settings, hub=hub) as node,
                gateway_on(node, listeners, Access(settings, host, node.admin.tenants)) as gateway,
                tuned_heap(),
            ):
                hub.report_ready()
                await anext(signals)
                await gateway.drain(settings.limits.drain_ms / 1000)


if __name__ == "__main__":
    log_as_json(sys.argv[2])
    trio.run(_work, sys.argv[1], int(sys.argv[3]), [*map(int, sys.argv[4:])])
