"""Scores an agent's steps beside it, and ends a turn that is getting nowhere."""

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background
from turnward.actors.model_turn import ModelTurn
from turnward.actors.tracker import stalled
from turnward.protocol.calls import Assess
from turnward.protocol.chat import Completion, Message, transcript
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Progress
from turnward.runtime.agent.loop import Agent
from turnward.runtime.job import Job


async def tracked(
    agent: Agent, turn: ModelTurn, messages: list[Message], *, draft: bool = False
) -> Completion:
    """Run the agent, with a stop-loss if one is asked for. A sub-agent's stops only that sub-agent."""
    if not (agent.job.settings.track.enabled and agent.toolbox.tools):
        return await agent.run(turn, messages, draft=draft)
    stop_loss = _StopLoss(agent.job, turn, transcript(messages))
    async with background() as nursery:
        nursery.start_soon(stop_loss.watch)
        return await agent.run(turn, messages, draft=draft, on_step=stop_loss.add)


class _StopLoss:
    def __init__(self, job: Job, turn: ModelTurn, problem: str) -> None:
        self._job, self._turn, self._problem = job, turn, problem
        self._candidate = turn.candidate
        self._steps: list[str] = []
        self._watcher = trio.lowlevel.ParkingLot()

    def add(self, step: str) -> None:
        self._steps.append(step)
        self._watcher.unpark()

    async def watch(self) -> None:
        job, turn, settings = self._job, self._turn, self._job.settings.track
        scores: list[float | None] = []
        while True:
            while len(scores) == len(self._steps):
                await self._watcher.park()
            due = list(range(len(scores) + 1, len(self._steps) + 1))  # Several, if the agent is faster.
            try:
                call = Assess(
                    job.case(self._problem, None, ""),
                    self._steps,
                    due,
                    scores,
                    settings,
                    candidate=self._candidate,
                )
                scores += (await job.crew.tracker.ask(call, turn)).scores
            except TurnwardError as error:
                failed = Progress(step=0, score=None, advice="continue", error=error.failure.brief())
                for step in due:
                    turn.emit(replace(failed, step=step, candidate=self._candidate))
                    scores.append(None)
            if stalled(scores, settings):
                why = f"Progress stayed under {settings.low:g} for {settings.patience} checkpoints."
                return turn.stop(Stop("no_progress", Failure("no_progress", why)))
