"""Runs one command, and sees to it that nothing which the command started is left.

This is a script, started by `tree.py` with the number of a socket and the command. It adopts the command's
orphans, so a new group or session hides nothing from it. When the command exits, or the socket closes, it
kills them all. The socket also closes when turnward is killed. It imports little, since each check waits
for it to start.

On the socket it writes the command's process id, and later its status. The command's variables come with
a prefix, so that they and those that Python needs to start are apart.
"""

import ctypes
import os
import select
import signal
import sys
import time

PR_SET_CHILD_SUBREAPER = 36
KILL_SECONDS = 3.0
"""After this it gives up on a process that it may not kill, such as one that has become another user."""
CANNOT_START = 127
LEFT_RUNNING = 75
"""Its own exit status, if it had to give up."""
PREFIX = "FOR_THE_COMMAND_"


class Warden:
    """The command, and whatever it has left to this process."""

    def __init__(self, command: list[str]) -> None:
        self.status: int | None = None
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        environment = {
            name.removeprefix(PREFIX): value for name, value in os.environ.items() if name.startswith(PREFIX)
        }
        self.pid = os.posix_spawn(command[0], command, environment, setsid=True, setsigdef=ignored_by_python)

    def wait(self, lifeline: int, signals: int) -> None:
        """Until the command exits, turnward lets go, or a signal says to stop."""
        poller = select.poll()
        poller.register(lifeline, select.POLLIN)
        poller.register(signals, select.POLLIN)
        while self.status is None:
            if lifeline in dict(poller.poll()) or set(os.read(signals, 64)) != {signal.SIGCHLD}:
                return
            self._reap()

    def kill_all(self) -> bool:
        """A generation at a time, since the children of the dead become ours. False if some are left."""
        _kill_group(self.pid)
        give_up_at = time.monotonic() + KILL_SECONDS
        while self._reap():
            if time.monotonic() > give_up_at:
                return False
            for group in _groups_of_children():
                _kill_group(group)
            time.sleep(0.001)
        return True

    def _reap(self) -> bool:
        """Whether any child is left."""
        while True:
            try:
                child, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not child:
                return True
            if child == self.pid:
                self.status = os.waitstatus_to_exitcode(status)


def _kill_group(group: int) -> None:
    """The command began a session of its own, so no group of its descendants holds anyone else."""
    try:
        os.killpg(group, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return


def _groups_of_children() -> set[int]:
    groups = set()
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if not name.isdigit():
            continue
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                _, parent, group = stat.read().rpartition(b")")[2].split()[:3]
        except (OSError, ValueError):  # It has just gone.
            continue
        if int(parent) == os.getpid():
            groups.add(int(group))
    return groups


def _signals_as_bytes() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)
    return reader


def _tell(lifeline: int, number: int) -> None:
    try:
        os.write(lifeline, b"%d " % number)
    except OSError:  # turnward has gone.
        return


def main(lifeline: int, command: list[str]) -> None:
    os.set_inheritable(lifeline, False)
    signals = _signals_as_bytes()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        warden = Warden(command)
    except OSError as error:
        print(f"{command[0]} could not start: {error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_START)
    try:
        _tell(lifeline, warden.pid)
        warden.wait(lifeline, signals)
    finally:
        none_left = warden.kill_all()
    if warden.status is not None:  # Not as our own exit status, which cannot tell of a signal.
        _tell(lifeline, warden.status)
    if not none_left:
        sys.exit(LEFT_RUNNING)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
