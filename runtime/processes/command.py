"""Runs the command of a run or of an attempt, under a warden that gives its processes a grace."""

import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import trio

from turnward.runtime.processes.tree import END_SECONDS, as_a_shell_gives_it, warden_command, warden_variables
from turnward.runtime.processes.warden import LEFT_RUNNING, descendants_of, signal_each

log = logging.getLogger("turnward")


class RunningCommand:
    """A running command and its descendants."""

    def __init__(self, warden: trio.Process, lifeline: trio.socket.SocketType, grace: float) -> None:
        self.status: int | None = None
        """As a shell gives it, once the command has exited."""
        self.killed_by: int | None = None
        self.left_behind = 0
        """How many processes outlived a command that ended by itself."""
        self.outlives_us = False
        """Some process could not be killed."""
        self._warden = warden
        self._lifeline = lifeline
        self._grace = grace
        self._pid: int | None = None
        self._unread = b""

    async def wait_for_the_start(self) -> None:
        """Raises OSError if it cannot be started."""
        told = await self._next_number()
        if told is not None and told < 0:
            raise OSError(-told, os.strerror(-told))
        self._pid = told

    def send_signal(self, number: int) -> None:
        """To the command alone."""
        with suppress(OSError):  # The warden has gone, and so has the command.
            os.write(self._lifeline.fileno(), bytes([number]))

    async def wait(self) -> None:
        """Until the command itself has exited."""
        if self.status is not None:
            return
        status = await self._next_number()
        if status is None:
            status = await self._warden.wait() or -signal.SIGKILL
            self._end_without_the_warden()
        self.killed_by = -status if status < 0 else None
        self.status = as_a_shell_gives_it(status)

    async def end(self) -> None:
        """SIGTERM to every process, and SIGKILL after the grace. It returns when none is left."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        with trio.move_on_after(self._grace + END_SECONDS, shield=True) as limit:
            await self.wait()
            self.left_behind = await self._next_number() or 0
            await self._warden.wait()
        if limit.cancelled_caught:
            signal_each(descendants_of(self._warden.pid), signal.SIGKILL)
            self._warden.kill()
        self.outlives_us |= limit.cancelled_caught or self._warden.returncode == LEFT_RUNNING

    def warnings(self) -> list[str]:
        """What the user should know of its processes, once it has ended."""
        warnings = []
        if self.left_behind:
            warnings.append(f"Processes that the command left running were ended: {self.left_behind}.")
        if self.outlives_us:
            warnings.append("Some of the command's processes could not be killed, and may be running.")
        return warnings

    def _end_without_the_warden(self) -> None:
        if self._pid and self._warden.returncode != LEFT_RUNNING:
            log.error("the command's warden was killed, so only what can still be found of it is ended")
            signal_each([self._pid, *descendants_of(self._pid)], signal.SIGKILL)

    async def _next_number(self) -> int | None:
        """None once the warden has gone."""
        while b" " not in self._unread:
            try:
                data = await self._lifeline.recv(64)
            except OSError:
                return None
            if not data:
                return None
            self._unread += data
        number, _, self._unread = self._unread.partition(b" ")
        return int(number)


class Streams(NamedTuple):
    """The descriptors that a command gets."""

    stdin: int
    stdout: int
    stderr: int


def open_in_foreground(
    command: Sequence[str], environment: Mapping[str, str], grace: float
) -> AbstractAsyncContextManager[RunningCommand]:
    """In our place: with our terminal, process group and descriptors."""

    async def start(lifeline: int) -> trio.Process:
        os.set_inheritable(lifeline, True)
        return await trio.lowlevel.open_process(
            [*warden_command(lifeline, "foreground", grace), *command],
            env=warden_variables(environment),
            close_fds=False,
        )

    return _open(start, grace)


def open_in_background(
    command: Sequence[str], environment: Mapping[str, str], grace: float, folder: Path, streams: Streams
) -> AbstractAsyncContextManager[RunningCommand]:
    """With no terminal, so that several can run at once."""

    async def start(lifeline: int) -> trio.Process:
        return await trio.lowlevel.open_process(
            [*warden_command(lifeline, "background", grace), *command],
            env=warden_variables(environment),
            cwd=folder,
            stdin=streams.stdin,
            stdout=streams.stdout,
            stderr=streams.stderr,
            pass_fds=[lifeline],
            start_new_session=True,
        )

    return _open(start, grace)


@asynccontextmanager
async def _open(
    start: Callable[[int], Awaitable[trio.Process]], grace: float
) -> AsyncIterator[RunningCommand]:
    """Raises OSError if the command cannot be started."""
    ours, theirs = trio.socket.socketpair()
    with ours:
        with theirs:
            warden = await start(theirs.fileno())
        running = RunningCommand(warden, ours, grace)
        try:
            with trio.move_on_after(END_SECONDS, shield=True) as limit:  # Its numbers are read in order.
                await running.wait_for_the_start()
            if limit.cancelled_caught:
                raise OSError(0, "its warden did not start in time")
            yield running
        finally:
            await running.end()
