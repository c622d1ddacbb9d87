"""Totals by the minute, and what they come to over an hour, a day or a week. Pure."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

Period = Literal["hour", "day", "week"]


class Chart(NamedTuple):
    """How long a period is, and how it is divided."""

    minutes: int
    minutes_a_bar: int


CHARTS: dict[Period, Chart] = {"hour": Chart(60, 1), "day": Chart(1_440, 30), "week": Chart(10_080, 180)}


class Minute(Struct):
    """Turns count in the minute in which they ended. A sum of minutes has the `start` of its first."""

    start: int
    turns: int = 0
    cut: int = 0
    failed: int = 0
    tokens: int = 0
    cost: float = 0

    def add(self, other: "Minute") -> None:
        self.turns += other.turns
        self.cut += other.cut
        self.failed += other.failed
        self.tokens += other.tokens
        self.cost += other.cost


def sum_of(minutes: Sequence[Minute]) -> Minute:
    total = Minute(minutes[0].start)
    for minute in minutes:
        total.add(minute)
    return total


def bars_of(minutes: Sequence[Minute], period: Period) -> list[Minute]:
    width = CHARTS[period].minutes_a_bar
    return [sum_of(minutes[first : first + width]) for first in range(0, len(minutes), width)]
