"""Plays each way of choosing on samples that are already there, as the Selector would have drawn them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, mean
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from turnward.actors.selector.decisions import decide, eligible, without_judge
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.results import Spend, Verdict
from turnward.protocol.settings import Target, VerifySettings

Method = Literal["one", "checks", "vote", "accept", "judge", "best possible", "cascade"]
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_REPLAYED = 64
"""Samples in all, for one way on one question."""
BARS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


class Way(NamedTuple):
    """A method with its settings."""

    method: Method
    model: str | None
    """None is the only model, or all of a cascade's."""
    n: int
    bar: float | None = None

    @property
    def needs_the_verifier(self) -> bool:
        return self.method == "judge" or bool(self.bar)


@dataclass(frozen=True)
class Comparisons:
    """What one `eval` compares. The last of the models is the strong one."""

    options: VerifySettings
    skipped: Sequence[str]

    @property
    def models(self) -> list[str | None]:
        return [*dict.fromkeys(self.options.models)] or [None]

    @property
    def bar(self) -> float:
        """0 if no sample is graded by itself."""
        return 0 if "accept" in self.skipped else self.options.accept or 0

    @property
    def baseline(self) -> Way:
        return Way("one", self.models[-1], 1)

    def main(self) -> list[Way]:
        """The rows of the table."""
        return [way for model in self.models for way in self._of_a_model(model)] + self._cascade()

    def over_n(self) -> list[Way]:
        """Each other size of the judge would need judgements of its own."""
        sizes = sorted({size for size in SIZES if size < self.options.n} | {self.options.n})
        varied = [way for way in self.main() if way.method not in ("one", "judge")]
        return [way._replace(n=size) for way in varied for size in sizes]

    def over_the_bar(self) -> list[Way]:
        bars = sorted({*BARS, self.bar})
        return [way._replace(bar=bar) for way in self.main() if way.bar for bar in bars]

    def name_of(self, way: Way) -> str:
        """The strong model's methods have their plain names."""
        return way.method if way.model in (None, self.models[-1]) else f"{way.method} with {way.model}"

    def options_of(self, way: Way) -> VerifySettings:
        models = self.options.models if way.method == "cascade" else ()
        strategy = "vote" if way.method == "vote" else None
        return replace(self.options, n=way.n, accept=way.bar, strategy=strategy, models=models)

    def _of_a_model(self, model: str | None) -> Iterator[Way]:
        n = self.options.n
        yield Way("one", model, 1)
        if self.options.checks:
            yield Way("checks", model, n, 0)
        if "vote" not in self.skipped:
            yield Way("vote", model, n)
        if "accept" not in self.skipped:
            yield Way("accept", model, n, self.bar)
        if "judge" not in self.skipped:
            yield Way("judge", model, n)
        yield Way("best possible", model, n)

    def _cascade(self) -> list[Way]:
        """Something must say when to move on: a grade, or a check."""
        can_move_on = len(self.models) > 1 and (self.bar or self.options.checks)
        return [Way("cascade", None, self.options.n, self.bar)] if can_move_on else []


class Expense(Struct, frozen=True):
    """What some work for one question took. Its cost is None unless all of it has a price."""

    tokens: float = 0
    cost: float | None = 0
    seconds: float = 0

    @classmethod
    def of(cls, spend: Spend, seconds: float, targets: list[Target]) -> "Expense":
        """At today's prices, which may have been set since. With fallbacks, it is not known whose apply."""
        tokens = spend.input_tokens + spend.output_tokens
        priced = spend.priced(targets[0].prices) if len(targets) == 1 else spend
        return cls(tokens, priced.cost if tokens else 0, seconds)

    def plus(self, *others: "Expense") -> "Expense":
        """The bill of this work and then of the others side by side."""
        costs = [bill.cost for bill in (self, *others) if bill.cost is not None]
        return Expense(
            self.tokens + sum(other.tokens for other in others),
            sum(costs) if len(costs) > len(others) else None,
            self.seconds + max((other.seconds for other in others), default=0),
        )


def mean_of(bills: Sequence[Expense]) -> Expense:
    total = Expense().plus(*bills)
    seconds = fmean(bill.seconds for bill in bills)
    return Expense(total.tokens / len(bills), total.cost and total.cost / len(bills), seconds)


class Played(Struct):
    """How one way of choosing did on one question."""

    right: bool | float
    """A share, if it was played several times."""
    samples: float
    bill: Expense


@dataclass
class Marked:
    """A sample as a method sees it, and whether it is right, which no method sees."""

    entrant: Entrant
    right: bool
    bill: Expense
    grade: Verdict | None = None
    grading_bill: Expense = field(default_factory=Expense)


class Judged(NamedTuple):
    """The place of the sample that the judge preferred, and what asking took."""

    place: int
    bill: Expense


Pools = Mapping[str | None, list[Marked]]
"""By model, in the order in which they were drawn."""


def play(way: Way, comparisons: Comparisons, pools: Pools, judged: Mapping[str | None, Judged]) -> Played:
    """A way that needs fewer samples than there are is played from several of them on, and averaged."""
    n = comparisons.options.n
    if way.method == "judge":
        choice = judged[way.model]
        pool = pools[way.model]
        return Played(pool[choice.place].right, n, _all_at_once(pool).plus(choice.bill))
    if way.n == n and way.method != "one":
        return _played_once(way, comparisons, pools)
    times = min(n, _MOST_REPLAYED // way.n)
    starts = [n * time // times for time in range(times)]
    turned = [{model: pool[start:] + pool[:start] for model, pool in pools.items()} for start in starts]
    plays = [_played_once(way, comparisons, one) for one in turned]
    right = fmean(one.right for one in plays)
    return Played(right, mean(one.samples for one in plays), mean_of([one.bill for one in plays]))


def _played_once(way: Way, comparisons: Comparisons, pools: Pools) -> Played:
    options = comparisons.options_of(way)
    if way.method == "cascade":
        unused = {model: iter(pool) for model, pool in pools.items()}
        return _drawn([next(unused[options.model_for(place)]) for place in range(way.n)], options)
    pool = pools[way.model][: way.n]
    if way.method in ("one", "best possible"):
        return Played(any(sample.right for sample in pool), way.n, _all_at_once(pool))
    return _drawn(pool, options)


def _all_at_once(samples: list[Marked]) -> Expense:
    return Expense().plus(*(sample.bill for sample in samples))


def _drawn(samples: list[Marked], options: VerifySettings) -> Played:
    """A wave at a time. A text that comes again is graded from the cache."""
    entrants: list[Entrant] = []
    graded: set[str | None] = set()
    bill = Expense()
    while not (decision := decide(entrants, options)).stopped:
        wave = samples[len(entrants) : len(entrants) + decision.draw]
        bill = bill.plus(*(sample.bill for sample in wave))
        entrants += [replace(sample.entrant, grade=sample.grade if options.bar else None) for sample in wave]
        if options.bar:
            new = {sample.entrant.text: sample for sample in wave if sample.entrant.text not in graded}
            bill = bill.plus(*(sample.grading_bill for sample in new.values()))
            graded |= new.keys()
    return Played(
        samples[settled_place(entrants, options) or first_eligible(entrants)].right, len(entrants), bill
    )


def settled_place(entrants: list[Entrant], options: VerifySettings) -> int | None:
    """The winner, unless a judge must compare them."""
    if not any(eligible(entrants)):
        return 0
    verdict = without_judge(entrants, options)
    return verdict.index if verdict else None


def first_eligible(entrants: list[Entrant]) -> int:
    return next((place for place, entrant in enumerate(eligible(entrants)) if entrant), 0)
