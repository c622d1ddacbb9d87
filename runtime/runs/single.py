"""A run of one command, in our folder and our terminal: the command, and then its checks."""

import signal
from collections.abc import Mapping, Sequence
from functools import partial

import trio

from turnward.runtime.core.services import Admin, Turns
from turnward.runtime.processes import terminal
from turnward.runtime.processes.command import RunningCommand, open_in_foreground
from turnward.runtime.runs.checks import run_check
from turnward.runtime.runs.outcome import (
    COMMAND_ENDED,
    Ending,
    Facts,
    cannot_start,
    ending_of,
)
from turnward.runtime.runs.run import FOR_THE_COMMAND_ALONE, Run, RunOrder

_ON_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class SingleRun(Run):
    """Its door gives it a command whose requests come back, as turns of `live.own_part`."""

    def __init__(self, order: RunOrder, turns: Turns, admin: Admin) -> None:
        super().__init__(order, turns, admin)
        self._command: RunningCommand | None = None
        self._could_not_start: Ending | None = None
        self._interrupted_by: int | None = None
        """A signal that the command was left to deal with. It counts until the command asks for more."""

    async def carry_out(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        await self._see_through(partial(self._work_and_check, command, environment))

    def take_signal(self, number: int) -> None:
        """SIGTERM ends the run. What any other signal does is the command's choice, while there is one."""
        is_running = self._command is not None and self._command.status is None
        if is_running and number not in (signal.SIGTERM, *FOR_THE_COMMAND_ALONE):
            self._interrupted_by = number
            self.pass_on(number)
        else:
            super().take_signal(number)

    def pass_on(self, number: int) -> None:
        has_it_already = number in _ON_THE_KEYBOARD and terminal.is_ours()
        if self._command and not has_it_already:
            self._command.send_signal(number)

    def _note_a_start(self) -> None:
        self._interrupted_by = None
        super()._note_a_start()

    def _ending(self) -> Ending:
        return self._could_not_start or ending_of(self._facts())

    async def _work_and_check(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        await self.live.work.run(partial(self._attend, command, environment))
        with trio.CancelScope(shield=True):  # They are stopped, and their endings are bounded.
            await self._turns.wait_for_those_of(self.live.own_part)
        if self._could_not_start or not self._facts().is_for_checks_to_decide:
            return
        note = partial(self.recorder.note_check, self.record.checks)
        for check in self._order.checks:
            await run_check(check, self._order.check_timeout_ms, note)

    async def _attend(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            with terminal.restored_if(self._was_ended):
                async with open_in_foreground(command, environment, self._grace) as self._command:
                    self.has_started.set()
                    await self._command.wait()
                    self.live.work.stop(COMMAND_ENDED)
        except OSError as error:
            self._could_not_start = cannot_start(self.record.program, error)
        finally:
            self._note_the_processes()

    def _was_ended(self) -> bool:
        """By us, or by a signal. A wrapper gives that as a status."""
        status = self._command.status if self._command else None
        return self.live.work.stopped is not COMMAND_ENDED or (status or 0) > 128

    def _note_the_processes(self) -> None:
        if not (command := self._command):
            return
        self.record.command_status = command.status
        for warning in command.warnings():
            self.recorder.warn(warning)

    def _facts(self) -> Facts:
        return Facts(
            record=self.record,
            strict=self._order.strict,
            checks_wanted=len(self._order.checks),
            of_the_work=self.live.work.stopped or self.live.whole.stopped or COMMAND_ENDED,
            of_the_whole=self.live.whole.stopped,
            last_reply_stopped=self.live.own_part.is_stuck,
            signal=self._signal,
            killed_by=self._command.killed_by if self._command else None,
            interrupted_by=self._interrupted_by,
        )
