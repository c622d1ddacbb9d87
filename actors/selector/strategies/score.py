"""One request that sees every candidate and names the best. It needs no logprobs."""

from collections.abc import Iterator

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.tally import Match, best_first


class Pick(Strategy):
    """The strategy `score`: one request that sees every candidate and names the best.

    It needs no logprobs.
    """

    mode = "pick"

    def rounds(self) -> Iterator[list[Match]]:
        yield [Match(tuple(range(self.tally.candidates)), None)]

    def ranking(self) -> list[int]:
        return best_first([marks[0].score if marks else None for marks in self.tally.marks])
