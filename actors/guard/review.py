"""The guard over a conversation that has already happened. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from turnward.actors.guard.rules.base import Finding
from turnward.actors.guard.steps.stuck import repeated_call, stuck
from turnward.actors.guard.steps.trail import Trail
from turnward.actors.guard.watch import Watch
from turnward.protocol.conversation import Entry, Stream
from turnward.protocol.events import Hit
from turnward.protocol.settings import GuardSettings


class Review(NamedTuple):
    """What the guard would have done with a recorded conversation or text."""

    hit: Hit | None
    """The first that a gateway would have had. Its `step` counts the assistant's replies, from 1."""
    steps: int
    chars: int
    """How many characters the model wrote."""
    chars_after: int
    """How many of them came after the hit."""


def review(entries: Sequence[Entry], guard: GuardSettings) -> Review:
    trail = Trail(guard.repeats)
    hit = None
    steps = 0
    chars = 0
    chars_before = 0
    for entry in entries:
        if entry.role == "assistant":
            hit = hit or _across_steps(trail, guard, steps)
            steps += 1
            written = sum(len(block.text) for block in entry.blocks if block.stream)
            if not hit:
                hit = _within(entry, trail, guard, steps)
                chars_before = chars + (hit.offset if hit else written)
            chars += written
        if not hit:
            trail.add(entry)
    hit = hit or _across_steps(trail, guard, steps)
    return Review(hit, steps, chars, chars - chars_before)


def hit_of(finding: Finding, stream: Stream, step: int = 0) -> Hit:
    return Hit(stream=stream, step=step, cancelled=True, **finding._asdict())


def _across_steps(trail: Trail, guard: GuardSettings, step: int) -> Hit | None:
    finding = stuck(trail.moves, trail.requested, guard) if guard.enabled else None
    return hit_of(finding, "tool", step) if finding else None


def _within(reply: Entry, trail: Trail, guard: GuardSettings, step: int) -> Hit | None:
    for stream in dict.fromkeys(block.stream for block in reply.blocks if block.stream):
        watch = Watch(guard, stream)
        text = "".join(block.text for block in reply.blocks if block.stream == stream)
        if finding := watch.feed(text) or watch.finish():
            return hit_of(finding, stream, step)
    finding = repeated_call(reply.calls, trail.requested.things, guard)
    return hit_of(finding, "tool", step) if finding else None
