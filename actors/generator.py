"""Generator: streams a completion to the turn's owner, through the guard."""

import trio
from msgspec.structs import replace

from turnward.actors.guard.hits import raise_hit
from turnward.actors.guard.policy import Policy
from turnward.actors.guard.rules.base import Finding
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.model_turn import ModelTurn
from turnward.actors.upstream import chunks
from turnward.actors.upstream.assembler import Piece
from turnward.actors.upstream.client import Upstream
from turnward.protocol.calls import Generate, Report
from turnward.protocol.chat import Completion, Message, Stream
from turnward.protocol.codec import patched
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Delta, Discard, Hit
from turnward.protocol.records import Reading

Accepts = Generate
READING_SECONDS, READING_CHARS = 1.0, 32
"""A new reading waits for both."""


class _Resample(Exception):
    """The guard cut a stream that may be tried again."""


class Generator:
    def __init__(self, upstream: Upstream, policy: Policy, guard: Ref[Turn | None], alarm: Ref[None]) -> None:
        self._upstream, self.policy, self.guard, self.alarm = upstream, policy, guard, alarm

    async def handle(self, call: Generate, turn: ModelTurn) -> Completion:
        request, turn.text, turn.hit = call.request, "", None
        retried = 0
        while True:
            kept = turn.text
            sink = _GuardedSink(self, call, turn, retried)
            try:
                completion = await self._upstream.complete(request, turn.meter, sink)
                sink.finish()
                return replace(completion, text=kept + completion.text)
            except _Resample:
                retried += 1
                said = [Message("assistant", turn.text)] if turn.text.strip() else []
                nudge = [*said, Message("user", sink.guard.nudge)]
                request = replace(call.request, appended=[*call.request.appended, *nudge])
            finally:
                sink.report()


class _GuardedSink:
    """Watches each delta before it is published. Nothing here waits between a hit and the stop.

    For a proxy's client, the text of a `Delta` is the server's own chunks, as JSON lines.
    """

    def __init__(self, generator: Generator, call: Generate, turn: ModelTurn, retried: int) -> None:
        self.published = False
        self._generator, self._call, self._turn, self._retried = generator, call, turn, retried
        self._general = generator.policy.settings_of(turn.session)
        self.guard = patched(self._general, call.guard_overrides)
        self._may_retry = True
        self._relayed = call.request.relayed is not None
        self._watches: dict[Stream, Watch] = {}
        self._hits: dict[Stream, Reading] = {}
        self._report_at, self._unreported = 0.0, 0
        if turn.text:
            self._watch("answer").feed(turn.text)

    def take(self, pieces: list[Piece]) -> bool:
        turn = self._turn
        if turn.stopped:  # This read was already done when the stop came.
            return False
        self._follow_policy()
        for piece in pieces:
            for stream, text in piece.texts:
                watch = self._watches.get(stream) or self._watch(stream)
                self._unreported += len(text)
                if finding := watch.feed(text):
                    cut = len(text) - (watch.chars - finding.offset)
                    self._publish(stream, text[:cut])
                    if self._relayed and self.guard.action != "report":
                        self._relay(chunks.shortened(piece.raw, stream, len(text) - cut))
                        # Inline reasoning has gone out as content, like an answer.
                        self._may_retry &= not (self._call.irrevocable and chunks.has_content(piece.raw))
                    self._hit(stream, finding)
                    text = text[cut:]
                self._publish(stream, text)
            if self._relayed:
                self._relay(piece.raw)
        if self._unreported >= READING_CHARS and trio.current_time() >= self._report_at:
            self.report()
        return turn.outlet.full and not turn.silent

    async def room(self) -> None:
        if not await self._turn.outlet.room():
            stalled = Failure("stalled", "The turn's owner stopped reading its events (limits.stall_ms).")
            self._turn.root.stop(Stop("failed", stalled))

    def finish(self) -> None:
        for stream, watch in self._watches.items():
            if not self._turn.stopped and (finding := watch.finish()):
                self._hit(stream, finding)

    def report(self) -> None:
        self._report_at, self._unreported = trio.current_time() + READING_SECONDS, 0
        readings = {stream: watch.reading() for stream, watch in self._watches.items()} | self._hits
        if readings:  # A reading that finds the mailbox full is dropped: a newer one follows.
            self._generator.guard.tell(Report(self._turn.session, readings))

    def _follow_policy(self) -> None:
        general = self._generator.policy.settings_of(self._turn.session)
        if general == self._general:
            return
        self._general, self.guard = general, patched(general, self._call.guard_overrides)
        for stream in self._watches.keys() - self._hits.keys():
            self._watches[stream].follow(self.guard)

    def _watch(self, stream: Stream) -> Watch:
        watch = self._watches[stream] = Watch(self.guard, stream)
        self._report_at, self._unreported = 0.0, READING_CHARS  # A new stream shows at once.
        return watch

    def _publish(self, stream: Stream, text: str) -> None:
        if not text:
            return
        turn = self._turn
        if not self.published:
            self.published = True
            turn.root.first_delta_at = turn.root.first_delta_at or trio.current_time()
        if stream == "answer":
            turn.add_text(text)
        if not self._relayed:
            turn.emit(Delta(stream=stream, text=text, candidate=turn.candidate, step=turn.step))

    def _relay(self, chunk: bytes) -> None:
        if chunk:
            line = chunk.decode(errors="replace") + "\n"
            self._turn.emit(Delta(stream="answer", text=line, candidate=self._turn.candidate))

    def _hit(self, stream: Stream, finding: Finding) -> None:
        """Returns only if the stream goes on."""
        turn, guard = self._turn, self.guard
        retry = guard.action == "retry" and self._retried < guard.retries
        retry = retry and self._may_retry and not (self._call.irrevocable and turn.text)
        self._hits[stream] = Reading(finding.offset, 1.0, finding.rule)
        hit = raise_hit(turn, self._generator.alarm, guard, stream, finding, retry=retry)
        if retry:
            self._discard(hit)
            raise _Resample
        if hit.cancelled:
            raise TurnwardError("guarded", f"The {stream} began to loop ({hit.rule}).")

    def _discard(self, hit: Hit) -> None:
        turn = self._turn
        if turn.candidate is not None:  # A candidate is replaced, not mended.
            turn.text = ""
        elif hit.stream == "answer":
            turn.text = turn.text[: hit.start]
        for stream in self._watches:
            keep = len(turn.text) if stream == "answer" else 0
            turn.emit(Discard(stream=stream, keep=keep, candidate=turn.candidate, step=turn.step))
