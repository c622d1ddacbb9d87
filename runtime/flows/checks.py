"""Checks: code that says whether a candidate is right, before any judge is paid."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import one_per_run
from turnward.actors.turn.model_turn import Timeline
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.settings import CheckSettings, Route, Settings, VerifySettings
from turnward.protocol.tenancy import OPERATOR, Grant
from turnward.runtime.flows.command_checks import FAULT_CHARS, CommandCheck
from turnward.runtime.flows.finders import AnswerFunction, Finder, MathFinder, PlaceholderFinder
from turnward.runtime.flows.launch_faults import cannot_fail
from turnward.runtime.flows.math_processes import MathVerify
from turnward.runtime.processes.turn_taking import alone_in_the_folder, queue_for
from turnward.runtime.settings.secrets import without_ours

log = logging.getLogger("turnward")

AT_ONCE = 16
_OF_A_TIMEOUT = "(check_timeout_ms)."
_places = one_per_run("checks", lambda: FairLimiter(AT_ONCE))


class Check(NamedTuple):
    """A named test of a candidate's text."""

    name: str
    fault_in: Callable[[str], Awaitable[str | None]]
    """None if the text passes. It raises `check_cannot_run` if it could not tell."""
    vouches: bool = True
    """False if it looks only at the shape, or cannot fail."""
    plain_command: str | None = None
    """Its command, if that runs in the working folder."""


@dataclass(frozen=True)
class Examiner:
    """Makes an entrant of each finished text of one pool."""

    checks: Sequence[Check]
    timeout_ms: int
    finder: Finder | None
    tenant: str | None = None
    placeholders: bool = False
    """See `Entrant.placeholder`."""

    async def examine(self, text: str, timeline: Timeline, whole: bool = True) -> Entrant:
        """Find the final answer, and run the checks. A text that was cut short is not checked."""
        entrant = Entrant(body=ByRef(text), whole=whole, placeholder=self.placeholders)
        if self.finder:
            entrant.answer = await self.finder.find(text)
            entrant.doubt = self.finder.doubt
        if not (whole and self.checks):  # Half a program is not run.
            return entrant
        try:
            entrant.fault = await self._first_fault(text, timeline)
        except TurnwardError as error:
            if error.code != "check_cannot_run":
                raise
            entrant.unchecked = error.failure.brief()
        else:
            entrant.passed = not entrant.fault
            entrant.vouched_for = entrant.passed and any(check.vouches for check in self.checks)
        return entrant

    async def _first_fault(self, text: str, timeline: Timeline) -> str:
        async with AsyncExitStack() as stack:
            first_in_the_folder = next((check for check in self.checks if check.plain_command), None)
            for check in self.checks:
                if check is first_in_the_folder:  # It is kept to the end: one may write what the next tests.
                    await stack.enter_async_context(self._working_folder())
                with timeline.during("check", check.name) as checking:
                    fault = await self._fault(check, text)
                    checking.span.facts["passed"] = fault is None
                if fault is not None:
                    return encodable(f"The check `{check.name}` failed: {fault[-FAULT_CHARS:].strip()}")
        return ""

    @asynccontextmanager
    async def _working_folder(self) -> AsyncIterator[None]:
        """A caller's plain commands take turns. Another tenant or process waits only for the same command."""
        commands = {check.plain_command for check in self.checks if check.plain_command}
        async with queue_for(("tenant", self.tenant)), AsyncExitStack() as stack:
            for command in sorted(commands):  # In one order, so that no two wait for each other.
                await stack.enter_async_context(alone_in_the_folder(command))
            yield

    async def _fault(self, check: Check, text: str) -> str | None:
        async with _places().place_for(self.tenant):
            with trio.move_on_after(self.timeout_ms / 1000):
                return await check.fault_in(text)
        return f"it took over {self.timeout_ms} ms {_OF_A_TIMEOUT}"


@dataclass(frozen=True)
class Examiners:
    """Makes a turn's examiners. Every check that is asked for by name passes here."""

    settings: Settings
    """The runtime's own, since a turn's may lack keys that a check must still not see."""
    math: MathVerify
    grant: Grant = OPERATOR
    route: Route | None = None
    own_checks: Sequence[Check] = ()
    own_finder: AnswerFunction | None = None
    row: bytes | None = None
    """The row of a batch that the turn answers."""

    def of_answers(self, options: VerifySettings) -> Examiner:
        """The examiner of what a model writes. The operator's default checks run on that for everyone."""
        self.grant.require_checks(name for name in options.checks if name not in self.settings.verify.checks)
        return self._examiner(options)

    def of_given_texts(self, options: VerifySettings) -> Examiner:
        """The examiner of candidates that the caller supplies, which even a default check would run."""
        self.grant.require_checks(options.checks)
        return self._examiner(options)

    def _examiner(self, options: VerifySettings) -> Examiner:
        checks = [*self.own_checks, *map(self._named, options.checks)]
        finder = self._finder(options) if options.strategy == "vote" else None
        return Examiner(checks, self.settings.check_timeout_ms, finder, self.grant.tenant)

    def _finder(self, options: VerifySettings) -> Finder:
        timeout_ms = self.settings.check_timeout_ms
        if options.answer == "math":
            return MathFinder(options, self.own_finder, timeout_ms, self.math, self.grant.tenant)
        return Finder(options, self.own_finder, timeout_ms, self.grant.tenant)

    def _named(self, name: str) -> Check:
        """The check of that name. Only the operator's settings hold commands."""
        declared = check_named(name, self.settings)
        has_own_folder = isinstance(declared, CheckSettings)
        table = as_a_table(declared)
        environment = self._environment()
        # Python takes a file of the same size and second for the one that it has compiled.
        # A tenant's check gets no variable that it does not need.
        if not has_own_folder and (not self.grant.tenant or "py" in table.command):
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        if hider := cannot_fail(table.command):
            _warn_of_a_pipe(name, hider)
        command = CommandCheck(name, table, has_own_folder, environment, self.row)
        plain_command = None if has_own_folder else table.command
        return Check(name, command.fault_in, vouches=not hider, plain_command=plain_command)

    def _environment(self) -> dict[str, str]:
        allowed = self.grant.variables_for_checks(os.environ, self.settings.check_variables)
        return without_ours(allowed, self.settings, self.route or Route())


@lru_cache(maxsize=64)
def _warn_of_a_pipe(name: str, last: str) -> None:
    """Once for each check, and not for each turn."""
    log.warning("the check `%s` ends in `| %s`, which hides a failure, so it verifies nothing", name, last)


def as_a_table(check: str | CheckSettings) -> CheckSettings:
    return CheckSettings(command=check) if isinstance(check, str) else check


def tells_of_a_timeout(fault: str) -> bool:
    return _OF_A_TIMEOUT in fault


def check_named(name: str, settings: Settings) -> str | CheckSettings:
    if name not in settings.checks:
        known = ", ".join(settings.checks) or "none"
        message = f"There is no check {name!r}. The operator names them under `checks`: {known}."
        raise TurnwardError("bad_setting", message)
    return settings.checks[name]


class DryExaminers(Examiners):
    """A dry run has only placeholders, which no check is shown and of which no two agree."""

    def _examiner(self, options: VerifySettings) -> Examiner:
        real = super()._examiner(options)
        finder = PlaceholderFinder(options, None, real.timeout_ms, None) if real.finder else None
        return Examiner([], real.timeout_ms, finder, placeholders=bool(real.checks or options.bar))
