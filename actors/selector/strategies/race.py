"""One ring, then more judgements only for the candidates that could still win."""

import math
from collections import Counter
from collections.abc import Iterator

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match

DOUBT = 1.15
"""A candidate is in the race while it trails by fewer standard errors than this."""
NEGLIGIBLE = 0.01
"""A standard error at which more judgements would teach nothing."""


class Race(Strategy):
    """One ring, and then more judgements only for the candidates that could still win."""

    def rounds(self) -> Iterator[list[Match]]:
        size = self.tally.candidates
        criteria = range(self.tally.criteria)
        ring = self.ring()
        met = Counter(ring)
        yield self.matches(ring, 1)
        left = size * (self.evaluations - 1) if self.evaluations else (3 * size) // 2 - 1
        while left:
            leader, *others = self.tally.ranking()
            places = min(left, max(1, size // 3))
            pairs = [(leader, other) for other in self._challengers(leader, others)[:places]]
            if not pairs:
                return
            # Of the two orders, the one that has been played less.
            pairs = [min(pair, pair[::-1], key=met.__getitem__) for pair in pairs]
            yield [Match(pair, criterion, met[pair]) for pair in pairs for criterion in criteria]
            met.update(pairs)
            left -= len(pairs)

    def _challengers(self, leader: int, others: list[int]) -> list[int]:
        """Those that could still win, closest first. One whose judgements all failed is closest."""
        tally = self.tally
        noise = self.tally.noise()
        behind: dict[int, float] = {}
        for other in others:
            top = tally.score(leader)
            score = tally.score(other)
            if top is None or score is None:
                behind[other] = 0.0
                continue
            error = noise * math.sqrt(1 / len(tally.marks[leader]) + 1 / len(tally.marks[other]))
            if error > NEGLIGIBLE:
                behind[other] = (top - score) / error
        return sorted((other for other in behind if behind[other] < DOUBT), key=behind.__getitem__)
