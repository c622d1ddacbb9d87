"""Judgements for a dry run: the same for the same input, and meaningless."""

import random

from turnward.actors.grader.prompts import Prompt
from turnward.protocol.calls import Judge, Judgement

REASON = "Dry run: a placeholder, not a judgement."


def placeholder(call: Judge, prompt: Prompt) -> Judgement:
    noise = random.Random(f"{call.repeat}{prompt.text}")
    scores: list[float | None] = []
    values = [random.Random(slot).uniform(0.2, 0.65) + noise.uniform(-0.1, 0.1) for slot in call.slots.value]
    for slot, value in enumerate(values):
        scores.append(value if call.mode != "pick" or slot == values.index(max(values)) else None)
    return Judgement(scores=scores, reasons=[REASON] * len(scores))
