"""A flow's way to StreamGuard and the Generator: the steps `guard` and `generate`."""

from dataclasses import dataclass

from msgspec.structs import replace

from turnward.actors.guard.actor import raise_hit
from turnward.actors.guard.steps.harnesses import asks_for_a_summary
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Arm, Deadlines, Follow, Generate, Outgoing, Replied
from turnward.protocol.codec import ByRef
from turnward.protocol.conversation import Aside, Completion, ModelRequest
from turnward.protocol.draft import Draft
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta
from turnward.protocol.formats import is_paused, stored_as
from turnward.protocol.message import Opaque
from turnward.protocol.settings import Patch, Settings
from turnward.runtime.settings.routing import Routing

STUCK = (
    "You are repeating yourself: {}\nDoing that again will not help. Try something different, or say "
    "what is in your way. If you repeat it, you will be stopped."
)
_FOR_A_SUMMARY: Patch = {
    "profile": "agent",
    "numbered_lines": 0,
    "counter_chars": 0,
    "echo_chars": 0,
    "paraphrase_chars": 0,
}
"""A summary lists much that is alike, and an agent whose summary is cut cannot go on."""


@dataclass(frozen=True)
class Generation:
    """How one turn generates: its actors, its routes, and its own options."""

    generator: Ref[ModelTurn]
    stream_guard: Ref[Turn | None]
    alarm: Ref[None]
    routing: Routing
    guard_overrides: Patch
    retries: int
    params: Opaque

    @property
    def settings(self) -> Settings:
        return self.routing.settings

    async def guard(self, request: ModelRequest, turn: ModelTurn, draft: Draft) -> ModelRequest:
        """Arm the watch on the next stream, and stop an agent whose steps so far are a loop.

        Returns the request to send, which may now tell the agent that it is repeating itself.
        """
        compacts = asks_for_a_summary(request)
        overrides = (_FOR_A_SUMMARY if compacts else {}) | self.guard_overrides
        follow = Follow(turn.context.session, overrides, ByRef(request), ByRef(draft))
        steps = await self.stream_guard.ask(follow, turn)
        guard = draft.guard
        request = replace(request, repeats_wanted=steps.repeats_wanted)
        if not steps.loop or (guard.action == "report" and steps.found_before):
            return request
        if compacts or is_paused(request):  # An agent that is stuck may still shorten its history.
            return request
        retry = guard.action == "retry" and steps.found_before < guard.retries
        raise_hit(turn, draft, self.alarm, guard, "tool", steps.loop, retry=retry)
        if not retry:
            return request
        return request.saying(Aside(STUCK.format(steps.loop.summary)))

    async def generate(self, request: ModelRequest, turn: ModelTurn, draft: Draft) -> Completion:
        """Stream one reply into a draft that is armed. The watch stops the turn the moment that it loops."""
        settings = self.settings
        request = replace(
            request.saying(*draft.options.feedback),
            temperature=settings.temperature,
            max_output_tokens=settings.max_output_tokens,
            params=self.params,
        )
        call = Generate(
            outgoing=ByRef(Outgoing(request, self.routing.generator(draft.options.model))),
            deadlines=Deadlines.of(settings, settings.timeout_ms, self.retries),
            draft=ByRef(draft),
        )
        await self.generator.ask(call, turn)
        reply = draft.reply()
        if request.original and (reply.calls or stored_as(request, reply)):
            await self.stream_guard.ask(Replied(ByRef(request), ByRef(draft)), turn)
        return reply

    async def generate_candidate(self, request: ModelRequest, turn: ModelTurn, draft: Draft) -> Completion:
        """Generate a candidate under guard. It may not call tools."""
        request = replace(request, tool_choice="none", sample=draft.candidate or 0)
        await self._arm(turn, draft)
        reply = await self.generate(request, turn, draft)
        if reply.calls:
            raise TurnwardError("no_answer", "The candidate called a tool instead of answering.")
        return reply

    async def adopt(self, text: str, turn: ModelTurn, draft: Draft) -> Completion:
        """Take text that was written elsewhere as the draft's. It comes whole, so it is guarded whole."""
        await self._arm(turn, draft)
        guard = draft.guard
        watch = Watch(guard, "answer")
        finding = watch.feed(text) or watch.finish()
        if finding and guard.action != "report":
            text = text[: finding.offset]
        draft.take_whole(text)
        turn.emit(Delta(stream="answer", text=text, candidate=draft.candidate))
        if finding:
            raise_hit(turn, draft, self.alarm, guard, "answer", finding)
        return draft.reply()

    async def _arm(self, turn: ModelTurn, draft: Draft) -> None:
        await self.stream_guard.ask(Arm(turn.context.session, self.guard_overrides, ByRef(draft)), turn)
