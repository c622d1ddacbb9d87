"""Every pair on every criterion."""

import math
from collections.abc import Iterator
from itertools import combinations

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match

ROUND = 16_384
"""The most matches that are listed at once."""


class RoundRobin(Strategy):
    """Every pair on every criterion."""

    def most(self) -> int:
        return math.comb(self.tally.candidates, 2) * self.tally.criteria * (self.evaluations or 2)

    def rounds(self) -> Iterator[list[Match]]:
        # Nearest first, and turned by parity, so that slots stay balanced with an odd number of repeats
        # and a budget that cuts the round short has still seen every candidate.
        pairs = sorted(combinations(range(self.tally.candidates), 2), key=lambda p: p[1] - p[0])
        turned = [(a, b) if (a + b) % 2 else (b, a) for a, b in pairs]
        at_once = max(1, ROUND * len(turned) // self.most())
        for first in range(0, len(turned), at_once):
            yield self.matches(turned[first : first + at_once], self.evaluations or 2)
