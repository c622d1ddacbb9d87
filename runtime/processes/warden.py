"""Runs one command, and sees to it that nothing which the command started is left.

This is a script. Its arguments are the number of a socket, one of `KINDS`, a grace in seconds, and the
command. It adopts the command's orphans, so a new group or session hides nothing from it. When the command
exits, or the socket closes, it ends them all. The socket also closes when turnward is killed. It imports
little, since each check waits for it to start.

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
LINGER_SECONDS = 0.25
"""What the command leaves may be about to end, as a `tee` of its output is."""
CANNOT_START = 127
LEFT_RUNNING = 75
"""Its own exit status, if it had to give up."""
PREFIX = "FOR_THE_COMMAND_"
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Warden:
    """A command in a session of its own, and whatever it has left to this process. They get no grace."""

    def __init__(self, lifeline: int, grace: float) -> None:
        self.pid = 0
        self._grace = grace
        self._status: int | None = None
        self._lifeline = lifeline
        self._signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        _listen_for([signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
        self.pid = os.posix_spawn(command[0], command, environment, setsid=True, setsigdef=_IGNORED_BY_PYTHON)

    def report(self, command: list[str], error: OSError) -> None:
        print(f"{command[0]} could not start: {error.strerror}", file=sys.stderr)

    def wait(self) -> None:
        """Until the command exits, turnward lets go, or a signal says to stop."""
        poller = select.poll()
        poller.register(self._lifeline, select.POLLIN)
        poller.register(self._signals, select.POLLIN)
        while self._status is None:
            if self._lifeline in dict(poller.poll()):
                goes_on = self._obey()
            else:
                goes_on = all(map(self._take_signal, set(os.read(self._signals, 64)) - {signal.SIGCHLD}))
            if not goes_on:
                return
            self._reap()

    def end_all(self) -> bool:
        """A generation at a time, since the children of the dead become ours. False if some are left."""
        self._kill_some()
        give_up_at = time.monotonic() + KILL_SECONDS
        while self._reap():
            if time.monotonic() > give_up_at:
                return False
            self._kill_the_next()
            time.sleep(0.001)
        return True

    def tell(self, number: int) -> None:
        try:
            os.write(self._lifeline, b"%d " % number)
        except OSError:  # turnward has gone.
            return

    def _obey(self) -> bool:
        return False

    def _take_signal(self, number: int) -> bool:
        return False

    def _kill_some(self) -> None:
        """The command began a session of its own, so no group of its descendants holds anyone else."""
        signal_each([-self.pid], signal.SIGKILL)

    def _kill_the_next(self) -> None:
        groups = {group for _, parent, group in _processes() if parent == os.getpid()}
        signal_each([-group for group in groups], signal.SIGKILL)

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
                self._status = os.waitstatus_to_exitcode(status)
                self.tell(self._status)  # Not as our own exit status, which cannot tell of a signal.


class ForegroundWarden(Warden):
    """A command in turnward's own group, with its terminal. Its processes get SIGTERM and a grace.

    Each byte from the socket is a signal for the command. In place of a process id it may write an error's
    number, negated. Last it writes how many processes outlived a command that ended by itself.
    """

    def __init__(self, lifeline: int, grace: float) -> None:
        super().__init__(lifeline, grace)
        self._turnward = os.getppid()

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        ignored = [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
        _listen_for([signal.SIGCHLD, *set(PASSED_ON).difference(ignored)])
        os.environ["PATH"] = environment.get("PATH", os.defpath)
        self.pid = os.posix_spawnp(command[0], command, environment, setsigdef=_IGNORED_BY_PYTHON)
        os.setsid()  # What kills the whole group must leave us to tidy up.
        _listen_for(ignored)  # As under nohup. The command had to inherit that first.

    def report(self, command: list[str], error: OSError) -> None:
        self.tell(-(error.errno or 1))

    def end_all(self) -> bool:
        ended_by_itself = self._status is not None
        if ended_by_itself:
            self._wait_for_all(LINGER_SECONDS)
        left = self._all()
        signal_each(left, signal.SIGTERM)
        signal_each(left, signal.SIGCONT)
        self._wait_for_all(self._grace)
        none_left = super().end_all()
        if ended_by_itself:
            self.tell(len(left))
        return none_left

    def _wait_for_all(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._reap() and time.monotonic() < until:
            time.sleep(0.01)

    def _all(self) -> list[int]:
        itself = [self.pid] if self._status is None else []  # Only Linux lists the others.
        return list(dict.fromkeys([*itself, *descendants_of(os.getpid())]))

    def _obey(self) -> bool:
        try:
            numbers = os.read(self._lifeline, 64)
        except OSError:
            return False
        for number in numbers:
            signal_each([self.pid], number)
        return bool(numbers)

    def _take_signal(self, number: int) -> bool:
        """The command takes us for turnward, since we are its parent."""
        if os.getppid() == self._turnward:
            signal_each([self._turnward], number)
        return True

    def _kill_some(self) -> None:
        signal_each(self._all(), signal.SIGKILL)

    def _kill_the_next(self) -> None:
        """To read all of /proc can take longer than a process that keeps forking lives."""
        try:
            with open(f"/proc/self/task/{os.getpid()}/children", "rb") as children:
                signal_each([*map(int, children.read().split())], signal.SIGKILL)
        except OSError:
            self._kill_some()


class BackgroundWarden(ForegroundWarden):
    """The same for a command in a session of its own. A signal that it sends its parent ends only itself."""

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        _listen_for([signal.SIGCHLD, *PASSED_ON])
        os.environ["PATH"] = environment.get("PATH", os.defpath)
        self.pid = os.posix_spawnp(
            command[0], command, environment, setsid=True, setsigdef=_IGNORED_BY_PYTHON
        )

    def _take_signal(self, number: int) -> bool:
        return False


KINDS = {"apart": Warden, "foreground": ForegroundWarden, "background": BackgroundWarden}


def signal_each(pids: list[int], number: int) -> None:
    """A negative id is a group's."""
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            continue


def descendants_of(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent, _ in _processes():
        children.setdefault(parent, []).append(pid)
    found = children.pop(ancestor, [])
    for pid in found:  # The list grows as it is read.
        found += children.pop(pid, [])
    return found


def _processes() -> list[tuple[int, int, int]]:
    """Each process's id, its parent's and its group's."""
    processes = []
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if not name.isdigit():
            continue
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                _, parent, group = stat.read().rpartition(b")")[2].split()[:3]
        except (OSError, ValueError):  # It has just gone.
            continue
        processes.append((int(name), int(parent), int(group)))
    return processes


def _listen_for(numbers: list[signal.Signals]) -> None:
    for number in numbers:
        signal.signal(number, lambda number, frame: None)


def main(lifeline: int, kind: str, grace: float, command: list[str]) -> None:
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    warden = KINDS[kind](lifeline, grace)
    environment = {
        name.removeprefix(PREFIX): value for name, value in os.environ.items() if name.startswith(PREFIX)
    }
    try:
        warden.start(command, environment)
    except OSError as error:
        warden.report(command, error)
        sys.exit(CANNOT_START)
    try:
        warden.tell(warden.pid)
        warden.wait()
    finally:
        none_left = warden.end_all()
    if not none_left:
        sys.exit(LEFT_RUNNING)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), sys.argv[4:])
