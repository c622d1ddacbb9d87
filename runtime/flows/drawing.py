"""Draws candidates for as long as the Selector wants more. They may be replies, or whole runs of an agent."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import trio

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Decision, Entrant
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.results import StopReason, Verdict
from turnward.runtime.flows.verification import Selection

SETTLED = Stop.of(Failure("settled", "The result was settled without it."))


class Drawing(ABC):
    """Each candidate is a child turn. A subclass says what one does."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._entrants = selection.entrants
        self._stopped: StopReason = "interrupted"
        self._turns: list[ModelTurn] = []
        self._arrival = trio.Event()

    @asynccontextmanager
    async def drawing(self) -> AsyncIterator[Self]:
        """Candidates run within this block. Those that are unfinished at its end are stopped."""
        async with trio.open_nursery() as self._candidates_tasks:
            yield self
            for turn in self._turns:
                turn.stop(SETTLED)

    async def draw(self, turn: ModelTurn) -> None:
        """Generate candidates, and have them graded as they arrive, until there are enough."""
        while not (decision := await self.grade(turn)).stopped:
            await self.generate(turn, decision.draw)

    async def grade(self, turn: ModelTurn) -> Decision:
        """Have the Selector look at those that have arrived. It is asked again if more arrive meanwhile."""
        while True:
            self._arrival = trio.Event()
            decision = await self._selection.consider(turn)
            if decision.stopped == "accepted" or not self._arrival.is_set():
                self._stopped = decision.stopped or "interrupted"
                return decision

    async def generate(self, turn: ModelTurn, count: int) -> None:
        """Start so many more, and wait until there is something new to grade."""
        for _ in range(count):
            index = len(self._turns)
            self._turns.append(self._enter(turn, index))
            self._entrants.append(Entrant(state="running"))
            self._candidates_tasks.start_soon(self._see_through, turn, index)
        await self._next_change()

    async def _choose(self, turn: ModelTurn) -> Verdict:
        try:
            return await self._selection.choose(turn)
        except TurnwardError as error:  # The candidates are paid for, so there is still a verdict.
            return self._selection.salvaged(error.failure)

    @abstractmethod
    def _enter(self, parent: ModelTurn, index: int) -> ModelTurn:
        """Make the turn of a new candidate."""

    @abstractmethod
    async def _see_through(self, parent: ModelTurn, index: int) -> None:
        """Run the candidate's turn, and then call `_arrive`."""

    def _arrive(self, index: int, entrant: Entrant) -> None:
        self._entrants[index] = entrant
        self._arrival.set()

    async def _next_change(self) -> None:
        await self._arrival.wait()

    def _best_reviewed(self) -> Entrant | None:
        """The one that a later candidate is told of, under `refine`. Of equals, it is the latest."""
        reviewed = [entrant for entrant in self._entrants[::-1] if entrant.review]
        return max(reviewed, key=lambda entrant: (entrant.standing, entrant.score or 0), default=None)
