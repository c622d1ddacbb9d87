"""Checks: code that says whether a candidate is right, before any judge is paid."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import one_per_run
from turnward.actors.selector.answers import final_answer
from turnward.actors.turn.model_turn import Timeline
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.settings import Route, Settings, VerifySettings
from turnward.protocol.tenancy import OPERATOR, Grant
from turnward.runtime.processes.tree import run_tree
from turnward.runtime.settings.secrets import without_ours

AT_ONCE = 16
FAULT_CHARS = 2_000
_places = one_per_run("checks", lambda: FairLimiter(AT_ONCE))


Finder = Callable[[str], Awaitable[str | None]]
"""Gives a candidate's final answer."""


class Check(NamedTuple):
    """A named test of a candidate's text."""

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
    answer_in: Finder | None
    tenant: str | None = None
    placeholders: bool = False
    """See `Entrant.placeholder`."""

    async def examine(self, text: str, timeline: Timeline, whole: bool = True) -> Entrant:
        """Run the checks, and find the final answer. A text that was cut short is not checked."""
        answer = await self.answer_in(text) if self.answer_in else None
        entrant = Entrant(body=ByRef(text), whole=whole, answer=answer, placeholder=self.placeholders)
        checks = self.checks if whole else ()  # Half a program is not run.
        for check in checks:
            with timeline.during("check", check.name) as checking:
                fault = await self._fault(check, text)
                checking.span.facts["passed"] = fault is None
            entrant.passed = fault is None
            if fault is not None:
                entrant.fault = encodable(f"The check `{check.name}` failed: {fault[-FAULT_CHARS:].strip()}")
                break
        entrant.vouched_for = bool(entrant.passed) and any(check.vouches for check in self.checks)
        return entrant

    async def _fault(self, check: Check, text: str) -> str | None:
        async with _places().place_for(self.tenant):
            with trio.move_on_after(self.timeout_ms / 1000):
                return await check.fault_in(text)
        return f"it took over {self.timeout_ms} ms (check_timeout_ms)."


@dataclass(frozen=True)
class Examiners:
    """Makes a turn's examiners. Every check that is asked for by name passes here."""

    settings: Settings
    """The runtime's own, since a turn's may lack keys that a check must still not see."""
    grant: Grant = OPERATOR
    route: Route | None = None
    own_checks: Sequence[Check] = ()
    own_finder: Finder | None = None

    def of_answers(self, options: VerifySettings) -> Examiner:
        """The examiner of what a model writes. The operator's default checks run on that for everyone."""
        self.grant.require_checks(name for name in options.checks if name not in self.settings.verify.checks)
        return self._examiner(options)

    def of_given_texts(self, options: VerifySettings) -> Examiner:
        """The examiner of candidates that the caller supplies, which even a default check would run."""
        self.grant.require_checks(options.checks)
        return self._examiner(options)

    def named(self, name: str, variables: Mapping[str, str] | None = None) -> Check:
        """The check of that name. Only the operator's settings hold commands."""
        if name not in self.settings.checks:
            known = ", ".join(self.settings.checks) or "none"
            message = f"There is no check {name!r}. The operator names them under `checks`: {known}."
            raise TurnwardError("bad_setting", message)
        environment = {**self._environment(), **(variables or {})}
        return Check(name, partial(_command_fault, self.settings.checks[name], environment))

    def _examiner(self, options: VerifySettings) -> Examiner:
        async def find(text: str) -> str | None:
            return final_answer(text, options.answer_after)

        checks = [*self.own_checks, *map(self.named, options.checks)]
        finder = (self.own_finder or find) if options.strategy == "vote" else None
        return Examiner(checks, self.settings.check_timeout_ms, finder, self.grant.tenant)

    def _environment(self) -> dict[str, str]:
        allowed = self.grant.variables_for_checks(os.environ, self.settings.check_variables)
        return without_ours(allowed, self.settings, self.route or Route())


class DryExaminers(Examiners):
    """A dry run has only placeholders, which no check is shown and of which no two agree."""

    def _examiner(self, options: VerifySettings) -> Examiner:
        async def whole_text(text: str) -> str:
            return text

        real = super()._examiner(options)
        finder = whole_text if real.answer_in else None
        return Examiner([], real.timeout_ms, finder, placeholders=bool(real.checks or options.bar))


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
