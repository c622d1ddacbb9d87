"""The judgements bought so far. Pure."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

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
