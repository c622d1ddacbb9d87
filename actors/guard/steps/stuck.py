"""When an agent is stuck. Every count here is a multiple of `repeats`, which is 5 by default."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from turnward.actors.guard.rules.base import MAX_SHOWN_UNIT, Finding
from turnward.actors.guard.steps.signs import RequestedRepeats
from turnward.actors.guard.steps.trail import ENTRIES_A_STEP, Move, Trail, canonical_call
from turnward.protocol.conversation import ModelRequest, ToolUse
from turnward.protocol.formats import entries_of, opening_of
from turnward.protocol.settings import GuardSettings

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
