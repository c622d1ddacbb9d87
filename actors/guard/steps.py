"""Finds loops across an agent's steps, by asking whether it still learns anything. Pure.

A `Trail` reads a conversation as moves, and `stuck` judges them. Every count here is a multiple of `repeats`,
which is 5 by default. `review` runs the whole guard over a conversation that has already happened.
"""

import dataclasses
import re
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from turnward.actors.guard.rules import MAX_SHOWN_UNIT, Finding
from turnward.actors.guard.signs import (
    RequestedRepeats,
    ResultKind,
    commands_in,
    fingerprint,
    is_go_on,
    kind_of,
    waits,
)
from turnward.actors.guard.watch import Watch
from turnward.protocol.conversation import (
    Block,
    Entry,
    Foreign,
    Image,
    ModelRequest,
    Stream,
    ToolOutput,
    ToolUse,
)
from turnward.protocol.events import Hit
from turnward.protocol.formats import entries_of, opening_of
from turnward.protocol.formats.base import NOTICE_MARK
from turnward.protocol.settings import GuardSettings

ENTRIES_A_STEP = 4
"""A call, its result, a word from the agent and a "go on"."""


@dataclass
class Move:
    """One step: what the agent did, and what came of it."""

    action: str
    tool: str
    """The names of its calls. Empty if it only wrote text."""
    acts: bool
    """It called a tool or wrote a command, and did not only talk."""
    results: list[str] = field(default_factory=list)
    failed: bool = False

    @cached_property
    def result(self) -> str:
        return "\n".join(self.results)

    @cached_property
    def outcome(self) -> int:
        return fingerprint(self.result)

    @cached_property
    def kind(self) -> ResultKind:
        return "failure" if self.failed else kind_of(self.result)

    @cached_property
    def waits(self) -> bool:
        return self.acts and waits(self.action)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(filter(str.isalpha, f"{self.result[:300]} {self.result[-300:]}".split()))

    def ends_like(self, other: "Move") -> bool:
        """Whether the results are the same, times and ids aside.

        Most differ in words, which is quick to see.
        """
        if self.result == other.result:
            return True
        apart = len(self._words) + len(other._words) - 2 * len(self._words & other._words)
        return apart <= max(4, len(self._words) // 2) and self.outcome == other.outcome

    def repeats(self, other: "Move") -> bool:
        return self.action == other.action and self.ends_like(other)


class Trail:
    """A conversation as the moves that an agent has made since a person last spoke."""

    def __init__(self, repeats: int, request: str = "") -> None:
        """`request` is what the person opened with, if the entries to come begin later than that."""
        self.longest = 8 * repeats
        self.moves: list[Move] = []
        self.requested = RequestedRepeats.of(request)
        self._awaiting: Move | None = None
        """The latest move, until the agent speaks again."""
        self._calls_tools = False
        self._has_replied = False
        self._heard: deque[int] = deque(maxlen=self.longest)

    def add(self, entry: Entry) -> None:
        if entry.role == "assistant":
            self._reply(entry)
        elif entry.role == "user":
            for output in entry.outputs:
                if self._awaiting:
                    self._awaiting.results.append(_content(output.blocks))
                    if output.error:
                        self._awaiting.failed = True
            if said := _content([block for block in entry.blocks if not isinstance(block, ToolOutput)]):
                self._hear(said)

    def _reply(self, entry: Entry) -> None:
        self._awaiting = None
        self._has_replied = True
        text = entry.text
        if calls := entry.calls:
            if not self._calls_tools:  # What came before was only talk.
                self._calls_tools = True
                self.moves = []
            action = "; ".join(sorted(map(canonical_call, calls)))
            self._awaiting = Move(action, " ".join(sorted({call.name for call in calls})), acts=True)
        elif text and not self._calls_tools and NOTICE_MARK not in text[-1_000:]:
            commands = commands_in(text)
            self._awaiting = Move(commands or text, "", acts=bool(commands))

        if self._awaiting:
            self.moves = [*self.moves[-self.longest :], self._awaiting]

    def _hear(self, said: str) -> None:
        """A user's message is a command's result, a program's prompt, or a person."""
        move = self._awaiting
        shape = hash(re.sub(r"\d+", "", said[:1_000]))
        automatic = is_go_on(said) or (shape in self._heard and not said.rstrip().endswith(("?", "？")))
        self._heard.append(shape)
        if move and not move.tool and not move.results and (move.acts or automatic):
            move.results.append(said)
            earlier = [other for other in self.moves[:-1] if other.action == move.action][-3:]
            steady = len(earlier) == 3 and all(map(earlier[0].ends_like, earlier[1:]))
            if steady and not automatic and not move.ends_like(earlier[0]):
                self.moves = []  # What always gave the same has given something else: perhaps a person spoke.
        elif automatic and self._has_replied:
            if move and not (is_go_on(said) and len(said) < 80):
                self._awaiting = dataclasses.replace(move, results=[*move.results, said])
                self.moves[-1] = self._awaiting
        else:
            self.moves = []
            self._awaiting = None
            self.requested = RequestedRepeats.of(said)


def canonical_call(call: ToolUse) -> str:
    """A call as text that is the same for the same call, however its JSON was laid out."""
    arguments = call.text
    with suppress(msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.encode(msgspec.json.decode(arguments), order="sorted").decode()
    return f"{call.name}({arguments})"


def _content(blocks: Sequence[Block]) -> str:
    """The blocks as text. A picture leaves a mark of its own, since a new one is news too."""
    unseen = (
        f"[file of {len(repr(block))}, {hash(repr(block)) % 10**9}]"
        for block in blocks
        if isinstance(block, Image | Foreign)
    )
    return "\n".join([*(block.text for block in blocks if block.text), *unseen])


LONGEST_CYCLE = 5
_SHOWN = 200


class StepLoop(NamedTuple):
    """A loop across an agent's steps."""

    finding: Finding
    earlier: int
    """How often it could have been found in the last few steps. That is how often the agent was told."""


def step_loop(trail: Trail, guard: GuardSettings) -> StepLoop | None:
    """The loop that the agent is in now, if any.

    It is read from the conversation, so it serves the proxy too.
    """
    if not guard.enabled:
        return None
    if not (finding := stuck(trail.moves, trail.requested, guard)):
        return None
    before = (trail.moves[:-back] for back in range(1, 2 * guard.repeats + guard.retries))
    found_before = [moves for moves in before if stuck(moves, trail.requested, guard)]
    return StepLoop(finding, len(found_before))


def trail_of(request: ModelRequest, guard: GuardSettings) -> Trail:
    """The last steps of a request's conversation. More is read only if the first window holds too few."""
    opening = opening_of(request)
    length = len(request.original.messages or ()) if request.original else len(request.entries)
    for entries_a_step in (2, ENTRIES_A_STEP):
        trail = Trail(guard.repeats, opening)
        window = entries_a_step * trail.longest
        for entry in entries_of(request, last=window):
            trail.add(entry)
        if length <= window or len(trail.moves) >= trail.longest - 1:
            break
    return trail


def stuck(moves: list[Move], requested: RequestedRepeats, guard: GuardSettings) -> Finding | None:
    """The finding, if the agent's last move shows that it is learning nothing."""
    if len(moves) < guard.repeats or not moves[-1].results:
        return None
    last = moves[-1]
    repeats = guard.repeats
    if not any(other.ends_like(move) for move in moves[-2:] for other in moves if other is not move):
        return None  # The usual case, and the cheap one.
    alike = [move.action for move in moves].count(last.action)
    asked_for = requested.times if last.kind == "failure" else requested.things
    if asked_for >= repeats and alike < asked_for + repeats:
        return None
    told_to_wait = requested.open_ended and last.kind != "failure"
    if told_to_wait or any(move.waits for move in moves[-2:]) or last.kind == "pending":
        return _waiting_in_vain(moves, 6 * repeats)
    return (
        _cycle(moves, repeats)
        or _nothing_new(moves, 2 * repeats)
        or _same_result(moves[-4 * repeats :], 2 * repeats)
    )


def _waiting_in_vain(moves: list[Move], needed: int) -> Finding | None:
    """Polling with waits goes on for as long as nothing fails."""
    recent = moves[-needed:]
    others = [move for move in recent if not move.repeats(recent[-1])]
    if len(recent) < needed or not all(move.repeats(others[-1]) for move in others):
        return None
    if any(move.waits for move in recent) and not any(move.kind == "failure" for move in recent):
        return None
    return _found("tool_cycle", recent[-1:], needed, f"has given the same result for {needed} steps")


def _cycle(moves: list[Move], repeats: int) -> Finding | None:
    """A new id may be the very point of a call that succeeds, so only a failure's are ignored here."""
    if not moves[-1].acts:
        return None
    steps = moves[::-1][: LONGEST_CYCLE * repeats]

    def same(a: Move, b: Move) -> bool:
        return a.repeats(b) and (a.result == b.result or a.kind == "failure")

    for period in range(1, LONGEST_CYCLE + 1):
        breaks = (i for i in range(period, len(steps)) if not same(steps[i], steps[i - period]))
        rounds = next(breaks, len(steps)) // period
        if rounds >= repeats:
            return _found(
                "tool_cycle", moves[-period:], rounds, f"gave the same result {rounds} times in a row"
            )
    return None


def _nothing_new(moves: list[Move], span: int) -> Finding | None:
    if not any(map(moves[-1].repeats, moves[:-1])):
        return None
    if all(move.kind == "bare" for move in moves[-span:]):  # A few keys can be pressed in any order.
        span *= 2
    recent = range(max(0, len(moves) - span), len(moves))
    old = [moves[place] for place in recent if any(map(moves[place].repeats, moves[:place]))]
    if len(old) < 0.8 * span:
        return None
    distinct = list({move.action: move for move in old}.values())
    what = f"came again and again: {len(old)} of the last {span} steps brought nothing new"
    return _found("tool_cycle", distinct, len(old), what)


def _same_result(moves: list[Move], needed: int) -> Finding | None:
    """Whatever is tried, the same comes of it."""
    last = moves[-1]
    trying = [last]
    alternates = len(moves) > 2 and last.tool == moves[-3].tool and not last.ends_like(moves[-2])
    if alternates and last.action not in {move.action for move in moves[:-1]}:
        trying.append(moves[-2])  # A new edit, after a test that may keep failing in the same way.
    for check in (move for move in trying if move.acts):
        same = [move for move in moves if move.tool == check.tool and move.ends_like(check)]
        if len(same) < needed or check.kind in ("bare", "pending"):
            continue
        jitters = [_roughly(move.action) for move in same].count(_roughly(check.action))
        if jitters >= needed or len(same) >= (needed if check.kind == "failure" else 1.8 * needed):
            return _found(
                "same_result", [check], len(same), f"and steps like it gave the same result {len(same)} times"
            )
    return None


def repeated_call(calls: Sequence[ToolUse], wanted: int, guard: GuardSettings) -> Finding | None:
    """One call, many times in a single reply."""
    if not guard.enabled or len(calls) < guard.repeats:
        return None
    [(call, copies)] = Counter(map(canonical_call, calls)).most_common(1)
    if copies < guard.repeats or copies <= wanted:
        return None
    summary = f"The call {_shortened(call)} was made {copies} times in one reply."
    return Finding("repeated_call", call[:MAX_SHOWN_UNIT], copies, 0, 0, summary)


def _roughly(action: str) -> str:
    return re.sub(r"[\W\d_]+", "", action[:2_000]).lower()


def _found(rule: str, moves: list[Move], repeats: int, what: str) -> Finding:
    unit = "; ".join(move.action for move in moves)
    summary = f"{_shortened(unit)} {what}. The last result: {_shortened(moves[-1].result) or 'nothing'}"
    return Finding(rule, unit[:MAX_SHOWN_UNIT], repeats, 0, 0, summary)


def _shortened(text: str) -> str:
    return " ".join(text[:_SHOWN].split()) + ("..." if len(text) > _SHOWN else "")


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
