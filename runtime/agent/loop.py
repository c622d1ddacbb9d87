"""The agent loop: generate, run the tools that were called, and go again."""

from collections.abc import Callable
from dataclasses import dataclass

from turnward.actors.kernel.tasks import background
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.conversation import (
    Completion,
    Entry,
    ModelRequest,
    Schema,
    Text,
    ToolOutput,
    transcript,
)
from turnward.protocol.draft import Draft
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta
from turnward.runtime.agent.stop_loss import StopLoss
from turnward.runtime.agent.toolbox import UNRETURNED, Toolbox
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.verification import Verification


@dataclass(frozen=True)
class Agent:
    generation: Generation
    verification: Verification
    toolbox: Toolbox
    output: Schema | None = None

    def request(self, entries: list[Entry]) -> ModelRequest:
        return ModelRequest(entries=entries, tools=self.toolbox.specs, output=self.output)

    async def run(self, entries: list[Entry], turn: ModelTurn, draft: Draft) -> Completion:
        """Until the model answers. Its steps are added to `entries`, but not that answer."""
        if not (self.generation.settings.track.enabled and self.toolbox.tools):
            return await self._loop(entries, turn, draft, lambda step: None)
        stop_loss = StopLoss(self.verification, turn, transcript(entries))
        async with background() as nursery:
            nursery.start_soon(stop_loss.watch)
            reply = await self._loop(entries, turn, draft, stop_loss.add)
        stop_loss.abandon()
        return reply

    async def _loop(
        self, entries: list[Entry], turn: ModelTurn, draft: Draft, on_step: Callable[[list[Entry]], None]
    ) -> Completion:
        most, request = self.generation.settings.max_steps, self.request(entries)
        request.sample = turn.context.candidate or 0
        for step in range(most):
            draft.begin_step(step)
            reply = (await self.generation.step(request, turn, draft)).checked()
            if not (reply.calls and self.toolbox.tools):
                return reply
            if draft.candidate != turn.context.candidate and reply.text:  # It was no preview after all.
                turn.emit(Delta(stream="answer", text=reply.text, step=step))
            draft.begin_again("")
            if step + 1 < most:  # Otherwise nothing would read the results.
                outputs = [
                    ToolOutput(call_id=call.id, blocks=[Text(text=UNRETURNED)], error=True)
                    for call in reply.calls
                ]
                entries += [
                    Entry("assistant", reply.blocks),
                    Entry("user", [*outputs]),
                ]  # Valid even after a stop.
                await self.toolbox.run(turn, step, reply.calls, outputs)
                on_step(entries[-2:])
        raise TurnwardError("over_budget", f"The turn reached max_steps ({most}).")
