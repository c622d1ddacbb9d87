"""What all the attempts of one run share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio

from turnward.protocol.runs import CheckResult
from turnward.protocol.settings import Settings
from turnward.runtime.copies.protection import Glob
from turnward.runtime.copies.snapshot import TreeSnapshot
from turnward.runtime.copies.work_copy import WorkCopy
from turnward.runtime.core.services import Turns
from turnward.runtime.flows.live_run import LiveRun, RunPart
from turnward.runtime.runs.agents import Sighting
from turnward.runtime.runs.attempts.order import AttemptsOrder
from turnward.runtime.runs.attempts.streams import SharedInput
from turnward.runtime.runs.checks import run_check
from turnward.runtime.runs.destinations import Destinations
from turnward.runtime.runs.recorder import Recorder
from turnward.runtime.runs.run import RunOrder


@dataclass(frozen=True)
class AgentCommand:
    """A command as its door has it, with the means to bring its requests through us."""

    words: Sequence[str]
    agent: Sighting | None
    open_proxy: Callable[[RunPart, Path | None], AbstractAsyncContextManager[Destinations]]
    """It keeps its files in the given folder, or else in a temporary one."""


@dataclass
class TrialOfChecks:
    """The checks' run on the unchanged files, as an attempt sees it."""

    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    has_ended: trio.Event = field(default_factory=trio.Event)


@dataclass(frozen=True, kw_only=True)
class AttemptContext:
    """The orders, the copies, and the run that attempts are part of."""

    command: AgentCommand
    order: RunOrder
    attempts: AttemptsOrder
    settings: Settings
    snapshot: TreeSnapshot
    protected: Sequence[Glob]
    input: SharedInput
    live: LiveRun
    turns: Turns
    recorder: Recorder
    on_a_start: Callable[[], None]
    say: Callable[[str], None]
    announced: Sequence[str]
    """What the user has been told of where the command's requests go."""
    trial: TrialOfChecks = field(default_factory=TrialOfChecks)

    @property
    def at_once(self) -> int:
        return self.attempts.at_once(has_checks=bool(self.order.checks))

    def remark(self, warning: str) -> None:
        """One that the user may want to act on at once."""
        self.recorder.warn(warning)
        self.say(self.recorder.safe(warning))

    async def set_up(self, copy: WorkCopy, variables: Mapping[str, str], results: list[CheckResult]) -> bool:
        """False if a command of `--setup` fails, and then the later ones are not run."""

        def note(result: CheckResult) -> None:
            self.recorder.note_the_keys_in(copy.root, copy.folder)
            self.recorder.note_check(results, result)

        for command in self.attempts.setup:
            await run_check(command, None, note, copy.folder, variables)
            if not results[-1].passed:
                return False
        return True

    async def check(self, copy: WorkCopy, variables: Mapping[str, str], results: list[CheckResult]) -> bool:
        note = partial(self.recorder.note_check, results)
        for command in self.order.checks:
            await run_check(command, self.order.check_timeout_ms, note, copy.folder, variables)
        return all(result.passed for result in results)
