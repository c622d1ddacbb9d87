"""Each candidate by itself: for a verifier that takes one a prompt, or a pool of one."""

from collections.abc import Iterator

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match


class Alone(Strategy):
    """Each candidate by itself: for a verifier that takes one a prompt, or for a pool of one."""

    def most(self) -> int:
        return self.tally.candidates * self.tally.criteria * (self.evaluations or 1)

    def rounds(self) -> Iterator[list[Match]]:
        yield [
            Match((candidate,), criterion, repeat)
            for repeat in range(self.evaluations or 1)
            for criterion in range(self.tally.criteria)
            for candidate in range(self.tally.candidates)
        ]
