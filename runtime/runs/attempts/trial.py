"""Tries the checks in a copy that no attempt touches. If they pass there, they prove nothing."""

from pathlib import Path

import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import CheckResult
from turnward.runtime.processes.warden import CANNOT_START
from turnward.runtime.runs.attempts.context import AttemptContext

HEAD_START_SECONDS = 10.0
"""Attempts wait no longer for it. A check that hangs on the very fault to be mended must not hold them up."""
NOT_COPIED = "Files that git ignores are in no copy, unless --setup makes them."
_ALREADY_PASSES = (
    "The check already passes before any attempt has run, so it cannot show that the task is done."
)
_UNFINISHED = "The check had not finished on the unchanged files, so it is not known that it failed before."


async def try_unchanged(context: AttemptContext, task_status: trio.TaskStatus[None]) -> None:
    trial = context.trial

    async def let_the_attempts_begin() -> None:
        with trio.move_on_after(HEAD_START_SECONDS):
            await trial.has_ended.wait()
        task_status.started()

    async with trio.open_nursery() as nursery, context.snapshot.place_for_a_copy() as place:
        nursery.start_soon(let_the_attempts_begin)
        with trial.scope:
            try:
                await _try_in(place, context)
            except TurnwardError as error:
                context.remark(f"The check could not be tried on the unchanged files. {error}")
            except trio.Cancelled:
                if not context.live.work.stopped:
                    context.recorder.warn(_UNFINISHED)
                raise
        trial.has_ended.set()


async def _try_in(place: Path, context: AttemptContext) -> None:
    copy = await context.snapshot.copy_to(place)
    if not await context.set_up(copy, copy.variables, []):
        raise TurnwardError("bad_setting", "--setup failed there.")
    results: list[CheckResult] = []
    if await context.check(copy, copy.variables, results):
        context.remark(_ALREADY_PASSES)
    for result in results:
        if result.exit_status == CANNOT_START:
            context.remark(f"The check `{result.command}` did not find a program. {NOT_COPIED}")
