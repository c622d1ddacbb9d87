"""Generator: streams a completion to the turn's owner, through the guard, and samples again after a loop."""

from collections import Counter

from msgspec.structs import replace

from turnward.actors.generator.guarded import GuardedStream, Resample, Watchers
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.model_turn import ModelTurn
from turnward.actors.turn.order import CompletionJob
from turnward.protocol.actor_messages import Generate
from turnward.protocol.conversation import Entry, ModelRequest
from turnward.protocol.formats.base import has_tools
from turnward.protocol.settings import WRAP_UP, GuardSettings

Accepts = Generate
GO_ON = "You began to repeat yourself. Go on from where you were, without repeating, and finish."
"""For an agent, which must not be hurried into giving up its task."""
ANSWER_NOW = (
    "Your thinking so far:\n\n{}\n\nThere is no time to think further. Answer now, from what you have."
)


class Generator:
    """Each job is one reply, and the retries of it that the guard allows."""

    def __init__(self, guard: Ref[Turn | None], alarm: Ref[None], max_chars: int) -> None:
        self._watchers = Watchers(guard, alarm, max_chars)

    async def handle(self, call: Generate, turn: ModelTurn) -> None:
        request = call.request.value
        draft = call.draft.value
        retried = Counter[str]()
        while True:
            stream = GuardedStream(turn, draft, request, self._watchers, retried)
            try:
                job = CompletionJob(
                    request,
                    call.deadlines,
                    "generator",
                    turn.context.session,
                    turn.meter,
                    turn.timeline,
                    stream,
                )
                await turn.upstream.complete(call.targets, job)
                return stream.finish()
            except Resample as resample:
                retried[resample.kind] += 1
                request = _again(call.request.value, draft.kept, resample, draft.guard)
            finally:
                stream.report()


def _again(request: ModelRequest, kept: str, resample: Resample, guard: GuardSettings) -> ModelRequest:
    """The request that follows a cut: the good part of the reply, and then what the model should do."""
    said = [Entry.of("assistant", kept)] if kept.strip() else []
    if resample.kind == "thinking":
        hurry = Entry.of("user", ANSWER_NOW.format(resample.thinking))
        return replace(request, entries=[*request.entries, *said, hurry], no_thinking=True)
    acts = has_tools(request)
    words = GO_ON if acts and guard.nudge == WRAP_UP else guard.nudge
    nudge = Entry.of("user", f"{resample.finding.summary} {words}".lstrip())
    penalty = 0 if acts else guard.retry_penalty
    return replace(request, entries=[*request.entries, *said, nudge], penalty=penalty)
