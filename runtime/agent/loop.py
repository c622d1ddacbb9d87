"""An agent's steps: the calls between one reply and the next, and the stop-loss."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Assess, Assessment
from turnward.protocol.codec import ByRef
from turnward.protocol.conversation import (
    Completion,
    Entry,
    ModelRequest,
    Schema,
    Text,
    ToolOutput,
    is_bound,
    transcript,
)
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Delta, Progress
from turnward.runtime.agent.toolbox import NOT_RUN, CallStep, Toolbox
from turnward.runtime.flows.generation import Generation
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


@dataclass(frozen=True)
class Agent:
    """A model with the tools of one turn."""

    generation: Generation
    verification: Verification
    toolbox: Toolbox
    output: Schema | None = None

    def request(self, entries: list[Entry]) -> ModelRequest:
        return ModelRequest(entries=entries, tools=self.toolbox.specs, output=self.output)

    @asynccontextmanager
    async def steps(
        self, request: ModelRequest, turn: ModelTurn, draft: Draft
    ) -> AsyncIterator["AgentSteps"]:
        """The stop-loss watches for as long as this block runs."""
        if not (self.generation.settings.track.enabled and self.toolbox.tools):
            yield AgentSteps(self, request.entries, turn, draft)
            return
        stop_loss = StopLoss(self.verification, turn, transcript(request.entries))
        async with background() as nursery:
            nursery.start_soon(stop_loss.watch)
            yield AgentSteps(self, request.entries, turn, draft, stop_loss)
        stop_loss.abandon()

    async def run_as_subagent(self, entries: list[Entry], turn: ModelTurn, draft: Draft) -> Completion:
        """Until the model answers. Nothing verifies that answer here, since it is a candidate."""
        request = self.request(entries)
        request.sample = turn.context.candidate or 0
        draft.begin_step(0)
        async with self.steps(request, turn, draft) as steps:
            while True:
                guarded = await self.generation.guard(request, turn, draft)
                reply = await self.generation.generate(guarded, turn, draft)
                if not await steps.run_tools(reply):
                    break
        # Its thinking is signed for its own conversation, and may yet be added to its parent's.
        return replace(reply, blocks=[block for block in reply.blocks if not is_bound(block)])


@dataclass(frozen=True)
class AgentSteps:
    """The steps of one draft. Each is added to `entries`, but the final answer is not."""

    agent: Agent
    entries: list[Entry]
    turn: ModelTurn
    draft: Draft
    stop_loss: StopLoss | None = None

    async def run_tools(self, reply: Completion) -> bool:
        reply.checked()
        if not (reply.calls and self.agent.toolbox.tools):
            return False
        step = self.draft.step
        if self.draft.candidate != self.turn.context.candidate and reply.text:  # It was no preview after all.
            self.turn.emit(Delta(stream="answer", text=reply.text, step=step))
        most = self.agent.generation.settings.max_steps
        if step + 1 >= most:  # Nothing would read the results, so the calls are not run.
            raise TurnwardError("over_budget", f"The turn reached max_steps ({most}).")
        self.draft.begin_again("")
        # Each call has an output from the start, so that the conversation is valid even after a stop.
        outputs = [
            ToolOutput(call_id=call.id, blocks=[Text(text=NOT_RUN)], error=True) for call in reply.calls
        ]
        self.entries.append(Entry("assistant", reply.blocks, reply.asides))
        self.entries.append(Entry("user", [*outputs]))
        by_a_subagent = self.turn.context.depth > 0
        await self.agent.toolbox.run(self.turn, CallStep(step, reply.calls, outputs, by_a_subagent))
        if self.stop_loss:
            self.stop_loss.add(self.entries[-2:])
        self.draft.begin_step(step + 1)
        return True
