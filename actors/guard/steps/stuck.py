"""The rules that judge an agent's moves. Every count is a multiple of `repeats`, which is 5 by default."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from turnward.actors.guard.rules import MAX_SHOWN_UNIT
from turnward.actors.guard.steps.harnesses import bare_result
from turnward.actors.guard.steps.moves import LONG_RESULT, Action, Move, at_once, canonical_call
from turnward.actors.guard.steps.signs import RequestedRepeats, commands_in
from turnward.actors.guard.steps.trail import Moves, Trail, without_last_talk
from turnward.protocol.conversation import Entry, ModelRequest, ToolUse, readable
from turnward.protocol.formats import entries_of
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings

LONGEST_CYCLE = 5
DRIFT_FACTOR = 4
"""A wait whose result changes only in its numbers is given this many times `wait_steps`."""
QUOTED_ENTRIES = 40
"""How far back the words for a loop are looked for."""
_SHOWN = 200


class Loop(NamedTuple):
    """What a rule found, before it is put into words."""

    rule: str
    repeated: Sequence[Move]
    repeats: int
    what: str
    """Follows the repeated steps in a sentence."""


def loop_in(trail: Trail, guard: GuardSettings, back: int = 0) -> Loop | None:
    """The loop that the agent is in now, or was in `back` steps ago."""
    moves = trail.moves[: max(0, len(trail.moves) - back)]
    if loop := _judged(moves, trail.requested, guard):
        return loop
    if trail.calls_tools and len(calls := without_last_talk(moves)) < len(moves):
        return _judged(calls, trail.requested, guard)
    return None


def finding_in(trail: Trail, request: ModelRequest, guard: GuardSettings) -> Finding | None:
    """The loop that the agent is in now, in the words of the request that the trail has just read."""
    loop = loop_in(trail, guard)
    return finding_of(loop, entries_of(request, last=QUOTED_ENTRIES)) if loop else None


def times_found_before(trail: Trail, guard: GuardSettings) -> int:
    """How often a loop could have been found in the last few steps. That is how often the agent was told."""
    return len([back for back in range(1, 2 * guard.repeats + guard.retries) if loop_in(trail, guard, back)])


def _judged(moves: Moves, requested: RequestedRepeats, guard: GuardSettings) -> Loop | None:
    repeats = guard.repeats
    if not guard.enabled or len(moves) < repeats or _was_asked_for(moves, requested, repeats):
        return None
    told_to_wait = requested.open_ended and not moves[-1].failed
    if (loop := _waiting_in_vain(moves, guard, told_to_wait=told_to_wait)) or told_to_wait:
        return loop
    return (
        _cycle(moves, repeats)
        or _nothing_new(moves, 2 * repeats)
        or _same_result(moves, 2 * repeats)
        or _failing_in_turn(moves, 2 * repeats - 1)
        or _one_cause(moves, 3 * repeats)
        or _no_new_lines(moves, 3 * repeats)
    )


def _was_asked_for(moves: Moves, requested: RequestedRepeats, repeats: int) -> bool:
    """A count of things excuses steps that make them, which a failure and a long text do not."""
    last = moves[-1]
    may_make_things = not last.failed and last.result.size < LONG_RESULT
    things = requested.things
    if last.result.exact == moves[-2].result.exact:  # "The 404 errors" asks for no repeats.
        things = min(things, 10 * repeats)
    wanted = max(requested.times, things if may_make_things else 0)
    done = max(last.idle + 1, len([move for move in moves if move.action.exact == last.action.exact]))
    return wanted >= repeats and done < wanted + repeats


def _is_waiting(moves: Sequence[Move]) -> bool:
    """Whether each round of these steps has a wait in it. Only `_waiting_in_vain` judges those."""
    return (LONGEST_CYCLE + 1) * len([move for move in moves if move.waits]) >= len(moves)


def _waiting_in_vain(moves: Moves, guard: GuardSettings, *, told_to_wait: bool) -> Loop | None:
    """The ceilings of a wait. The highest is for one that lets time pass, and in which nothing fails."""
    last = moves[-1]
    recent = moves[-2 * LONGEST_CYCLE :]
    if not (told_to_wait or _is_waiting(recent)):
        return None
    is_calm = any(move.action.sleeps for move in recent) and not any(move.failed for move in recent)
    ceiling = guard.wait_steps if is_calm else min(guard.wait_steps, 6 * guard.repeats)
    if (steps := last.idle + 1) >= ceiling:
        return Loop("tool_cycle", [last], steps, f"has given the same result for {steps} steps")
    if (steps := last.drifting + 1) >= DRIFT_FACTOR * guard.wait_steps:
        return Loop("tool_cycle", [last], steps, f"has been waited on for {steps} steps")
    return None


def _cycle(moves: Moves, repeats: int) -> Loop | None:
    """A new id may be the very point of a call that succeeds, so only a failure's are ignored here."""
    last = moves[-1]
    if not last.seen or not (last.action.acts or last.result.prompts or last.failed):
        return None
    steps = moves[::-1]

    def same(one: Move, other: Move) -> bool:
        return one.repeats(other) and (one.failed or one.result.exact == other.result.exact)

    for period in range(1, LONGEST_CYCLE + 1):
        breaks = (at for at in range(period, len(steps)) if not same(steps[at], steps[at - period]))
        rounds = next(breaks, len(steps)) // period
        cycle = moves[-period:]
        if rounds >= repeats and not _is_waiting(cycle):
            how = "gave the same result" if last.action.acts else "was said"
            return Loop("tool_cycle", cycle, rounds, f"{how} {rounds} times in a row")
    return None


def _nothing_new(moves: Moves, span: int) -> Loop | None:
    """A long way that is gone over once more may lead to something new. A few steps, or failures, do not."""
    if all(move.result.kind == "bare" for move in moves[-span:]):  # A few keys can be pressed in any order.
        span *= 2
    old = [move for move in moves[-span:] if move.seen]
    if len({move.action.exact for move in old}) >= LONGEST_CYCLE:
        old = [move for move in old if move.seen > 1 or move.failed]
    if not (old and old[-1] is moves[-1]):
        return None
    if len(old) < 0.8 * span or _is_waiting(moves[-span:]):
        return None
    what = f"came again and again: {len(old)} of the last {span} steps brought nothing new"
    return Loop("tool_cycle", list({move.action.exact: move for move in old}.values()), len(old), what)


def _same_result(moves: Moves, needed: int) -> Loop | None:
    """Whatever is tried, the same comes of it. Waits and work on new files are given five times as long."""
    last = moves[-1]
    recent = moves[-2 * needed :]
    on_new_files = [move for move in recent if move.breaks_ground]
    is_patient = _is_waiting(recent) or len(on_new_files) >= len(recent) / 4
    checks = [last]
    if not last.seen and len(moves) > 2 and last.action.tool == moves[-3].action.tool:
        checks.append(moves[-2])  # A new edit, after a test that may keep failing in the same way.
    for check in checks:
        same = [move for move in (moves if is_patient else recent) if _gave_the_same(move, check)]
        if is_patient:
            is_a_loop = check.result.is_an_error and len(same) >= 5 * needed
        else:
            is_a_loop = len(same) >= needed and (check.failed or _asks_in_vain(same, needed))
        if is_a_loop:
            return Loop(
                "same_result", [check], len(same), f"and steps like it gave the same result {len(same)} times"
            )
    return None


def _gave_the_same(move: Move, check: Move) -> bool:
    return (
        move.action.acts
        and move.action.tool == check.action.tool
        and move.result.outcome == check.result.outcome
    )


def _asks_in_vain(same: list[Move], needed: int) -> bool:
    """Of results that are no failure: one page for calls that barely differ, or nothing for each rewording.

    A check that keeps passing is one call, and a list that is looked up has a short answer for each item.
    """
    last = same[-1]
    if last.action.changes or len({move.action.exact for move in same}) < needed / 2:
        return False
    are_many = len(same) >= 1.8 * needed
    if last.result.line_count > 2 and last.result.kind != "bare":
        barely_differ = [move for move in same if move.action.rough == last.action.rough]
        return are_many or len(barely_differ) >= needed
    return are_many and last.result.kind == "absence" and last.action.is_a_phrase


def _failing_in_turn(moves: Moves, needed: int) -> Loop | None:
    """Every attempt gets one of the same two failures. Two attempts in strict turn are left to `_cycle`."""
    recent = moves[-needed:]
    if not _all_fail(recent, needed) or len({move.result.outcome for move in recent}) > 2:
        return None
    if all(map(Move.repeats, recent, recent[2:])):
        return None
    return Loop("same_result", recent[-1:], needed, f"is the last of {needed} steps that all failed alike")


def _all_fail(moves: Moves, needed: int) -> bool:
    in_vain = [move for move in moves if move.failed and move.action.acts and not move.breaks_ground]
    return len(in_vain) >= needed and not _is_waiting(moves)


def _one_cause(moves: Moves, needed: int) -> Loop | None:
    """Every step fails, and the errors say only a few things between them.

    One tool that fails for each item may be working through a list, so that takes twice as long.
    """
    is_one_tool = len({move.action.verb for move in moves[-needed:]}) == 1
    if is_one_tool and moves[-1].action.writes:  # It edits and tests in one, and gets a new error.
        return None
    if is_one_tool and not moves[-1].action.changes:
        needed *= 2
    recent = moves[-needed:]
    if not (_all_fail(recent, needed) and all(move.result.is_an_error for move in recent)):
        return None
    if len({move.result.cause for move in recent}) > LONGEST_CYCLE:
        return None
    return Loop("same_result", recent[-1:], needed, f"is the last of {needed} steps that all failed alike")


def _no_new_lines(moves: Moves, span: int) -> Loop | None:
    """Long results show only what has been shown before, however they are asked for."""
    stale = [move for move in moves[-span:] if move.is_stale]
    if moves[-1].novelty > 0.5 or len(stale) < 0.8 * span or _is_waiting(moves[-span:]):
        return None
    what = f"and steps like it brought nothing new in {len(stale)} of the last {span} steps"
    return Loop("same_result", moves[-1:], len(stale), what)


def finding_of(loop: Loop, entries: Sequence[Entry]) -> Finding:
    """Put a loop into words. Moves hold none, so they come from the entries that the request still has."""
    actions: dict[int, str] = {}
    last_result = ""
    for entry in entries:
        if entry.calls:
            shown = "; ".join(sorted(map(canonical_call, entry.calls)))
            actions[at_once([*map(Action.of_call, entry.calls)]).exact] = shown
        elif entry.role == "assistant":
            actions[Action.of_text(entry.text, may_act=False).exact] = entry.text
            actions[Action.of_text(entry.text, may_act=True).exact] = commands_in(entry.text) or entry.text
        elif entry.role == "user":
            results = [readable(output.blocks) for output in entry.outputs] or [entry.text]
            last_result = bare_result(results[-1])
    known = [actions[move.action.exact] for move in loop.repeated if move.action.exact in actions]
    unit = "; ".join(known) or "An earlier step"
    acts = loop.repeated[-1].action.acts
    summary = f"{_shortened(unit)} {loop.what}." if acts else f'"{_shortened(unit)}" {loop.what}.'
    if acts and (known or any(entry.outputs for entry in entries)):
        summary += f" The last result: {_shortened(last_result) or 'nothing'}"
    return Finding(loop.rule, unit[:MAX_SHOWN_UNIT], loop.repeats, 0, 0, summary)


def repeated_call(calls: Sequence[ToolUse], wanted: int, guard: GuardSettings) -> Finding | None:
    """One call, many times in a single reply."""
    if not guard.enabled or len(calls) < guard.repeats:
        return None
    [(call, copies)] = Counter(map(canonical_call, calls)).most_common(1)
    if copies < guard.repeats or copies <= wanted:
        return None
    summary = f"The call {_shortened(call)} was made {copies} times in one reply."
    return Finding("repeated_call", call[:MAX_SHOWN_UNIT], copies, 0, 0, summary)


def _shortened(text: str) -> str:
    return " ".join(text[:_SHOWN].split()) + ("..." if len(text) > _SHOWN else "")
