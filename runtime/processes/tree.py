"""Runs a command so that it, and all that it starts, ends with the block that runs it."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import trio

from turnward.runtime.processes.warden import CANNOT_START, LEFT_RUNNING, PREFIX

log = logging.getLogger("turnward")

END_SECONDS = 5.0
"""Longer than the warden tries to kill for."""
DRAIN_SECONDS = 0.2
"""To read what is still in the pipe, which a process that could not be killed may hold open."""

_TO_START_PYTHON = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_WARDEN = str(Path(__file__).with_name("warden.py"))


def warden_command(lifeline: int, kind: str, grace: float = 0) -> list[str]:
    return [sys.executable, "-I", "-S", _WARDEN, str(lifeline), kind, str(grace)]


def warden_variables(of_the_command: Mapping[str, str]) -> dict[str, str]:
    variables = {PREFIX + name: value for name, value in of_the_command.items()}
    return variables | {name: os.environ[name] for name in _TO_START_PYTHON if name in os.environ}


def as_a_shell_gives_it(status: int) -> int:
    return 128 - status if status < 0 else status


class ProcessTree:
    """A running command and its descendants, under a warden."""

    def __init__(self, warden: trio.Process, lifeline: socket.socket) -> None:
        assert warden.stdin and warden.stdout
        self.stdin = warden.stdin
        self.stdout = warden.stdout
        self._warden = warden
        self._lifeline = lifeline
        self._status: int | None = None

    async def wait(self) -> int:
        """The command's status, once it has exited and all that it started is gone. A signal is negative."""
        await self._warden.wait()
        return self._settle()

    async def end(self) -> None:
        with suppress(OSError):  # Not only closed, since a fork of ours may hold a copy.
            self._lifeline.shutdown(socket.SHUT_WR)
        with trio.move_on_after(END_SECONDS, shield=True):
            await self._warden.wait()
        self._warden.kill()
        self._settle()

    def _settle(self) -> int:
        """The command's status, from what the warden wrote before it exited."""
        if self._status is not None:
            return self._status
        pid, status = self._read_report()
        if self._warden.returncode == LEFT_RUNNING:
            log.error("a command has left processes that could not be killed", extra={"pid": pid})
        elif pid and self._warden.returncode != 0:
            log.error("a command's warden was killed, so only the command's own group is ended")
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        elif self._warden.returncode not in (0, CANNOT_START):
            log.error("a command's warden was killed as it began, so the command may be left running")
        if status is None:
            status = self._warden.returncode or -signal.SIGKILL
        self._status = status
        return status

    def _read_report(self) -> tuple[int | None, int | None]:
        """The command's process id and its status, as far as the warden got."""
        try:
            numbers = map(int, self._lifeline.recv(64, socket.MSG_DONTWAIT).split())
        except OSError:
            return None, None
        return next(numbers, None), next(numbers, None)


@asynccontextmanager
async def open_tree(
    command: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    stderr: int = subprocess.STDOUT,
) -> AsyncIterator[ProcessTree]:
    """`command` begins with a path. Raises OSError or ValueError if no process can be started."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            warden = await trio.lowlevel.open_process(
                [*warden_command(theirs.fileno(), "apart"), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=folder,
                env=warden_variables(os.environ if environment is None else environment),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # What kills our whole group must leave it to tidy up.
            )
        tree = ProcessTree(warden, ours)
        try:
            yield tree
        finally:
            await tree.end()
            await trio.aclose_forcefully(tree.stdin)
            await trio.aclose_forcefully(tree.stdout)


class Finished(NamedTuple):
    """A command's exit status, and the end of its output."""

    status: int
    output: bytes


async def run_tree(
    command: Sequence[str],
    given: bytes,
    *,
    last_bytes: int,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    stderr: int = subprocess.STDOUT,
    output: bytearray | None = None,
) -> Finished:
    """Give the command its input, and keep the `last_bytes` of what it prints.

    They are kept in `output`, if the caller wants them even after a cancel.
    """
    output = bytearray() if output is None else output

    async def feed() -> None:
        with suppress(trio.BrokenResourceError):  # It need not read its input.
            await tree.stdin.send_all(given)
        await tree.stdin.aclose()

    async def listen() -> None:
        async for data in tree.stdout:
            output.extend(data)
            del output[:-last_bytes]

    async with (
        open_tree(command, environment=environment, folder=folder, stderr=stderr) as tree,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(feed)
        nursery.start_soon(listen)
        status = await tree.wait()
        nursery.cancel_scope.relative_deadline = DRAIN_SECONDS
    return Finished(status, bytes(output))
