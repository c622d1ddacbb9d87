"""One stream under watch. Nothing here waits between a hit and the stop."""

import trio

from turnward.actors.guard.hits import raise_hit
from turnward.actors.guard.rules.base import Finding
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.calls import Posting, Report
from turnward.protocol.conversation import Completion, Stream
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Failure, Stop
from turnward.protocol.events import Discard
from turnward.protocol.formats.base import Frame, Part
from turnward.protocol.records import Reading
from turnward.protocol.settings import GuardSettings

READING_SECONDS, READING_CHARS = 1.0, 32
"""A new reading waits for both."""


class Resample(Exception):
    """The guard cut a stream that may be tried again."""


class GuardedStream:
    def __init__(
        self,
        turn: ModelTurn,
        draft: Draft,
        posting: Posting,
        guard: Ref[Turn | None],
        alarm: Ref[None],
        max_chars: int,
        retried: int,
    ) -> None:
        self._turn, self._draft, self._posting = turn, draft, posting
        self._guard, self._alarm, self._max_chars, self._retried = guard, alarm, max_chars, retried
        self._settings = posting.settings
        self._watches: dict[Stream, Watch] = {}
        self._hits: dict[Stream, Reading] = {}
        self._report_at, self._unreported = 0.0, 0
        if draft.kept:
            self._watch("answer").recall(draft.kept)

    def begin(self, reply: Completion) -> None:
        self._draft.begin_reply(reply, self._max_chars)

    def take(self, frames: list[Frame]) -> bool:
        turn = self._turn
        if turn.stopped:  # This read was already done when the stop came.
            return False
        if self._posting.settings is not self._settings:
            self._follow(self._posting.settings)
        passed: list[Frame] = []
        for frame in frames:
            for place, (block, text) in enumerate(frame.parts):
                if not (text and block.stream):
                    continue
                watch = self._watches.get(block.stream) or self._watch(block.stream)
                self._unreported += len(text)
                if finding := watch.feed(text):
                    if self._settings.action != "report":
                        good = text[: len(text) - (watch.chars - finding.offset)]
                        passed.append(Frame([*frame.parts[:place], Part(block, good)]))
                    self._publish(passed)
                    self._hit(block.stream, finding)
                    passed = []
            passed.append(frame)
        self._publish(passed)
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

    def report(self) -> None:
        self._report_at, self._unreported = trio.current_time() + READING_SECONDS, 0
        readings = {stream: watch.reading() for stream, watch in self._watches.items()} | self._hits
        if readings:  # A reading that finds the mailbox full is dropped: a newer one follows.
            self._guard.tell(Report(self._turn.context.session, readings))

    def _follow(self, settings: GuardSettings) -> None:
        self._settings = settings
        for stream in self._watches.keys() - self._hits.keys():
            self._watches[stream].follow(settings)

    def _watch(self, stream: Stream) -> Watch:
        watch = self._watches[stream] = Watch(self._settings, stream)
        self._report_at, self._unreported = 0.0, READING_CHARS  # A new stream shows at once.
        return watch

    def _publish(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._draft.assembler.add(frame.parts)
        self._turn.stream(frames, self._draft)

    def _hit(self, stream: Stream, finding: Finding) -> None:
        """Returns only if the stream goes on."""
        turn, draft, settings = self._turn, self._draft, self._settings
        retry = (
            settings.action == "retry" and self._retried < settings.retries and not turn.sink.committed(draft)
        )
        self._hits[stream] = Reading(finding.offset, 1.0, finding.rule)
        raise_hit(turn, draft, self._alarm, settings, stream, finding, retry=retry)
        if retry:
            self._discard(stream, finding)
            raise Resample

    def _discard(self, looped: Stream, finding: Finding) -> None:
        draft = self._draft
        kept = draft.reply().text[: finding.start if looped == "answer" else None]
        draft.begin_again(kept if draft.candidate is None else "")  # A candidate is replaced, not mended.
        for stream in self._watches:
            keep = len(draft.kept) if stream == "answer" else 0
            self._turn.emit(Discard(stream=stream, keep=keep, candidate=draft.candidate, step=draft.step))
