"""The agent loop: generate, run the tools that were called, and go again."""

from collections.abc import Callable
from dataclasses import dataclass

from turnward.actors.guard.hits import raise_hit
from turnward.actors.guard.steps import step_loop
from turnward.actors.meter import JUDGEMENT_TOKENS, estimate_prompt
from turnward.actors.model_turn import ModelTurn
from turnward.protocol.calls import Arm, Generate
from turnward.protocol.chat import ChatRequest, Completion, Message, transcript
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta
from turnward.protocol.settings import GuardSettings, Patch
from turnward.runtime.agent.toolbox import Toolbox
from turnward.runtime.job import Job, Relay


@dataclass(frozen=True)
class Agent:
    job: Job
    toolbox: Toolbox
    guard_overrides: Patch
    relay: Relay | None = None

    async def run(
        self,
        turn: ModelTurn,
        messages: list[Message],
        *,
        draft: bool = False,
        on_step: Callable[[str], None] | None = None,
    ) -> Completion:
        """Until the model answers. Its steps are added to `messages`, but not that answer.

        A `draft` may yet be replaced, so it streams as candidate 0, which is only a preview.
        """
        most, own = self.job.settings.max_steps, turn.candidate
        for step in range(most):
            turn.step, turn.candidate = step, 0 if draft else own
            try:
                completion = await self.generate(turn, messages)
            finally:
                turn.candidate = own
            if not (completion.tool_calls and self.toolbox.tools):
                return completion
            if draft and completion.text:  # It was no draft after all.
                turn.emit(Delta(stream="answer", text=completion.text, step=step))
            turn.text, before = "", len(messages)
            if step + 1 < most:  # Otherwise nothing would read the results.
                messages.append(completion.as_message())
                await self.toolbox.run(turn, completion.tool_calls, messages)
                if on_step:
                    on_step(transcript(messages[before:]))
        raise TurnwardError("over_budget", f"The turn reached max_steps ({most}).")

    async def generate(self, turn: ModelTurn, messages: list[Message], *, final: bool = False) -> Completion:
        """One guarded completion. A `final` one may not call tools."""
        crew, settings = self.job.crew, self.job.settings
        if self.job.command.dry_run:
            turn.meter.pretend("generator", estimate_prompt(messages), JUDGEMENT_TOKENS)
            return Completion(text=f"[Dry run: placeholder {turn.candidate or 0}]", finish_reason="stop")
        guard = await self.arm(turn)
        request = ChatRequest(
            route=settings.generator_route(),
            purpose="generator",
            messages=messages,
            appended=[] if final else self._check_steps(turn, messages, guard),
            tools=self.toolbox.specs,
            forbid_tool_calls=final,
            temperature=settings.temperature,
            max_output_tokens=settings.max_output_tokens,
            timeout_ms=settings.timeout_ms,
            idle_timeout_ms=settings.idle_timeout_ms,
            relayed=self.relay and self.relay.body,
        )
        irrevocable = bool(self.relay and self.relay.streamed) and turn.candidate is None
        completion = await crew.generator.ask(Generate(request, self.guard_overrides, irrevocable), turn)
        if final and completion.tool_calls:
            raise TurnwardError("no_answer", "The candidate called a tool instead of answering.")
        return completion

    async def arm(self, turn: ModelTurn) -> GuardSettings:
        return await self.job.crew.guard.ask(Arm(turn.session, self.guard_overrides), turn)

    def _check_steps(self, turn: ModelTurn, messages: list[Message], guard: GuardSettings) -> list[Message]:
        """Raises if the steps so far are a loop that must end. Otherwise the nudge, if one is due."""
        loop = step_loop(messages, guard)
        if not loop or (guard.action == "report" and loop.overrun):
            return []
        retry = guard.action == "retry" and loop.overrun < guard.retries
        hit = raise_hit(turn, self.job.crew.alarm, guard, "tool", loop.finding, retry=retry)
        if hit.cancelled and not retry:
            raise TurnwardError("guarded", "The same tool calls keep giving the same results.")
        return [Message("user", guard.nudge)] if retry else []
