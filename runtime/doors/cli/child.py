"""The command that `turnward run` starts, and the signals that are passed on to it."""

import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from turnward.actors.kernel.tasks import background
from turnward.runtime.doors.cli.shell import warn

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ON_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


class ChildCommand:
    """The command that `turnward run` starts. Signals to us are passed on to it."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._process: trio.Process | None = None
        self._early_signals: set[int] = set()

    @property
    def was_started(self) -> bool:
        return self._process is not None

    async def run(self, command: list[str], env: dict[str, str]) -> int:
        """Returns its status as a shell would. It has our process group, and the descriptors that we got."""
        passed = {number for number in signal.Signals if number.name in _PASSED_ON}
        ignored = {number for number in passed if signal.getsignal(number) == signal.SIG_IGN}
        # Listen first, or a signal could end us and leave the command running.
        await self._nursery.start(self._pass_on, passed - ignored)
        start = partial(trio.run_process, command, env=env, stdin=None, close_fds=False, check=False)
        try:
            process: trio.Process = await self._nursery.start(start)
        except OSError as error:
            warn(f"Cannot run {command[0]}: {error.strerror}.")
            return 127 if isinstance(error, FileNotFoundError) else 126
        self._process = process
        for number in self._early_signals:
            process.send_signal(number)
        if ignored:  # As under nohup. The command had to inherit that before we could listen for them.
            await self._nursery.start(self._pass_on, ignored)
        status = await process.wait()
        return 128 - status if status < 0 else status

    async def _pass_on(self, numbers: set[signal.Signals], task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(*numbers) as signals:
            task_status.started()
            async for number in signals:
                if not self._process:
                    self._early_signals.add(number)
                elif not _sent_by_the_terminal(number):
                    self._process.send_signal(number)


@asynccontextmanager
async def open_child() -> AsyncIterator[ChildCommand]:
    """Signals are taken until the block ends, even after the command has.

    One that is sent to the whole group can end the command before our own copy is read.
    """
    async with background() as nursery:
        yield ChildCommand(nursery)


def _sent_by_the_terminal(number: int) -> bool:
    """Whether the command has this signal already. The terminal is asked, since our input may be a pipe."""
    if signal.Signals(number).name not in _ON_THE_KEYBOARD:
        return False
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
