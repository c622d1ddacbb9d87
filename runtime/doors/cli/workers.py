"""`turnward serve --workers`: processes that accept from one socket, and the one that keeps them running."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from functools import partial

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.cluster.hub import FrozenWorker, Hub, HubClient
from turnward.runtime.core.storage import histories_in_memory
from turnward.runtime.doors.cli.process_limits import tune_memory
from turnward.runtime.doors.cli.shell import Shell
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.server import gateway_on, listen, url_of
from turnward.runtime.observe.logs import log_as_json
from turnward.runtime.observe.tracer import open_traced_node
from turnward.runtime.state.vault import MemoryVault

log = logging.getLogger("turnward")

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
                gateway_on(node, listeners, Access(settings, host, node.admin.revocations)) as gateway,
            ):
                tune_memory()
                hub.report_ready()
                await anext(signals)
                await gateway.drain(settings.limits.drain_ms / 1000)


if __name__ == "__main__":
    log_as_json(sys.argv[2])
    trio.run(_work, sys.argv[1], int(sys.argv[3]), [*map(int, sys.argv[4:])])
