"""Scores an agent's steps beside it, and ends a turn that is getting nowhere."""

from collections.abc import Iterable

import trio

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Assess, Assessment
from turnward.protocol.codec import ByRef
from turnward.protocol.conversation import Entry, transcript
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Progress
from turnward.runtime.flows.verification import Verification


class StopLoss:
    """Has the Tracker score an agent's steps beside it, and ends the turn when the Tracker gives up.

    A sub-agent's stop-loss stops only that sub-agent.
    """

    def __init__(self, verification: Verification, turn: ModelTurn, problem: str) -> None:
        self._verification = verification
        self._turn = turn
        self._problem = problem
        self._steps: list[str] = []
        self._scores: list[float | None] = []
        self._watcher = trio.lowlevel.ParkingLot()

    def add(self, step: list[Entry]) -> None:
        self._steps.append(transcript(step))
        self._watcher.unpark()

    def abandon(self) -> None:
        """The agent has answered, and nobody waits for a score that can no longer change anything."""
        self._no_score(self._unscored(), Failure("settled", "The turn ended before this step was scored."))

    async def watch(self) -> None:
        while True:
            while len(self._scores) == len(self._steps):
                await self._watcher.park()
            due = list(self._unscored())  # Several, if the agent is faster.
            try:
                assessment = await self._assess(due)
            except TurnwardError as error:
                self._no_score(due, error.failure.brief())
                self._scores += [None] * len(due)
                continue
            self._scores += assessment.curve.scores
            if assessment.give_up:
                self._turn.stop(Stop.of(assessment.give_up))
                return

    def _unscored(self) -> range:
        return range(len(self._scores) + 1, len(self._steps) + 1)

    async def _assess(self, due: list[int]) -> Assessment:
        call = Assess(
            case=ByRef(self._verification.case(self._problem)),
            steps=ByRef(self._steps),
            checkpoints=due,
            earlier=self._scores,
            settings=self._verification.settings.track,
            candidate=self._turn.context.candidate,
        )
        return await self._verification.tracker.ask(call, self._turn)

    def _no_score(self, steps: Iterable[int], why: Failure) -> None:
        candidate = self._turn.context.candidate
        for step in steps:
            self._turn.emit(
                Progress(step=step, score=None, advice="continue", candidate=candidate, error=why)
            )
