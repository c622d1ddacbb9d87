"""How each way of choosing did over all the questions, how sure that is, and which to use."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from turnward.protocol.results import Spend
from turnward.runtime.doors.cli.evaluation.replay import Comparisons, Played, Way, mean_of

Z = 1.96
SIGNIFICANT = 0.05


class MethodSummary(Struct):
    """How one way of choosing did over all the questions. Spending is the mean for one question."""

    method: str
    accuracy: float
    low: float
    high: float
    """Wilson's 95% interval."""
    samples: float
    tokens: float
    cost: float | None
    seconds: float
    p_value: float
    """Of its difference from one sample of the strong model, by McNemar's exact test."""
    model: str | None
    n: int
    accept: float | None

    @property
    def kind(self) -> str:
        """Its method, whichever the model."""
        return self.method.partition(" with ")[0]


class Troubles(Struct):
    """What went wrong in a run. Each makes its figures say less than they seem to."""

    samples: int = 0
    """Of all these, the next four went wrong."""
    cut_samples: int = 0
    lost_samples: int = 0
    without_an_answer: int = 0
    checks_timed_out: int = 0
    too_hard_to_compare: int = 0
    """Questions in which Math-Verify ran out of time."""
    grades: int = 0
    """Of all these, the next two went wrong."""
    failed_grades: int = 0
    weak_grades: int = 0
    checks_not_run: int = 0
    """Questions that were left out for that."""
    grading_error: str | None = None
    fault_of_all: str | None = None
    """What a check said of one sample, if every sample failed a check."""

    @property
    def nothing_was_graded(self) -> bool:
        return 0 < self.grades == self.failed_grades


class Evaluation(Struct, kw_only=True):
    """The whole result of `eval`, as `--json` prints it."""

    questions: int
    failed: int
    """Questions that are in no figure: they failed, or the run ended before them."""
    methods: list[MethodSummary]
    usage: Spend
    currency: str
    over_n: list[MethodSummary]
    over_accept: list[MethodSummary]
    trouble: Troubles
    advice: str | None = None
    """The method to use. None if the run was too broken to say."""
    output: str | None = None

    @property
    def baseline(self) -> MethodSummary:
        return next(row for row in self.methods if row.method == "one")

    @property
    def is_priced(self) -> bool:
        return all(row.cost is not None for row in self.methods) and any(row.cost for row in self.methods)

    @property
    def usable(self) -> list[MethodSummary]:
        return [row for row in self.methods if row.kind != "best possible"]

    def most_accurate(self) -> MethodSummary:
        return max(self.usable, key=lambda row: row.accuracy)

    def cheaper_than(self, advised: MethodSummary) -> MethodSummary | None:
        """The most accurate of those that cost less, and show no real loss against one sample."""
        cheaper = [row for row in self.usable if self.price_of(row) < self.price_of(advised)]
        no_worse = [row for row in cheaper if row is not self.baseline and not self._is_a_real_loss(row)]
        return max(no_worse, key=lambda row: row.accuracy, default=None) if self.is_priced else None

    def _is_a_real_loss(self, row: MethodSummary) -> bool:
        return row.p_value < SIGNIFICANT and row.accuracy < self.baseline.accuracy

    def price_of(self, row: MethodSummary) -> float:
        """In money if every method has a cost, and otherwise in tokens."""
        return (row.cost or 0) if self.is_priced else row.tokens

    def best_buy(self) -> MethodSummary:
        """The most accurate of the real gains. With none, the cheapest that did as well as one sample."""
        as_good = [row for row in self.usable if row.accuracy >= self.baseline.accuracy]
        if gains := [row for row in as_good if row.p_value < SIGNIFICANT]:
            return max(gains, key=lambda row: (row.accuracy, -self.price_of(row)))
        if not self.is_priced:  # One model's tokens are not another's.
            return self.baseline
        return min([self.baseline, *as_good], key=self.price_of)


def summarise(
    ways: Sequence[Way], trials: Sequence[Mapping[Way, Played]], comparisons: Comparisons
) -> list[MethodSummary]:
    baseline = [trial[comparisons.baseline] for trial in trials]
    return [
        _summary(way, comparisons.name_of(way), [trial[way] for trial in trials], baseline)
        for way in ways
        if trials
    ]


def _summary(way: Way, name: str, played: list[Played], baseline: list[Played]) -> MethodSummary:
    count = len(played)
    accuracy = fmean(one.right for one in played)
    centre = (accuracy + Z**2 / (2 * count)) / (1 + Z**2 / count)
    spread = Z * math.sqrt(accuracy * (1 - accuracy) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    bill = mean_of([one.bill for one in played])
    return MethodSummary(
        method=name,
        accuracy=accuracy,
        low=max(0, centre - spread),
        high=min(1, centre + spread),
        samples=fmean(one.samples for one in played),
        tokens=bill.tokens,
        cost=bill.cost,
        seconds=bill.seconds,
        p_value=_p_value(played, baseline),
        model=way.model,
        n=way.n,
        accept=way.bar,
    )


def _p_value(played: list[Played], baseline: list[Played]) -> float:
    """The gains and losses are those to be expected against a sample that is taken at random."""
    pairs = [(float(mine.right), float(theirs.right)) for mine, theirs in zip(played, baseline, strict=True)]
    gained = round(sum(mine * (1 - theirs) for mine, theirs in pairs))
    lost = round(sum((1 - mine) * theirs for mine, theirs in pairs))
    ways_to_lose = 1
    tail = 0
    for losses in range(min(gained, lost) + 1):
        tail += ways_to_lose
        ways_to_lose = ways_to_lose * (gained + lost - losses) // (losses + 1)
    p_value: float = min(1, 2 * tail / 2 ** (gained + lost))
    return p_value
