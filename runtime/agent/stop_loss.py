"""Scores an agent's steps beside it, and ends a turn that is getting nowhere."""

import trio

from turnward.actors.tracker import stalled
from turnward.protocol.calls import Assess
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Progress
from turnward.runtime.job import Job


class StopLoss:
    def __init__(self, job: Job, problem: str) -> None:
        self._job, self._problem = job, problem
        self._steps: list[str] = []
        self._watcher = trio.lowlevel.ParkingLot()

    def add(self, step: str) -> None:
        self._steps.append(step)
        self._watcher.unpark()

    async def watch(self) -> None:
        job, settings = self._job, self._job.settings.track
        scores: list[float | None] = []
        while True:
            while len(scores) == len(self._steps):
                await self._watcher.park()
            due = list(range(len(scores) + 1, len(self._steps) + 1))  # Several, if the agent is faster.
            try:
                call = Assess(job.case(self._problem, None, ""), self._steps, due, scores, settings)
                scores += (await job.crew.tracker.ask(call, job.turn)).scores
            except TurnwardError as error:
                for step in due:
                    job.turn.emit(
                        Progress(step=step, score=None, advice="continue", error=error.failure.brief())
                    )
                    scores.append(None)
            if stalled(scores, settings):
                why = f"Progress stayed under {settings.low:g} for {settings.patience} checkpoints."
                return job.turn.stop(Stop("no_progress", Failure("no_progress", why)))
