"""Checks: code that says whether a candidate is right, before any judge is paid."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import trio

from turnward.actors.kernel.tasks import limiter_per_run
from turnward.actors.turn.timeline import Timeline
from turnward.protocol.calls import Entrant
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.processes.tree import run_tree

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
        done = await run_tree(
            ["/bin/sh", "-c", command], text.encode(), last_bytes=FAULT_CHARS, environment=environment
        )
    except (OSError, ValueError) as error:
        return f"it could not start: {error}"
    if done.status == 0:
        return None
    return f"{done.output.decode(errors='replace')}\n(exit status {done.status})"
