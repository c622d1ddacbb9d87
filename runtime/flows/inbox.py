"""What a turn's owner sends it while it runs: steps, approvals, claims and tools' results."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from turnward.protocol.commands import Approval, Step, ToolResult
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import ApprovalNeeded, ToolCalled

MAX_WAITING_STEPS = 64


@dataclass
class _Question:
    """One call, or one check of an answer, and what the owner has said of it. The first word counts."""

    approval: Approval | None = None
    approval_deadline: float = -math.inf
    """Set only while it waits for approval."""
    unclaimed: ToolCalled | None = None
    result: ToolResult | None = None


class Inbox:
    """It never makes a sender wait. An answer that comes too late, or again, is harmless."""

    def __init__(self) -> None:
        self.on_approval_needed: Callable[[], None] = lambda: None
        self._steps: deque[Step] = deque()
        self._open: dict[str, _Question] = {}
        self._used: set[str] = set()
        self._arrival = trio.lowlevel.ParkingLot()

    @property
    def approval_deadline(self) -> float:
        """Until when someone may still approve a call that is waiting."""
        return max((question.approval_deadline for question in self._open.values()), default=-math.inf)

    def add_step(self, step: Step) -> None:
        if len(self._steps) >= MAX_WAITING_STEPS:
            raise TurnwardError("busy", f"{MAX_WAITING_STEPS} steps are waiting to be scored.")
        self._steps.append(step)
        self._arrival.unpark_all()

    def add_answer(self, answer: ToolResult | Approval) -> None:
        if not (question := self._open.get(answer.id)):
            return
        if isinstance(answer, Approval):
            question.approval = question.approval or answer
        else:
            question.result = question.result or answer
        self._arrival.unpark_all()

    def claim(self, call_id: str) -> ToolCalled | None:
        """A call that waits for its result, to the first who asks. It has had any approval that it needs."""
        question = self._open.get(call_id)
        if not question or question.result:
            return None
        call = question.unclaimed
        question.unclaimed = None
        return call

    def is_answered(self, event: ToolCalled | ApprovalNeeded) -> bool:
        question = self._open.get(event.id)
        if question and isinstance(event, ApprovalNeeded):
            return question.approval_deadline == -math.inf
        return not question or question.result is not None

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
        self._open[call_id] = _Question()
        try:
            yield call_id
        finally:
            del self._open[call_id]

    async def approval(self, call_id: str, seconds: float) -> Approval | ToolResult | None:
        """None if nobody answered in time. A client whose tool refuses the arguments sends that error."""
        question = self._open[call_id]
        question.approval_deadline = trio.current_time() + seconds
        self.on_approval_needed()
        try:
            with trio.move_on_at(question.approval_deadline):
                while not (question.approval or (question.result and question.result.error)):
                    await self._arrival.park()
                return question.approval or question.result
        finally:
            question.approval_deadline = -math.inf
        return None

    def offer(self, call: ToolCalled) -> None:
        """Let a call be claimed."""
        self._open[call.id].unclaimed = call

    async def result(self, call_id: str) -> ToolResult:
        while not (result := self._open[call_id].result):
            await self._arrival.park()
        return result
