"""What a turn produces."""

from typing import Any, Generic, Literal

from msgspec import Struct, field
from msgspec.structs import replace
from typing_extensions import TypeVar

from turnward.protocol.errors import Failure, Outcome
from turnward.protocol.plain import PlainData
from turnward.protocol.settings import Prices

OutputT = TypeVar("OutputT", default=Any)
"""The type that a turn's `output` names."""
Grading = Literal["full", "partial", "none"]
StopReason = Literal["all_drawn", "accepted", "agreed", "over_budget", "failing", "interrupted"]
NoWinner = Literal["not_graded", "none_passed", "below_accept", "tie", "vote_unfinished"]
Advice = Literal["continue", "done", "stop"]


class Spend(Struct, PlainData):
    """The requests and tokens of some work, and what they cost."""

    calls: int = 0
    """Requests to models."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that the server read from its cache."""
    reasoning_tokens: int = 0
    """The part of `output_tokens` that was reasoning."""
    estimated: bool = False
    """Some request was cut or reported no usage, so its tokens were estimated from its text."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that the server wrote to its cache."""
    cost: float | None = None
    """The cost of the requests to models that have a price. The turn warns if others are left out."""

    def add(self, other: "Spend") -> None:
        """Add the counts and the cost of `other` to this one."""
        self.calls += other.calls
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.cached_tokens += other.cached_tokens
        self.reasoning_tokens += other.reasoning_tokens
        self.estimated = self.estimated or other.estimated
        self.cache_write_tokens += other.cache_write_tokens
        if other.cost is not None:
            self.cost = (self.cost or 0) + other.cost

    def priced(self, prices: Prices | None) -> "Spend":
        """A copy, with the `cost` that these prices give."""
        if not prices:
            return self
        cost = self.input_tokens * prices.input + self.output_tokens * prices.output
        if prices.cached is not None:
            cost += self.cached_tokens * (prices.cached - prices.input)
        if prices.cache_write is not None:
            cost += self.cache_write_tokens * (prices.cache_write - prices.input)
        return replace(self, cost=cost / 1e6)


class Usage(Spend):
    """The whole turn's spend, and the part of it for each purpose."""

    generator: Spend = field(default_factory=Spend)
    """What was spent on writing answers."""
    verifier: Spend = field(default_factory=Spend)
    """What was spent on grading them."""


class Criterion(Struct, PlainData, frozen=True):
    """One thing that candidates are judged on."""

    id: str
    name: str
    description: str


class Rubric(Struct, PlainData, frozen=True):
    """The criteria that the verifier judges by, and a `note` of facts that go with them."""

    criteria: list[Criterion]
    note: str = ""


class Dropped(Struct, PlainData):
    """A candidate that looped, failed or was stopped, and so could not win."""

    candidate: int
    outcome: Outcome
    error: Failure | None


class Graded(Struct, PlainData, kw_only=True):
    """How far a result can be trusted, and what it cost."""

    grading: Grading
    """`partial` if some judgements failed or were coarse, and `none` if nothing could be graded."""
    calls: int = 0
    """The judgements that were asked of the verifier, with those that failed."""
    failed_calls: int = 0
    cached_calls: int = 0
    """The judgements that came from turnward's cache, at no cost."""
    error: Failure | None = None
    """Why grading is not `full`."""
    over_budget: bool = False
    """A limit cut the work short."""
    dry_run: bool = False
    """No model was asked, so the scores mean nothing."""
    letter_mass: float | None = None
    """The mean share of the verifier's probability that fell on valid grades."""
    one_hot: int = 0
    """How many scores had all their probability on a single grade."""
    usage: Spend | None = None
    """What the whole turn spent. In a dry run, it is what a real turn would need."""

    def grading_fields(self) -> dict[str, Any]:
        """The fields that every graded result has, to make another kind of result with."""
        return {name: getattr(self, name) for name in Graded.__struct_fields__}


def grading_of(error: Failure | None, *, any_succeeded: bool) -> Grading:
    if not error:
        return "full"
    return "partial" if any_succeeded else "none"


class Verdict(Graded, Generic[OutputT], kw_only=True):
    """Which candidate is best, how sure that is, and what finding it out cost."""

    index: int
    """The winner's place in `candidates`."""
    best: str
    """The winner's text."""
    score: float | None
    """From 0 to 1, and absolute: the best of a bad pool scores low. None if it was not measured."""
    verified: bool
    """The winner scored at least 0.8 on a whole grading, or passed a check and no judge scored it too low."""
    reason: str
    """Why it won: the verifier's own words, or an account of the vote or the checks."""
    strategy: str
    """How the winner was found."""
    candidates: list[str]
    """The text of each candidate, in order. A dropped candidate's is empty."""
    ranking: list[int] | None = None
    """The candidates' places, best first."""
    scores: list[float | None] | None = None
    """Each candidate's score, in order. None for one that was not measured."""
    breakdown: dict[str, list[float | None]] | None = None
    """By criterion id, each candidate's score."""
    dropped: list[Dropped] = []
    """The candidates that looped, failed or were stopped."""
    truncated: list[int] = []
    """The candidates that the output limit cut. They lose to any whole one, and are never `verified`."""
    drawn: int = 0
    """How many candidates were begun."""
    stopped: StopReason = "all_drawn"
    """Why no more were drawn."""
    answer: str | None = None
    """The final answer that won the vote."""
    votes: dict[str, int] | None = None
    """How many candidates gave each final answer, with the most common answer first."""
    passed: list[bool | None] | None = None
    """Whether each candidate passed the checks. None for one that was not checked."""
    models: list[str | None] | None = None
    """The model or route that wrote each candidate, if `models` were given."""
    unexplained: bool = False
    """The verifier gave no reason, so `reason` only puts `index` and `breakdown` into words."""
    output: OutputT = None  # type: ignore[assignment]
    """The value of `best`, if the turn was given an `output`."""
    shortened: list[int] = []
    """The runs of an agent that were shortened to `verifier.run_chars` before they were judged."""
    abstained: int = 0
    """How many candidates could have voted, but had no final answer."""
    no_winner: NoWinner | None = None
    """Why `best` won nothing, and is only the best that there is to show. None if it is a real winner."""


class Comparison(Graded, kw_only=True):
    """The rewards of two attempts at one task, from 0 to 1. `winner` is None for a tie, or with no grade."""

    reward_a: float | None
    reward_b: float | None
    winner: Literal["a", "b"] | None
    reason: str
    breakdown: dict[str, list[float | None]] | None = None
    """By criterion id, the two rewards."""
    shortened: list[int] = []
    """Which runs were shortened before they were judged: 0 is the first, and 1 the second."""


def winner_of(a: float | None, b: float | None) -> Literal["a", "b"] | None:
    if a is None or b is None or abs(a - b) < 1e-9:
        return None
    return "a" if a > b else "b"


class Curve(Graded, kw_only=True):
    """For each checkpoint, whether the steps so far complete the task, and the advice that follows."""

    checkpoint_steps: list[int]
    """The steps that were scored, from 1."""
    scores: list[float | None]
    """One for each checkpoint, from 0 to 1. None where grading failed."""
    done: bool
    advice: Advice


class CriteriaListing(Struct, PlainData):
    """The names of the rubrics that ship with turnward, and the one that was asked for."""

    available: list[str]
    name: str | None = None
    text: str | None = None
    rubric: Rubric | None = None
