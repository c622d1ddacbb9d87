"""A knockout: n-1 matches of one request each. It needs no logprobs."""

from collections import Counter
from collections.abc import Iterator

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match


class Tournament(Strategy):
    """A knockout: n-1 matches of one request each. It needs no logprobs."""

    mode = "duel"

    def rounds(self) -> Iterator[list[Match]]:
        standing = self.rng.sample(range(self.tally.candidates), self.tally.candidates)
        firsts: Counter[int] = Counter()
        """Times in the first slot, less times in the second."""
        while len(standing) > 1:
            pairs = zip(standing[::2], standing[1::2], strict=False)
            matches = [Match(tuple(sorted(pair, key=firsts.__getitem__)), None) for pair in pairs]
            yield matches
            firsts.update(match.slots[0] for match in matches)
            firsts.subtract(match.slots[1] for match in matches)
            # A bye goes first, so that nobody gets two in a row.
            standing = standing[2 * len(matches) :] + [self._winner(match) for match in matches]

    def ranking(self) -> list[int]:
        """The unbeaten first, by their wins. A match that failed is nobody's win and nobody's loss."""
        wins = Counter(self._winner(match) for match in self.tally.results)
        played = self.tally.marks
        return sorted(range(len(played)), key=lambda i: (not wins[i], len(played[i]) > wins[i], -wins[i]))

    def _winner(self, match: Match) -> int:
        """Who goes on: after a failed match one that has won before, and after a tie the earlier."""
        grades = self.tally.results.get(match) or [len(self.tally.marks[i]) for i in match.slots]
        return max(zip(match.slots, grades, strict=True), key=lambda pair: (pair[1], -pair[0]))[0]
