"""Generator: streams a completion to the turn's owner, through the guard, and samples again after a loop."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import trio
from msgspec.structs import replace

from turnward.actors.guard.actor import raise_hit
from turnward.actors.guard.rules.running_on import ThinkingLimit
from turnward.actors.guard.steps.stuck import repeated_call
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.model_turn import CompletionJob, ModelTurn
from turnward.actors.turn.sink import AfterACut
from turnward.protocol.actor_messages import Generate, Report
from turnward.protocol.conversation import Aside, Completion, ModelRequest, Stream, Text, Thought, ToolUse
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Delta, Discard
from turnward.protocol.formats import is_paused, is_structured, kept_by_the_server
from turnward.protocol.formats.base import Frame, Part, has_tools
from turnward.protocol.records import Finding, Reading
from turnward.protocol.settings import WRAP_UP, GuardSettings

READING_SECONDS = 1.0
READING_CHARS = 32
"""A new reading is sent when both so much time and so much text have passed."""


@dataclass(eq=False)
class Resample(TurnwardError):
    """The guard cut a stream that may be tried again."""

    kind: Literal["loop", "thinking"]
    finding: Finding
    stream: Stream
    thinking: str
    good_text: str
    """The answer up to its loop, which the model is shown and goes on from."""

    def __post_init__(self) -> None:
        super().__init__("guarded", f"The {self.stream} was cut ({self.finding.rule}).")


class Watchers(NamedTuple):
    """The actors that a guarded stream tells of its readings and its hits, and the longest reply."""

    guard: Ref[Turn | None]
    alarm: Ref[None]
    max_chars: int


class GuardedStream:
    """One stream under watch.

    The guard sees each frame first, and nothing waits between a hit and the stop.
    """

    def __init__(
        self,
        turn: ModelTurn,
        draft: Draft,
        request: ModelRequest,
        watchers: Watchers,
        retried: Mapping[str, int],
        good_text: str,
    ) -> None:
        """`good_text` is what the earlier tries left of the answer."""
        self._good_text = good_text
        self._turn = turn
        self._draft = draft
        self._request = request
        self._retried = retried
        self._guard = watchers.guard
        self._alarm = watchers.alarm
        self._max_chars = watchers.max_chars
        self._settings = self._draft.guard
        self._blocks = 0
        self._watches: dict[Stream, Watch] = {}
        self._hits: dict[Stream, Reading] = {}
        self._report_at = 0.0
        self._unreported = 0
        if good_text:
            self._watch("answer").recall(good_text)

    def begin(self, reply: Completion) -> None:
        reply.asides = self._request.asides
        self._draft.begin_reply(reply, self._max_chars)

    def take(self, frames: list[Frame]) -> bool:
        turn = self._turn
        if turn.stopped:  # This read was already done when the stop came.
            return False
        if self._draft.guard is not self._settings:
            self._follow(self._draft.guard)
        passed: list[Frame] = []
        for frame in frames:
            for place, (block, text) in enumerate(frame.parts):
                if not (text and block.stream):
                    continue
                watch = self._watches.get(block.stream) or self._watch(block.stream)
                self._unreported += len(text)
                if finding := watch.feed(text):
                    if self._action(finding) != "report":
                        good = text[: len(text) - (watch.chars - finding.offset)]
                        passed.append(Frame([*frame.parts[:place], Part(block, good)]))
                    self._publish(passed)
                    self._hit(block.stream, finding)
                    passed = []
            passed.append(frame)
        self._publish(passed)
        if len(self._draft.receiving.blocks) > self._blocks:  # The calls before the newest block are whole.
            self._blocks = len(self._draft.receiving.blocks)
            self._check_calls(self._blocks - 1)
        if self._unreported >= READING_CHARS and trio.current_time() >= self._report_at:
            self.report()
        return turn.sink.backlog.full and not turn.context.tool

    async def room(self) -> None:
        if not await self._turn.sink.backlog.room():
            stalled = Failure("stalled", "The turn's owner stopped reading its events (limits.stall_ms).")
            self._turn.root.stop(Stop.of(stalled))

    def finish(self) -> None:
        for stream, watch in self._watches.items():
            if not self._turn.stopped and (finding := watch.finish()):
                self._hit(stream, finding)
        self._check_calls(None)
        took_back_text = any(isinstance(block, Text) for block in self._draft.receiving.withdrawn)
        if took_back_text and not self._turn.stopped:
            self._restate_the_answer()

    def report(self) -> None:
        self._report_at = trio.current_time() + READING_SECONDS
        self._unreported = 0
        readings = {stream: watch.reading() for stream, watch in self._watches.items()} | self._hits
        if readings:  # A reading that finds the mailbox full is dropped: a newer one follows.
            self._guard.tell(Report(self._turn.context.session, readings))

    def _restate_the_answer(self) -> None:
        """The server took back text that has gone out."""
        draft = self._draft
        turn = self._turn
        turn.emit(Discard(stream="answer", keep=0, candidate=draft.candidate, step=draft.step))
        turn.emit(Delta(stream="answer", text=draft.reply().text, candidate=draft.candidate, step=draft.step))

    def _follow(self, settings: GuardSettings) -> None:
        self._settings = settings
        for stream in self._watches.keys() - self._hits.keys():
            self._watches[stream].follow(settings)

    def _watch(self, stream: Stream) -> Watch:
        watch = Watch(self._settings, stream)
        self._watches[stream] = watch
        self._report_at = 0.0
        self._unreported = READING_CHARS  # A new stream shows at once.
        return watch

    def _publish(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._draft.assembler.add(frame.parts)
        self._turn.stream(frames, self._draft)

    def _check_calls(self, whole: int | None) -> None:
        if self._blocks < self._settings.repeats or "tool" in self._hits or self._turn.stopped:
            return
        calls = [block for block in self._draft.reply().blocks[:whole] if isinstance(block, ToolUse)]
        if finding := repeated_call(calls, self._request.repeats_wanted, self._settings):
            self._hit("tool", finding)

    def _action(self, finding: Finding) -> str:
        return "retry" if finding.rule == ThinkingLimit.name else self._settings.action

    def _hit(self, stream: Stream, finding: Finding) -> None:
        """Act on a finding. This returns only if the stream goes on."""
        turn = self._turn
        draft = self._draft
        settings = self._settings
        kind: Literal["loop", "thinking"] = "loop"
        if finding.rule == ThinkingLimit.name:
            # Whatever is done about loops, a model that thinks too long is asked once for its answer.
            kind = "thinking"
            settings = replace(settings, on_hit="retry", cancel=True, retries=1, alarm=False)
        may_retry = settings.action == "retry" and self._retried[kind] < settings.retries
        next_step = self._after_a_cut() if may_retry else "end"
        retry = next_step != "end"
        self._hits[stream] = Reading(finding.offset, 1.0, finding.rule)
        raise_hit(turn, draft, self._alarm, settings, stream, finding, retry=retry)
        if retry:
            thinking = draft.reply().text_of(Thought)
            good_text = self._discard(stream, finding, next_step)
            raise Resample(kind, finding, stream, thinking, good_text)

    def _after_a_cut(self) -> AfterACut:
        """A thread can be continued only once, and a conversation takes in each request that finishes."""
        draft = self._draft
        kept_in = kept_by_the_server(self._request)
        is_on_record = kept_in == "thread" or (kept_in and draft.receiving.finish)
        next_step = self._turn.sink.after_a_cut(draft)
        if next_step == "end" or is_on_record or is_paused(self._request):
            return "end"
        # A candidate is replaced, not mended. So is JSON, since a server that enforces it must begin again.
        if draft.candidate is not None or is_structured(self._request):
            return "end" if next_step == "go_on" else "begin_again"
        return next_step

    def _discard(self, looped: Stream, finding: Finding, next_step: AfterACut) -> str:
        """Empty the draft for the next try. Returns the text that the model is to go on from."""
        draft = self._draft
        draft.receiving.abandon()
        written = self._good_text + draft.assembler.reply().text
        good_text = written[: finding.start if looped == "answer" else None]
        if next_step == "begin_again":
            good_text = ""
        draft.begin_again(good_text if next_step == "mend" else "")
        for stream in self._watches:
            keep = len(draft.kept) if stream == "answer" else 0
            self._turn.emit(Discard(stream=stream, keep=keep, candidate=draft.candidate, step=draft.step))
        return good_text


Accepts = Generate
GO_ON = "You began to repeat yourself. Go on from where you were, without repeating, and finish."
"""For an agent, which must not be hurried into giving up its task."""
CALL_DROPPED = (
    "That tool call was dropped, and did not run. If data must repeat, have a short script write it."
)
ANSWER_NOW = (
    "Your thinking so far:\n\n{}\n\nThere is no time to think further. Answer now, from what you have."
)


class Generator:
    """Each job is one reply, and the retries of it that the guard allows."""

    def __init__(self, guard: Ref[Turn | None], alarm: Ref[None], max_chars: int) -> None:
        self._watchers = Watchers(guard, alarm, max_chars)

    async def handle(self, call: Generate, turn: ModelTurn) -> None:
        asked, targets = call.outgoing.value
        request = asked
        draft = call.draft.value
        retried = Counter[str]()
        good_text = draft.kept
        while True:
            stream = GuardedStream(turn, draft, request, self._watchers, retried, good_text)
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
                await turn.upstream.complete(targets, job)
                return stream.finish()
            except Resample as resample:
                retried[resample.kind] += 1
                good_text = resample.good_text
                request = _again(asked, draft.kept, resample, draft.guard)
            finally:
                stream.report()


def _again(request: ModelRequest, kept: str, resample: Resample, guard: GuardSettings) -> ModelRequest:
    """The request that follows a cut: the good part of the reply, and then what the model should do."""
    if resample.kind == "thinking":
        words = ANSWER_NOW.format(resample.thinking)
        request = replace(request, no_thinking=True)
    else:
        acts = has_tools(request)
        nudge = GO_ON if acts and guard.nudge == WRAP_UP else guard.nudge
        words = f"{resample.finding.summary} {nudge}".lstrip()
        if resample.stream == "tool" and not resample.finding.summary:
            words += f" {CALL_DROPPED}"
        request = replace(request, penalty=0 if acts else guard.retry_penalty)
    return request.saying(Aside(words, after=resample.good_text, continued=bool(kept)))
