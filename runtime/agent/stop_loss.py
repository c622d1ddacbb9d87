"""Scores an agent's steps beside it, and ends a turn that is getting nowhere."""

from collections.abc import Iterable

import trio

from turnward.actors.tracker import stalled
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Assess
from turnward.protocol.conversation import Entry, transcript
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Progress
from turnward.protocol.settings import TrackSettings
from turnward.runtime.flows.verification import Verification


class StopLoss:
    """A sub-agent's stops only that sub-agent."""

    def __init__(self, verification: Verification, turn: ModelTurn, problem: str) -> None:
        self._verification, self._turn, self._problem = verification, turn, problem
        self._steps: list[str] = []
        self._scores: list[float | None] = []
        self._watcher = trio.lowlevel.ParkingLot()

    def add(self, step: list[Entry]) -> None:
        self._steps.append(transcript(step))
        self._watcher.unpark()

    def abandon(self) -> None:
        """The agent has answered, and nobody waits for a score that can no longer change anything."""
        unscored = range(len(self._scores) + 1, len(self._steps) + 1)
        self._no_score(unscored, Failure("settled", "The turn ended before this step was scored."))

    async def watch(self) -> None:
        settings = self._verification.settings.track
        while not stalled(self._scores, settings):
            while len(self._scores) == len(self._steps):
                await self._watcher.park()
            due = range(len(self._scores) + 1, len(self._steps) + 1)  # Several, if the agent is faster.
            self._scores += await self._assess(list(due), settings)
        why = f"Progress stayed under {settings.low:g} for {settings.patience} checkpoints."
        self._turn.stop(Stop.of(Failure("no_progress", why)))

    async def _assess(self, due: list[int], settings: TrackSettings) -> list[float | None]:
        turn, candidate = self._turn, self._turn.context.candidate
        try:
            case = ByRef(self._verification.case(self._problem))
            call = Assess(case, ByRef(self._steps), due, self._scores, settings, candidate=candidate)
            return (await self._verification.tracker.ask(call, turn)).scores
        except TurnwardError as error:
            self._no_score(due, error.failure.brief())
            return [None] * len(due)

    def _no_score(self, steps: Iterable[int], why: Failure) -> None:
        candidate = self._turn.context.candidate
        for step in steps:
            self._turn.emit(
                Progress(step=step, score=None, advice="continue", candidate=candidate, error=why)
            )
