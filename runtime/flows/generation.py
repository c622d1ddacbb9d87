"""A flow's way to the Generator."""

from dataclasses import dataclass

from msgspec.structs import replace

from turnward.actors.guard.hits import raise_hit
from turnward.actors.guard.steps.stuck import step_loop, trail_of
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Arm, Deadlines, Generate, Posting
from turnward.protocol.conversation import Completion, Entry, ModelRequest
from turnward.protocol.draft import Draft
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta
from turnward.protocol.message import Opaque
from turnward.protocol.settings import GuardSettings, Patch, Settings
from turnward.runtime.settings.routing import Routing

STUCK = (
    "You are repeating yourself: {}\nDoing that again will not help. Try something different, or say "
    "what is in your way. If you repeat it, you will be stopped."
)


@dataclass(frozen=True)
class Generation:
    generator: Ref[ModelTurn]
    guard: Ref[Turn | None]
    alarm: Ref[None]
    routing: Routing
    guard_overrides: Patch
    retries: int
    params: Opaque

    @property
    def settings(self) -> Settings:
        return self.routing.settings

    async def step(self, request: ModelRequest, turn: ModelTurn, draft: Draft) -> Completion:
        """The model's next reply, unless the steps before it are a loop that must end."""
        posting = await self._arm(turn)
        if posting.settings.enabled:
            request = self._checked_for_loops(request, posting.settings, turn, draft)
        return await self._generate(request, posting, turn, draft)

    def _checked_for_loops(
        self, request: ModelRequest, guard: GuardSettings, turn: ModelTurn, draft: Draft
    ) -> ModelRequest:
        trail = trail_of(request, guard)
        request, loop = replace(request, repeats_wanted=trail.wish.things), step_loop(trail, guard)
        if loop and not (guard.action == "report" and loop.earlier):
            retry = guard.action == "retry" and loop.earlier < guard.retries
            raise_hit(turn, draft, self.alarm, guard, "tool", loop.finding, retry=retry)
            if retry:
                told = Entry.of("user", STUCK.format(loop.finding.summary))
                request = replace(request, entries=[*request.entries, told])
        return request

    async def final(self, request: ModelRequest, turn: ModelTurn, draft: Draft) -> Completion:
        """A candidate, which may not call tools."""
        request = replace(request, tool_choice="none", sample=draft.candidate or 0)
        reply = await self._generate(request, await self._arm(turn), turn, draft)
        if reply.calls:
            raise TurnwardError("no_answer", "The candidate called a tool instead of answering.")
        return reply

    async def adopt(self, text: str, turn: ModelTurn, draft: Draft) -> Completion:
        """Text that was written elsewhere comes whole, so it is guarded whole."""
        guard = (await self._arm(turn)).settings
        watch = Watch(guard, "answer")
        finding = watch.feed(text) or watch.finish()
        if finding and guard.action != "report":
            text = text[: finding.offset]
        draft.take_whole(text)
        turn.emit(Delta(stream="answer", text=text, candidate=draft.candidate))
        if finding:
            raise_hit(turn, draft, self.alarm, guard, "answer", finding)
        return draft.reply()

    async def _arm(self, turn: ModelTurn) -> Posting:
        return (await self.guard.ask(Arm(turn.context.session, self.guard_overrides), turn)).value

    async def _generate(
        self, request: ModelRequest, posting: Posting, turn: ModelTurn, draft: Draft
    ) -> Completion:
        settings = self.settings
        request = replace(
            request,
            entries=[*request.entries, *draft.brief.feedback],
            temperature=settings.temperature,
            max_output_tokens=settings.max_output_tokens,
            params=self.params,
        )
        call = Generate(
            route=ByRef(self.routing.generator(draft.brief.model)),
            request=ByRef(request),
            deadlines=Deadlines.of(settings, settings.timeout_ms, self.retries),
            guard=ByRef(posting),
            draft=ByRef(draft),
        )
        await self.generator.ask(call, turn)
        return draft.reply()
