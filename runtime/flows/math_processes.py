"""Asks Math-Verify, in processes that a stop or a timeout kills. Its work on an answer has no bound."""

import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.protocol.errors import TurnwardError
from turnward.runtime.processes.tree import ProcessTree, open_tree

AT_ONCE = 2
START_SECONDS = 60.0
MOST_SECONDS = 5.0
"""For reading one answer, or comparing two."""
IDLE_SECONDS = 5.0
"""A process takes a second to start, so it waits this long for the next answer."""
_CHILD = str(Path(__file__).with_name("math_child.py"))


class TooHard(Exception):
    """Math-Verify ran out of time or memory."""


class _Process:
    def __init__(self, tree: ProcessTree) -> None:
        self.tree = tree
        self.life = trio.CancelScope()

    async def reply(self) -> str | bool | None:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := await self.tree.stdout.receive_some()):
                raise trio.BrokenResourceError
            line += more
        reply: str | bool | None = msgspec.json.decode(line)
        return reply


class MathVerify:
    """A runtime's processes of Math-Verify. Each has one caller at a time, and none of our variables."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._places = FairLimiter(AT_ONCE, spare=AT_ONCE)
        self._idle: list[_Process] = []

    def require_installed(self) -> None:
        if not importlib.util.find_spec("math_verify"):
            raise TurnwardError("missing_extra", "`answer = math` needs turnward's extra `math`.")

    async def read(self, text: str, tenant: str | None) -> str | None:
        """The mathematics that it finds in a text."""
        found = await self._ask([text], tenant)
        return found if isinstance(found, str) else None

    async def gives(self, expected: str, text: str, tenant: str | None) -> bool:
        """Whether `text` gives the answer of `expected`."""
        return bool(await self._ask([expected, text], tenant))

    async def _ask(self, texts: list[str], tenant: str | None) -> str | bool | None:
        async with self._places.place_for(tenant):
            process = self._take_an_idle_one() or await self._nursery.start(self._keep_a_process)
            try:
                with trio.fail_after(MOST_SECONDS):
                    await process.tree.stdin.send_all(msgspec.json.encode(texts) + b"\n")
                    reply = await process.reply()
            except BaseException as error:
                await process.tree.end()
                process.life.cancel()
                if isinstance(error, trio.TooSlowError | trio.BrokenResourceError):
                    raise TooHard from None
                raise
            process.life.relative_deadline = IDLE_SECONDS
            self._idle.append(process)
            return reply

    def _take_an_idle_one(self) -> _Process | None:
        self._idle = [process for process in self._idle if not process.life.cancel_called]
        if not self._idle:
            return None
        process = self._idle.pop()
        process.life.deadline = math.inf
        return process

    async def _keep_a_process(self, task_status: trio.TaskStatus[_Process]) -> None:
        """Until it has started, it belongs to its caller, and so stops with that turn."""
        command = [sys.executable, "-P", _CHILD]
        async with open_tree(command, environment=_python_variables(), stderr=subprocess.DEVNULL) as tree:
            process = _Process(tree)
            try:
                with trio.fail_after(START_SECONDS):
                    await process.reply()
            except (trio.TooSlowError, trio.BrokenResourceError):
                raise TurnwardError(
                    "missing_extra", "Math-Verify did not start. Install the extra `math` again."
                ) from None
            with process.life:
                task_status.started(process)
                await trio.sleep_forever()


def _python_variables() -> dict[str, str]:
    """What it needs to find its packages."""
    return {
        name: value for name, value in os.environ.items() if name in ("PYTHONPATH", "HOME", "LD_LIBRARY_PATH")
    }
