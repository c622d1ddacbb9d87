"""The judgements bought so far. Pure."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple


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
    def __init__(self, candidates: int, criteria: int) -> None:
        self.candidates, self.criteria = candidates, criteria
        self.results: dict[Match, Sequence[float | None]] = {}
        self.marks: list[list[Mark]] = [[] for _ in range(candidates)]

    def add(self, match: Match, scores: Sequence[float | None], reasons: Sequence[str]) -> None:
        self.results[match] = scores
        for slot, (candidate, score) in enumerate(zip(match.slots, scores, strict=True)):
            if score is not None:
                self.marks[candidate].append(Mark(match, slot, score, reasons[slot]))

    def on(self, candidate: int, criterion: int) -> float | None:
        """Each slot weighs the same however often it was held, which cancels slot bias."""
        by_slot: dict[int, list[float]] = {}
        for mark in self.marks[candidate]:
            if mark.match.criterion == criterion:
                by_slot.setdefault(mark.slot, []).append(mark.score)
        return fmean(fmean(scores) for scores in by_slot.values()) if by_slot else None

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
    """Candidates with no value come last, and ties go to the earlier one."""
    return sorted(range(len(values)), key=lambda i: math.inf if (v := values[i]) is None else -round(v, 12))
