"""Runs the whole guard over a conversation that has already happened, an entry at a time."""

from collections import deque
from collections.abc import Iterable

from turnward.actors.guard.steps.stuck import QUOTED_ENTRIES, finding_of, loop_in, repeated_call
from turnward.actors.guard.steps.trail import Trail
from turnward.actors.guard.watch import Watch
from turnward.protocol.conversation import Entry, Stream
from turnward.protocol.events import Hit
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings


def hit_of(finding: Finding, stream: Stream, step: int = 0) -> Hit:
    return Hit(stream=stream, step=step, cancelled=True, **finding._asdict())


class Review:
    """What the guard would have done with one agent's conversation. Its memory does not grow."""

    def __init__(self, guard: GuardSettings) -> None:
        self.hit: Hit | None = None
        """The first that a gateway would have had. Its `step` counts the assistant's replies, from 1."""
        self.stop: Hit | None = None
        """The first loop across steps. One inside a reply is only cut and asked for again."""
        self.steps = 0
        self.chars = 0
        """How many characters the model wrote."""
        self.tokens = 0
        self.tokens_after = 0
        """Of requests that a stop would have saved: from each such loop until a person next spoke."""
        self._chars_before = 0
        self._is_stopped = False
        self._guard = guard
        self._trail = Trail(guard.repeats)
        self._recent: deque[Entry] = deque(maxlen=QUOTED_ENTRIES)

    @classmethod
    def of(cls, entries: Iterable[Entry], guard: GuardSettings) -> "Review":
        review = cls(guard)
        for entry in entries:
            review.add(entry)
        review.finish()
        return review

    @property
    def chars_after(self) -> int:
        """How many of the characters came after the first hit."""
        return self.chars - self._chars_before if self.hit else 0

    def add(self, entry: Entry, tokens: int = 0) -> None:
        """`tokens` are those of the request that gave this entry."""
        if entry.role == "assistant":
            self._judge_the_steps()
        self.tokens += tokens
        if self._is_stopped:
            self.tokens_after += tokens
        if entry.role == "assistant":
            self.steps += 1
            self._judge_the_reply(entry)
            self.chars += _written(entry)
        requests = self._trail.requests
        self._trail.add(entry)
        self._recent.append(entry)
        if self._trail.requests > requests:
            self._is_stopped = False

    def finish(self) -> None:
        self._judge_the_steps()

    def _judge_the_steps(self) -> None:
        if not self._is_stopped and (loop := loop_in(self._trail, self._guard)):
            hit = hit_of(finding_of(loop, self._recent), "tool", self.steps)
            self._is_stopped = True
            self.stop = self.stop or hit
            self._note(hit)

    def _judge_the_reply(self, reply: Entry) -> None:
        if self.hit:
            return
        for stream in dict.fromkeys(block.stream for block in reply.blocks if block.stream):
            watch = Watch(self._guard, stream)
            text = "".join(block.text for block in reply.blocks if block.stream == stream)
            if finding := watch.feed(text) or watch.finish():
                return self._note(hit_of(finding, stream, self.steps))
        if finding := repeated_call(reply.calls, self._trail.requested.things, self._guard):
            self._note(hit_of(finding, "tool", self.steps))

    def _note(self, hit: Hit) -> None:
        if not self.hit:
            self.hit = hit
            self._chars_before = self.chars + hit.offset


def _written(reply: Entry) -> int:
    return sum(len(block.text) for block in reply.blocks if block.stream)
