"""What a turn's owner sends it while it runs."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio

from turnward.protocol.commands import Approval, Step, ToolResult
from turnward.protocol.errors import TurnwardError

T = TypeVar("T", ToolResult, Approval)

MAX_WAITING_STEPS = 64


class Inbox:
    """What a turn's owner sends it while it runs: steps, tools' results and approvals."""

    def __init__(self) -> None:
        self._steps: deque[Step] = deque()
        self._results: dict[str, dict[type, ToolResult | Approval]] = {}
        self._used: set[str] = set()
        self._arrival = trio.lowlevel.ParkingLot()

    def add_step(self, step: Step) -> None:
        if len(self._steps) >= MAX_WAITING_STEPS:
            raise TurnwardError("busy", f"{MAX_WAITING_STEPS} steps are waiting to be scored.")
        self._steps.append(step)
        self._arrival.unpark_all()

    def add_result(self, result: ToolResult | Approval) -> None:
        """Take the answer to a call. One that comes too late, or again, is harmless."""
        if result.id in self._results:
            self._results[result.id].setdefault(type(result), result)
            self._arrival.unpark_all()

    async def next_step(self) -> Step:
        while not self._steps:
            await self._arrival.park()
        return self._steps.popleft()

    @contextmanager
    def expecting(self, call_id: str) -> Iterator[str]:
        """Await answers under an id that no other call of this turn has had. Some servers repeat theirs."""
        if call_id in self._used:
            call_id = f"{call_id}+{len(self._used)}"
        self._used.add(call_id)
        self._results[call_id] = {}
        try:
            yield call_id
        finally:
            del self._results[call_id]

    async def answer(self, call_id: str, kind: type[T]) -> T:
        while not isinstance(result := self._results[call_id].get(kind), kind):
            await self._arrival.park()
        return result
