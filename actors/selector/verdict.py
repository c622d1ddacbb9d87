"""From a tally to a verdict. Pure."""

from collections.abc import Callable, Sequence
from functools import partial

from turnward.actors.selector.strategies.base import Strategy
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.errors import Failure
from turnward.protocol.results import Criterion, Graded, Verdict
from turnward.protocol.settings import VERIFIED, StrategyName, VerifySettings


def strategy_name(options: VerifySettings, candidates: int) -> StrategyName:
    if options.strategy:
        return options.strategy
    return "pivot" if options.pivots and candidates > 6 else "race"


class Distinct:
    """The distinct candidates, so that identical ones are graded once."""

    def __init__(self, candidates: list[str | None]) -> None:
        self.candidates = candidates
        self.texts = list(dict.fromkeys(text for text in candidates if text is not None))
        self._distinct = [None if text is None else self.texts.index(text) for text in candidates]

    def spread(self, value: Callable[[int], float | None]) -> list[float | None]:
        return [None if i is None else value(i) for i in self._distinct]

    def places(self, ranking: list[int]) -> list[int]:
        return [place for i in ranking for place, mine in enumerate(self._distinct) if mine == i]


def ungraded(candidates: list[str | None], strategy: str, summary: Graded) -> Verdict:
    """The first candidate there is, and why nothing can be said for it."""
    assert summary.error
    return Verdict(
        index=next(i for i, text in enumerate(candidates) if text is not None),
        best="",
        score=None,
        verified=False,
        reason=f"Not graded: {summary.error.message}",
        strategy=strategy,
        candidates=[],
        **summary.grading_fields(),
    )


def with_texts(verdict: Verdict, entrants: Sequence[Entrant]) -> Verdict:
    """A verdict is made without its `best` and `candidates`, so that they cross no mailbox."""
    verdict.candidates = [entrant.text or "" for entrant in entrants]
    verdict.best = verdict.candidates[verdict.index]
    return verdict


def not_graded(cause: Failure) -> Graded:
    return Graded(grading="none", error=cause.brief(), over_budget=cause.code == "over_budget")


def verdict_of(
    pool: Distinct, strategy: Strategy, name: str, criteria: list[Criterion], summary: Graded
) -> Verdict:
    if summary.grading == "none":
        return ungraded(pool.candidates, name, summary)
    tally = strategy.tally
    ranking = strategy.ranking()
    winner = ranking[0]
    places = pool.places(ranking)
    measured = strategy.mode == "grade"
    marks = sorted(tally.marks[winner])
    score = None
    if measured:
        score = tally.score(winner)
    elif strategy.mode == "pick":
        score = marks[0].score
    breakdown = {c.id: pool.spread(partial(tally.on, criterion=k)) for k, c in enumerate(criteria)}
    whole = not measured or all(scores[places[0]] is not None for scores in breakdown.values())
    # The reason that goes best with the score: the one given with the grade nearest to it.
    spoken = [mark for mark in marks if mark.reason]
    target = 1.0 if score is None else score
    if spoken:
        reason = min(spoken, key=lambda mark: abs(mark.score - target)).reason
    elif measured:
        scores = (f"{c.name} {s:.2f}" for c in criteria if (s := breakdown[c.id][places[0]]) is not None)
        reason = f"Candidate {places[0]} ranked first, with {', '.join(scores)}."
    else:
        reason = f"Candidate {places[0]} was preferred, and the verifier gave no reason."
    return Verdict(
        index=places[0],
        best="",
        score=score,
        verified=score is not None and score >= VERIFIED and whole and not summary.dry_run,
        reason=reason,
        strategy=name,
        candidates=[],
        ranking=places if measured else None,
        scores=pool.spread(tally.score) if measured else None,
        breakdown=breakdown if measured else None,
        **summary.grading_fields(),
    )
