"""Loops across an agent's steps: the same calls with the same results. Pure."""

from typing import NamedTuple

import msgspec

from turnward.actors.guard.rules.base import MAX_SHOWN_UNIT, Finding
from turnward.protocol.conversation import Entry, ModelRequest
from turnward.protocol.formats import entries_of
from turnward.protocol.settings import GuardSettings

LONGEST_CYCLE = 5
_Step = list[tuple[str, str, str]]


class StepLoop(NamedTuple):
    finding: Finding
    overrun: int
    """How many steps ago it could first have been found."""


def step_loop(request: ModelRequest, guard: GuardSettings) -> StepLoop | None:
    """Read from the conversation alone, so it serves a proxy's client, who keeps the history, too."""
    most = LONGEST_CYCLE * guard.repeats + guard.retries
    entries = entries_of(request, last=8 * most) if guard.enabled else []
    if not entries or not entries[-1].outputs:
        return None
    steps = _latest_steps(entries, most)
    for period in range(1, LONGEST_CYCLE + 1):
        run = next((i for i in range(period, len(steps)) if steps[i] != steps[i - period]), len(steps))
        if run >= period * guard.repeats:
            unit = "; ".join(f"{name}({args})" for step in steps[:period][::-1] for name, args, _ in step)
            finding = Finding("tool_cycle", unit[:MAX_SHOWN_UNIT], run // period, 0, 0)
            return StepLoop(finding, run - period * guard.repeats)
    return None


def _latest_steps(entries: list[Entry], most: int) -> list[_Step]:
    """Newest first, back to the last time that the model answered without a tool."""
    steps: list[_Step] = []
    results: dict[str, str] = {}
    for entry in reversed(entries):
        results |= {output.call_id: repr(output.blocks) for output in entry.outputs}
        if entry.role == "assistant":
            if not entry.calls or len(steps) == most:
                break
            steps.append(sorted((c.name, _canonical(c.text), results.get(c.id, "")) for c in entry.calls))
            results = {}
    return steps


def _canonical(arguments: str) -> str:
    try:
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted").decode()
    except (msgspec.DecodeError, RecursionError):
        return arguments
