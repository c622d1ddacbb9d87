"""The Probabilistic Pivot Tournament of LLM-as-a-Verifier."""

import math
from collections.abc import Iterator
from itertools import combinations

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match, best_first


class Pivot(Strategy):
    """The Probabilistic Pivot Tournament of LLM-as-a-Verifier: a ring, then the best few meet the rest."""

    def most(self) -> int:
        size = self.tally.candidates
        rest = max(0, size - (self.pivots or 2))
        pairs = min(size + math.comb(size, 2) - math.comb(rest, 2), math.comb(size, 2))
        return pairs * self.tally.criteria * (self.evaluations or 2)

    def rounds(self) -> Iterator[list[Match]]:
        repeats = self.evaluations or 2
        ring = self.ring()
        yield list(dict.fromkeys(self.matches(ring, repeats)))
        ranking = self.ranking()
        count = self.pivots or 2
        pivots = ranking[:count]
        rest = ranking[count:]
        met = set(map(frozenset, ring))
        pairs = [(p, other) for p in pivots for other in rest] + list(combinations(pivots, 2))
        fresh = [pair for pair in pairs if frozenset(pair) not in met]
        # Turned in alternation, so that no pivot keeps one slot.
        yield self.matches(((b, a) if i % 2 else (a, b) for i, (a, b) in enumerate(fresh)), repeats)

    def ranking(self) -> list[int]:
        return best_first(self.tally.preferences())
