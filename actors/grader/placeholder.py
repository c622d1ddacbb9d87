"""Judgements for a dry run: the same for the same input, and meaningless."""

import random

from turnward.actors.grader.prompts import Prompt
from turnward.protocol.actor_messages import Judge, Judgement

REASON = "Dry run: a placeholder, not a judgement."


def placeholder(call: Judge, prompt: Prompt) -> Judgement:
    """A dry run's judgement. It is the same for the same input, and means nothing."""
    noise = random.Random(f"{call.repeat}{prompt.text}")
    values = [random.Random(slot).uniform(0.2, 0.65) + noise.uniform(-0.1, 0.1) for slot in call.slots.value]
    scores: list[float | None] = [*values]
    if call.mode == "pick":
        chosen = values.index(max(values))
        scores = [value if slot == chosen else None for slot, value in enumerate(values)]
    return Judgement(scores=scores, reasons=[REASON] * len(scores))
