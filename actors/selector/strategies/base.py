"""What a strategy is."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import ClassVar

from turnward.actors.selector.tally import Match, Tally
from turnward.protocol.actor_messages import Mode


class Strategy:
    """Which judgements to buy, as a pure schedule.

    Each round that it yields is in the tally before it goes on.
    """

    mode: ClassVar[Mode] = "grade"

    def __init__(self, tally: Tally, rng: Random, evaluations: int | None, pivots: int | None) -> None:
        self.tally = tally
        self.rng = rng
        self.evaluations = evaluations
        self.pivots = pivots

    def rounds(self) -> Iterator[list[Match]]:
        """The matches to buy, a round at a time. Those of one round are bought together."""
        raise NotImplementedError

    def most(self) -> int:
        """The most judgements that its rounds can hold."""
        return self.tally.candidates * self.tally.criteria * (self.evaluations or 3)

    def ranking(self) -> list[int]:
        """Best first, from whatever has been bought: a budget can end the schedule at any point."""
        return self.tally.ranking()

    def ring(self) -> list[tuple[int, int]]:
        """Random pairs that put each candidate once in each slot."""
        order = self.rng.sample(range(self.tally.candidates), self.tally.candidates)
        return list(zip(order, order[1:] + order[:1], strict=True))

    def matches(self, pairs: Iterable[tuple[int, int]], repeats: int) -> list[Match]:
        """Each pair on each criterion, changing slots with each repeat."""
        return [
            Match((b, a) if repeat % 2 else (a, b), criterion, repeat)
            for a, b in pairs
            for repeat in range(repeats)
            for criterion in range(self.tally.criteria)
        ]
