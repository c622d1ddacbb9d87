"""Checks: code that says whether a candidate is right, before any judge is paid."""

import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import trio

from turnward.actors.kernel.tasks import limiter_per_run
from turnward.actors.turn.timeline import Timeline
from turnward.protocol.calls import Entrant
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings

AT_ONCE = 16
FAULT_CHARS = 2_000
_places = limiter_per_run("checks", AT_ONCE)


class Check(NamedTuple):
    name: str
    fault_in: Callable[[str], Awaitable[str | None]]
    """None if the text passes."""
    vouches: bool = True
    """False if it looks only at the shape."""


@dataclass(frozen=True)
class Examiner:
    """Makes an entrant of a finished text."""

    checks: Sequence[Check]
    timeout_ms: int
    answer_in: Callable[[str], Awaitable[str | None]] | None

    async def examine(self, text: str, timeline: Timeline, whole: bool = True) -> Entrant:
        """One that was cut short is not checked: half a program is not run."""
        entrant = Entrant(
            text=text, whole=whole, answer=await self.answer_in(text) if self.answer_in else None
        )
        for check in self.checks if whole else ():
            with timeline.during("check", check.name) as checking:
                fault = await self._fault(check, text)
                checking.span.facts["passed"] = fault is None
            entrant.passed = fault is None
            if fault is not None:
                entrant.fault = f"The check `{check.name}` failed: {fault[-FAULT_CHARS:].strip()}"
                break
        entrant.vouched_for = bool(entrant.passed) and any(check.vouches for check in self.checks)
        return entrant

    async def _fault(self, check: Check, text: str) -> str | None:
        async with _places():
            with trio.move_on_after(self.timeout_ms / 1000):
                return await check.fault_in(text)
        return f"it took over {self.timeout_ms} ms (check_timeout_ms)."


def named_check(name: str, settings: Settings, variables: Mapping[str, str] | None = None) -> Check:
    """Only the operator's settings hold commands."""
    if name not in settings.checks:
        known = ", ".join(settings.checks) or "none"
        raise TurnwardError(
            "bad_setting", f"There is no check {name!r}. The operator names them under `checks`: {known}."
        )
    keys = {route.api_key for route in (settings, settings.verifier, *settings.routes.values())}
    environment = {
        variable: value
        for variable, value in os.environ.items()
        if value not in keys and not variable.startswith("TURNWARD_")
    }
    return Check(name, partial(_command_fault, settings.checks[name], {**environment, **(variables or {})}))


async def _command_fault(command: str, environment: Mapping[str, str], text: str) -> str | None:
    try:
        process = await trio.lowlevel.open_process(
            command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return f"it could not start: {error}"
    assert process.stdin and process.stdout
    said = bytearray()

    async def feed(pipe: trio.abc.SendStream) -> None:
        with suppress(trio.BrokenResourceError):  # It need not read its input.
            await pipe.send_all(text.encode())
        await pipe.aclose()

    async def listen(pipe: trio.abc.ReceiveStream) -> None:
        async for data in pipe:
            said.extend(data)
            del said[:-FAULT_CHARS]

    async with process.stdin, process.stdout, trio.open_nursery() as nursery:
        nursery.start_soon(feed, process.stdin)
        nursery.start_soon(listen, process.stdout)
        try:
            await process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # What it left running goes too.
            with trio.CancelScope(shield=True):
                await process.wait()
        nursery.cancel_scope.relative_deadline = 0.2  # To read what is still in the pipe.
    return (
        f"{said.decode(errors='replace')}\n(exit status {process.returncode})" if process.returncode else None
    )
