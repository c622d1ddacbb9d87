"""The states of a turn, and the moves between them. Only the engine makes a move.

    QUEUED ──► ENTERING ──► RUNNING ──► ENDING ──► ENDED
       │           │                      ▲
       └───────────┴──────────────────────┘

A stop is not a state. `turn.stop` may come at any time: it writes the outcome, of which the first wins, and
cancels the work. The turn moves to ENDING once that work has unwound, whether it was stopped, failed or
completed. So every turn passes through ENDING, and sends exactly one `ended`.
"""

from enum import Enum, auto

import trio


class TurnState(Enum):
    """Where a turn is between its launch and its `ended`."""

    QUEUED = auto()
    """It has a place in this process, and waits for the turn that it replaces to end."""
    ENTERING = auto()
    """`started` has gone out. The other processes and its tenant's quota may still refuse it."""
    RUNNING = auto()
    """It has been admitted, and its flow runs. Nothing is spent in any other state."""
    ENDING = auto()
    """All its work has stopped. Its result is put together, and its history and usage are stored."""
    ENDED = auto()
    """Its place is free, and its owner gets `ended`."""


MOVES = {
    TurnState.QUEUED: {TurnState.ENTERING, TurnState.ENDING},
    TurnState.ENTERING: {TurnState.RUNNING, TurnState.ENDING},
    TurnState.RUNNING: {TurnState.ENDING},
    TurnState.ENDING: {TurnState.ENDED},
    TurnState.ENDED: set(),
}


class Lifecycle:
    """The states that one turn has been in."""

    def __init__(self) -> None:
        self._states = [TurnState.QUEUED]
        self._ended = trio.Event()

    @property
    def state(self) -> TurnState:
        return self._states[-1]

    @property
    def was_admitted(self) -> bool:
        return TurnState.RUNNING in self._states

    def move_to(self, state: TurnState) -> None:
        if state not in MOVES[self.state]:
            raise RuntimeError(f"A turn cannot go from {self.state.name} to {state.name}.")
        self._states.append(state)
        if state is TurnState.ENDED:
            self._ended.set()

    async def wait_for_the_end(self) -> None:
        await self._ended.wait()
