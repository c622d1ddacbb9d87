"""Generator: streams a completion to the turn's owner, through the guard, and samples again after a loop."""

from itertools import count

from msgspec.structs import replace

from turnward.actors.generator.guarded import GuardedStream, Resample
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.model_turn import ModelTurn
from turnward.actors.upstream.attempt import Order
from turnward.actors.upstream.completions import Upstream
from turnward.protocol.calls import Generate
from turnward.protocol.conversation import Entry

Accepts = Generate


class Generator:
    def __init__(self, upstream: Upstream, guard: Ref[Turn | None], alarm: Ref[None], max_chars: int) -> None:
        self._upstream, self._guard, self._alarm, self._max_chars = upstream, guard, alarm, max_chars

    async def handle(self, call: Generate, turn: ModelTurn) -> None:
        request, draft, posting = call.request.value, call.draft.value, call.guard.value
        for retried in count():
            stream = GuardedStream(turn, draft, posting, self._guard, self._alarm, self._max_chars, retried)
            try:
                await self._upstream.complete(
                    call.route.value, Order(request, call.deadlines, "generator", turn.meter, stream)
                )
                return stream.finish()
            except Resample:
                said = [Entry.of("assistant", draft.kept)] if draft.kept.strip() else []
                nudge = Entry.of("user", posting.settings.nudge)
                request = replace(request, entries=[*call.request.value.entries, *said, nudge])
            finally:
                stream.report()
