"""Every pair on every criterion."""

from collections.abc import Iterator
from itertools import combinations

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match


class RoundRobin(Strategy):
    def rounds(self) -> Iterator[list[Match]]:
        # Nearest first, and turned by parity, so that slots stay balanced with an odd number of repeats
        # and a budget that cuts the round short has still seen every candidate.
        pairs = sorted(combinations(range(self.tally.candidates), 2), key=lambda p: p[1] - p[0])
        yield self.matches(((a, b) if (a + b) % 2 else (b, a) for a, b in pairs), self.evaluations or 2)
