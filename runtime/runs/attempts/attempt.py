"""One attempt, from its copy to its checks. It is a candidate, and runs in a candidate's turn."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import trio

from turnward.actors.grader.digest import digest_of
from turnward.actors.kernel.turn import CANCELLED
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.runs import AttemptRecord, AttemptState
from turnward.protocol.variables import ATTEMPT_VARIABLE, FEEDBACK_VARIABLE
from turnward.runtime.copies.work_copy import WorkCopy
from turnward.runtime.processes.command import RunningCommand, Streams, open_in_background
from turnward.runtime.runs.attempts.context import AttemptContext
from turnward.runtime.runs.attempts.endings import ending_of_attempt
from turnward.runtime.runs.attempts.output import KeptOutput
from turnward.runtime.runs.attempts.part import AttemptPart
from turnward.runtime.runs.attempts.prompts import with_its_ending
from turnward.runtime.runs.attempts.steps import StepLog
from turnward.runtime.runs.attempts.streams import open_streams
from turnward.runtime.runs.destinations import Destinations, Launch
from turnward.runtime.runs.outcome import COMMAND_ENDED, Ending, cannot_start
from turnward.runtime.settings.sources import dotenv_as_written

KEEPING_SECONDS = 120.0
"""To write its patch, which is done even after a stop."""
MOST_NAMED = 50
_GOES_ELSEWHERE = (
    "In its copy, the command's requests would not go where was said, so it was not run. Have --setup copy "
    "the file of its settings that git ignores."
)


class RunAttempt:
    """However it ends, its record is complete, and its patch and output are kept."""

    def __init__(self, context: AttemptContext, index: int, turn: ModelTurn, briefing: str) -> None:
        self.turn = turn
        self.record = AttemptRecord(started=time.time())
        self.diff = ""
        """Only if a verifier or a later attempt may be shown it."""
        self.could_not_start: Ending | None = None
        self._context = context
        self._index = index
        self._briefing = briefing
        self._folder = context.recorder.folder / "attempts" / str(index)
        self.output = KeptOutput(self._folder, self.record, context.recorder.safe, self._warn)
        self._steps = StepLog(context.recorder.safe) if context.attempts.judge else None
        self._part = AttemptPart(context.live, turn, index, self.record, briefing, self._steps)
        self._command: RunningCommand | None = None

    async def make(self, place: Path) -> Entrant:
        try:
            await self.turn.run(partial(self._work, place))
        finally:
            entrant = self._conclude(self.turn.stopped or CANCELLED)
        return entrant

    def send_signal(self, number: int) -> None:
        if self._command and self._command.status is None:
            self._command.send_signal(number)

    async def _work(self, place: Path) -> None:
        context = self._context
        copy = await context.snapshot.copy_to(place)
        variables = self._variables_for(copy)
        if context.attempts.setup:
            self._move_to("setting up")
            if not await context.set_up(copy, variables, self.record.setup):
                raise TurnwardError("bad_setting", "Its --setup failed, so the command was not run.")
            await copy.begin_here(context.protected)
        self._move_to("running")
        try:
            await self._run_the_command(copy, variables, place)
        finally:
            await self._keep_the_change(copy)
        if context.order.checks and not self.turn.stopped:
            self._move_to("checking")
            if context.at_once == 1:  # Then the checks may need a port or a database to themselves.
                context.trial.scope.cancel()
                await context.trial.has_ended.wait()
            self.record.passed = await context.check(copy, variables, self.record.checks)

    def _variables_for(self, copy: WorkCopy) -> dict[str, str]:
        variables = {**copy.variables, ATTEMPT_VARIABLE: str(self._index)}
        variables.pop(FEEDBACK_VARIABLE, None)  # That of a run which this one is inside.
        if self._briefing:
            variables[FEEDBACK_VARIABLE] = self._briefing.replace("\0", "")
        return variables

    async def _run_the_command(self, copy: WorkCopy, variables: Mapping[str, str], place: Path) -> None:
        context = self._context
        async with (
            context.command.open_proxy(self._part, place) as destinations,
            self.output.kept_current(),
            open_streams(context.input, self.output.stdout, self.output.stderr) as streams,
        ):
            launch = self._launch_in(copy, variables, destinations)
            stop = await self._part.work.run(partial(self._attend, launch, streams))
        if stop is not COMMAND_ENDED:
            self.turn.stop(stop)

    def _launch_in(self, copy: WorkCopy, variables: Mapping[str, str], destinations: Destinations) -> Launch:
        context = self._context
        command = context.command
        dotenv = dotenv_as_written() | dotenv_as_written(copy.folder)
        launch = destinations.launch(command.words, command.agent, variables, dotenv, copy.folder)
        if not set(context.announced) <= set(launch.remarks):
            raise TurnwardError("bad_setting", _GOES_ELSEWHERE)
        for remark in launch.remarks:
            if remark not in context.announced:
                context.remark(remark)
        return launch

    async def _attend(self, launch: Launch, streams: Streams) -> None:
        grace = self._context.settings.limits.grace_ms / 1000
        running = open_in_background(launch.command, launch.environment, grace, launch.folder, streams)
        try:
            async with running as self._command:
                self._context.on_a_start()
                await self._command.wait()
                self._part.work.stop(COMMAND_ENDED)
        except OSError as error:
            self.could_not_start = cannot_start(self._context.recorder.record.program, error)
            raise TurnwardError("bad_message", self.could_not_start.reason) from None

    async def _keep_the_change(self, copy: WorkCopy) -> None:
        if not self._command:
            return
        self.record.command_status = self._command.status
        for warning in self._command.warnings():
            self._warn(warning)
        try:
            with trio.fail_after(KEEPING_SECONDS, shield=True):
                await self._context.turns.wait_for_those_of(self._part)
                await self._write_the_patch(copy)
        except (TurnwardError, OSError, trio.TooSlowError) as error:
            why = str(error) or f"It took over {KEEPING_SECONDS:g} s."
            self._warn(f"Its change could not be kept. {why}")
            self.turn.stop(Stop.of(Failure("cannot_copy", "Its change could not be kept.")))

    async def _write_the_patch(self, copy: WorkCopy) -> None:
        context = self._context
        patch = self._folder / "change.patch"
        record = self.record
        safe = context.recorder.safe

        def named(paths: list[str]) -> list[str]:
            return [*map(safe, paths[:MOST_NAMED])]

        change = await copy.end_here(context.protected)
        await change.difference.write(patch)
        record.patch = str(patch)
        record.diffstat = safe(await change.difference.diffstat())
        record.restored = named(change.restored)
        record.left_out = named(change.left_out)
        record.stashed = named(change.uncommitted.stashed)
        record.undone = named(change.uncommitted.undone)
        if context.attempts.judge or context.attempts.refine:
            self.diff = safe(await change.difference.as_text())

    def _conclude(self, stop: Stop) -> Entrant:
        context = self._context
        record = self.record
        outcome, reason, fault = ending_of_attempt(record, stop, strict=context.order.strict)
        record.outcome = outcome
        record.reason = context.recorder.safe(reason)
        record.ended = time.time()
        self._move_to("over")
        if stop.outcome != "completed":
            entrant = Entrant(stop=Stop(stop.outcome, stop.error and stop.error.brief()), fault=fault)
        else:
            text = "" if fault else self._for_the_verifier()
            entrant = Entrant(
                body=ByRef(text), passed=not fault, vouched_for=bool(record.passed), fault=fault
            )
        if not entrant.sound:
            self.output.let_go()
        return entrant

    def _for_the_verifier(self) -> str:
        if not self._steps:
            return ""
        context = self._context
        run = self._steps.as_text()
        given = context.recorder.safe(context.input.so_far.decode(errors="replace"))
        run = run._replace(task=run.task or given.strip(), diff=self.diff)
        run = with_its_ending(run, self.record, self.output.stdout.text(context.recorder.safe))
        digest = digest_of(run, context.settings.verifier.run_chars)
        self.record.shortened = digest.is_shortened
        return digest.text

    def _move_to(self, state: AttemptState) -> None:
        self.record.state = state
        self._context.recorder.note_a_change()

    def _warn(self, warning: str) -> None:
        self._context.recorder.warn(f"Attempt {self._index}: {warning}")
