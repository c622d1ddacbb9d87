"""Loops across an agent's steps: the same calls with the same results. Pure."""

from typing import NamedTuple

import msgspec

from turnward.actors.guard.rules.base import MAX_SHOWN_UNIT, Finding
from turnward.protocol.chat import Message
from turnward.protocol.settings import GuardSettings

LONGEST_CYCLE = 5
_Step = list[tuple[str, str, str]]


class StepLoop(NamedTuple):
    finding: Finding
    overrun: int
    """How many steps ago it could first have been found."""


def step_loop(messages: list[Message], guard: GuardSettings) -> StepLoop | None:
    """Read from the conversation alone, so it serves a proxy's client, who keeps the history, too."""
    if not guard.enabled or not messages or messages[-1].role != "tool":
        return None
    steps = _latest_steps(messages, LONGEST_CYCLE * guard.repeats + guard.retries)
    for period in range(1, LONGEST_CYCLE + 1):
        run = next((i for i in range(period, len(steps)) if steps[i] != steps[i - period]), len(steps))
        if run >= period * guard.repeats:
            unit = "; ".join(f"{name}({args})" for step in steps[:period][::-1] for name, args, _ in step)
            finding = Finding("tool_cycle", unit[:MAX_SHOWN_UNIT], run // period, 0, 0)
            return StepLoop(finding, run - period * guard.repeats)
    return None


def _latest_steps(messages: list[Message], most: int) -> list[_Step]:
    """Newest first, back to the last time that the model answered without a tool."""
    steps: list[_Step] = []
    results: dict[str | None, str] = {}
    for message in reversed(messages):
        if message.role == "tool":
            results[message.tool_call_id] = repr(message.content)
        elif message.role == "assistant":
            if not message.tool_calls or len(steps) == most:
                break
            calls = ((call.function, results.get(call.id, "")) for call in message.tool_calls)
            steps.append(sorted((f.name, _canonical(f.arguments), result) for f, result in calls))
            results = {}
    return steps


def _canonical(arguments: str) -> str:
    try:
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted").decode()
    except (msgspec.DecodeError, RecursionError):
        return arguments
