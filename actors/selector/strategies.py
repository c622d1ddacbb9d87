"""The ways of choosing which judgements to buy, and the tally of what those said. Pure.

A strategy is a class here, a line in `STRATEGIES`, and a `StrategyName` in the settings.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from random import Random
from statistics import fmean
from typing import ClassVar, NamedTuple

from turnward.protocol.actor_messages import Mode
from turnward.protocol.settings import StrategyName

UNKNOWN_NOISE = 0.25


class Match(NamedTuple):
    """One request to the verifier."""

    slots: tuple[int, ...]
    criterion: int | None
    """None means all criteria at once."""
    repeat: int = 0


class Mark(NamedTuple):
    """What one match said of one candidate."""

    match: Match
    slot: int
    score: float
    reason: str


class Tally:
    """What the judgements so far said of each candidate, corrected for the verifier's liking for one slot."""

    def __init__(self, candidates: int, criteria: int) -> None:
        self.candidates = candidates
        self.criteria = criteria
        self.results: dict[Match, Sequence[float | None]] = {}
        self.marks: list[list[Mark]] = [[] for _ in range(candidates)]
        self._cells: dict[tuple[int, int | None], list[Mark]] = {}

    def add(self, match: Match, scores: Sequence[float | None], reasons: Sequence[str]) -> None:
        self.results[match] = scores
        vars(self).pop("bias", None)  # It is cached, and must be worked out again.
        for slot, (candidate, score) in enumerate(zip(match.slots, scores, strict=True)):
            if score is not None:
                mark = Mark(match, slot, score, reasons[slot])
                self.marks[candidate].append(mark)
                self._cells.setdefault((candidate, match.criterion), []).append(mark)

    @cached_property
    def bias(self) -> float:
        """How much more a candidate gets in the first slot than the same one gets in the second."""
        gaps = []
        for cell in self._cells.values():
            first = [mark.score for mark in cell if mark.slot == 0]
            second = [mark.score for mark in cell if mark.slot == 1]
            if first and second:
                gaps.append(fmean(first) - fmean(second))
        return fmean(gaps) if gaps else 0.0

    def noise(self) -> float:
        """How far the grades of one candidate on one criterion scatter, slot bias aside."""
        cells = [self._unbiased(cell) for cell in self._cells.values()]
        squares = sum(len(cell) * (fmean(s * s for s in cell) - fmean(cell) ** 2) for cell in cells)
        freedom = sum(len(cell) - 1 for cell in cells) - 1
        return math.sqrt(max(squares, 0) / freedom) if freedom > 0 else UNKNOWN_NOISE

    def on(self, candidate: int, criterion: int) -> float | None:
        cell = self._cells.get((candidate, criterion))
        return min(1.0, max(0.0, fmean(self._unbiased(cell)))) if cell else None

    def ranking(self) -> list[int]:
        return best_first([self.score(candidate) for candidate in range(self.candidates)])

    def _unbiased(self, cell: list[Mark]) -> list[float]:
        return [mark.score + self.bias * (mark.slot - 0.5) for mark in cell]

    def score(self, candidate: int) -> float | None:
        scores = [s for k in range(self.criteria) if (s := self.on(candidate, k)) is not None]
        return fmean(scores) if scores else None

    def preferences(self) -> list[float | None]:
        """Each candidate's mean of sigmoid(its reward - its opponent's), over the opponents it met."""
        gaps: dict[tuple[int, int], list[float]] = {}
        for match, scores in self.results.items():
            if len(scores) == 2 and scores[0] is not None and scores[1] is not None:
                a, b = match.slots
                gaps.setdefault((a, b), []).append(scores[0] - scores[1])
                gaps.setdefault((b, a), []).append(scores[1] - scores[0])
        wins: list[list[float]] = [[] for _ in range(self.candidates)]
        for (candidate, _), gap in gaps.items():
            wins[candidate].append(1 / (1 + math.exp(-fmean(gap))))
        return [fmean(won) if won else None for won in wins]


def best_first(values: Sequence[float | None]) -> list[int]:
    """The places of the values, highest first. None comes last, and ties go to the earlier."""

    def rank(place: int) -> float:
        value = values[place]
        return math.inf if value is None else -round(value, 12)

    return sorted(range(len(values)), key=rank)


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


class Pick(Strategy):
    """The strategy `score`: one request that sees every candidate and names the best.

    It needs no logprobs.
    """

    mode = "pick"

    def rounds(self) -> Iterator[list[Match]]:
        yield [Match(tuple(range(self.tally.candidates)), None)]

    def ranking(self) -> list[int]:
        return best_first([marks[0].score if marks else None for marks in self.tally.marks])


STRATEGIES: dict[StrategyName, type[Strategy]] = {
    "race": Race,
    "round_robin": RoundRobin,
    "pivot": Pivot,
    "tournament": Tournament,
    "score": Pick,
}
