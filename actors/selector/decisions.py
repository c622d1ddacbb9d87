"""What the Selector decides: whether more candidates are needed, and then the verdict. Pure."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from turnward.actors.selector.answers import ballots
from turnward.actors.selector.strategies import Strategy, best_first
from turnward.protocol.actor_messages import Decision, Entrant
from turnward.protocol.errors import Failure
from turnward.protocol.results import Criterion, Dropped, Graded, NoWinner, StopReason, Verdict, grading_of
from turnward.protocol.settings import VERIFIED, StrategyName, VerifySettings

SAFE_LEAD = 3
HOPELESS = 3
"""So many requests that fail in a row, and no more are made."""


def decide(entrants: Sequence[Entrant], options: VerifySettings, at_once: int | None = None) -> Decision:
    """How many more candidates to draw now, or why the drawing is over."""
    if accepted(entrants, options) is not None and not any(entrant.placeholder for entrant in entrants):
        return Decision(stopped="accepted")
    if _broken_check(entrants):
        return Decision(stopped="failing")
    states = Counter(entrant.state for entrant in entrants)
    unfinished = states["running"] + states["late"]
    left = options.n - len(entrants)
    wanted = left
    if options.strategy == "vote":
        lead = _lead(entrants)
        to_come = left + unfinished
        cannot_be_caught = to_come > 0 and lead > to_come
        if lead >= SAFE_LEAD or cannot_be_caught:
            return Decision(stopped="agreed")
        # The fewest that could settle it. One that is late is not waited for.
        fewest = min(SAFE_LEAD - lead, (to_come - lead) // 2 + 1)
        wanted = fewest - states["running"]
    if at_once:
        wanted = min(wanted, at_once - unfinished)
    elif options.bar is not None:
        wanted = 0 if unfinished else min(wanted, _next_wave(entrants, options))
    obstacle = _obstacle(entrants, options) if left else None
    draw = 0 if obstacle else max(0, min(wanted, left))
    if draw or unfinished:
        return Decision(draw)
    return Decision(stopped=obstacle or "all_drawn")


def _broken_check(entrants: Sequence[Entrant]) -> Failure | None:
    return next((entrant.unchecked for entrant in entrants if entrant.unchecked), None)


def _lead(entrants: Sequence[Entrant]) -> int:
    """By how many votes the first answer is ahead of the second."""
    counts = list(votes(entrants).values())
    if len(counts) < 2:
        return sum(counts)
    return counts[0] - counts[1]


def _next_wave(entrants: Sequence[Entrant], options: VerifySettings) -> int:
    """With a bar, the waves are of 1, 2 and 4, unless each candidate must wait for the one before."""
    one_by_one = options.refine or len(entrants) < len(options.models)
    return 1 if one_by_one else len(entrants) + 1


def accepted(entrants: Sequence[Entrant], options: VerifySettings) -> int | None:
    """The place of the best candidate that reaches the bar, if any does."""
    if options.bar is None:
        return None
    if options.bar and any(entrant.placeholder for entrant in entrants):  # Their scores mean nothing.
        return None
    scores = {i: entrant.score or 0 for i, entrant in enumerate(entrants) if entrant.sound}
    return max((i for i in scores if scores[i] >= options.bar), key=scores.__getitem__, default=None)


def eligible(entrants: Sequence[Entrant]) -> list[Entrant | None]:
    """The candidates of the best standing, each in its place, with None for the others."""
    best = max((entrant.standing for entrant in entrants), default=0)
    return [entrant if best and entrant.standing == best else None for entrant in entrants]


def eligible_texts(entrants: Sequence[Entrant]) -> list[str | None]:
    return [entrant.text if entrant else None for entrant in eligible(entrants)]


def votes(entrants: Sequence[Entrant]) -> dict[str, int]:
    """The count for each answer, most first, and of equals the earlier.

    Only sound candidates can settle a vote.
    """
    return _count_of(ballots([entrant.answer for entrant in entrants if entrant.sound]))


def _count_of(cast: Iterable[str | None]) -> dict[str, int]:
    return dict(Counter(filter(None, cast)).most_common())


def _obstacle(entrants: Sequence[Entrant], options: VerifySettings) -> StopReason | None:
    stops = [entrant.stop for entrant in entrants if entrant.state == "over"]
    grades = [entrant.grade for entrant in entrants if entrant.grade]
    if any(stop and stop.outcome == "over_budget" for stop in stops) or any(g.over_budget for g in grades):
        return "over_budget"
    needed = max(HOPELESS, len(options.models))
    refused = [bool(stop and stop.error and stop.error.consequences.blame != "model") for stop in stops]
    if len(refused) >= needed and all(refused[-needed:]):
        return "failing"
    # With no verifier, nothing more could be accepted.
    errors = [grade.error for grade in grades[-HOPELESS:] if grade.error and grade.grading == "none"]
    if len(errors) == HOPELESS or any(error.consequences.blame != "model" for error in errors):
        return "failing"
    return None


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
        no_winner="not_graded",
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
        unexplained=not spoken,
        strategy=name,
        candidates=[],
        ranking=places if measured else None,
        scores=pool.spread(tally.score) if measured else None,
        breakdown=breakdown if measured else None,
        **summary.grading_fields(),
    )


_QUOTED = 200


def without_judge(entrants: Sequence[Entrant], options: VerifySettings) -> Verdict | None:
    """The verdict, if checks, votes or grades already settle it. None if a judge must compare them."""
    pool = {i: entrant for i, entrant in enumerate(eligible(entrants)) if entrant}
    first = next(iter(pool))
    if (index := accepted(entrants, options)) is not None:
        was_checked = entrants[index].passed is not None
        reason = "It was the first that passed." if was_checked else "It was the first whole answer."
        return _verdict(entrants, options, index, reason)
    if options.strategy == "vote":
        return _by_vote(entrants, options, pool)
    if pool[first].passed is False or pool[first].unchecked:
        return _verdict(entrants, options, first, "")
    if any(entrant.grade for entrant in pool.values()) and (not options.strategy or len(pool) == 1):
        return best_graded(entrants, options)
    if pool[first].vouched_for and len({entrant.text for entrant in pool.values()}) == 1:
        return _verdict(entrants, options, first, "It is the only answer that passed the checks.")
    if _broken_check(entrants):  # Nothing more is bought.
        return _verdict(entrants, options, first, "It was the first that passed.")
    return None


def best_graded(entrants: Sequence[Entrant], options: VerifySettings) -> Verdict | None:
    graded = [i for i, entrant in enumerate(entrants) if entrant.grade]
    if not graded:
        return None
    ranking = best_first([entrants[i].score for i in graded])
    return _verdict(entrants, options, graded[ranking[0]], "")


def salvaged(
    entrants: Sequence[Entrant], options: VerifySettings, so_far: Verdict | None, cause: Failure
) -> Verdict:
    """The best that can be said with nothing more bought, for a turn that was stopped or whose `Choose`
    failed.
    """
    verdict = so_far or without_judge(entrants, options) or best_graded(entrants, options)
    if not verdict:
        verdict = ungraded(eligible_texts(entrants), strategy_name(options, len(entrants)), not_graded(cause))
    elif not verdict.error:
        verdict.grading = "partial"
        verdict.error = cause.brief()
    return with_texts(annotated(verdict, entrants, options), entrants)


def unjudged(text: str, options: VerifySettings, cause: Failure) -> Verdict:
    """The verdict on a lone answer that could not be set against any other."""
    verdict = ungraded([text], strategy_name(options, 1), not_graded(cause))
    return replace(verdict, best=text, candidates=[text], drawn=1, stopped="interrupted")


def annotated(verdict: Verdict, entrants: Sequence[Entrant], options: VerifySettings) -> Verdict:
    """Add to a verdict what is known of the candidates themselves, however the winner was found."""
    winner = entrants[verdict.index]
    verdict.drawn = len(entrants)
    verdict.truncated = [i for i, entrant in enumerate(entrants) if entrant.text and not entrant.whole]
    verdict.dropped = [
        Dropped(i, stop.outcome, stop.error and stop.error.brief())
        for i, entrant in enumerate(entrants)
        if (stop := entrant.stop)
    ]
    if any(entrant.passed is not None or entrant.unchecked for entrant in entrants):
        verdict.passed = [entrant.passed for entrant in entrants]
    if winner.passed is False:
        verdict.reason = f"No candidate passed the checks. {winner.fault}"
        verdict.unexplained = False
        verdict.grading = "none"
        verdict.error = Failure("checks_failed", verdict.reason)
    if broken := _broken_check(entrants):
        verdict.error = broken
        verdict.grading = "partial" if winner.sound else "none"
        if not winner.sound:
            verdict.reason = broken.message
    verdict.verified = _is_verified(verdict, winner, options)
    if any(loss.outcome == "over_budget" for loss in verdict.dropped):
        verdict.over_budget = True
    verdict.no_winner = _why_no_winner(verdict, entrants, options)
    return verdict


def _why_no_winner(verdict: Verdict, entrants: Sequence[Entrant], options: VerifySettings) -> NoWinner | None:
    if entrants[verdict.index].passed is False:
        return "none_passed"
    if verdict.grading == "none":
        return "not_graded"
    if accepted(entrants, options) is not None:
        return None
    if options.strategy != "vote":
        return "below_accept" if options.bar and (verdict.score or 0) < options.bar else None
    counts = list((verdict.votes or {}).values())
    return "tie" if len(counts) > 1 and counts[0] == counts[1] else None


def with_its_stop(verdict: Verdict, stopped: StopReason) -> Verdict:
    """Add why no more candidates were drawn. A vote that was given up could still have gone the other way."""
    verdict.stopped = stopped
    if verdict.votes and stopped in ("over_budget", "failing", "interrupted"):
        verdict.no_winner = verdict.no_winner or "vote_unfinished"
    return verdict


def _is_verified(verdict: Verdict, winner: Entrant, options: VerifySettings) -> bool:
    """A check that was passed stands in for a judge, but does not overrule one."""
    if not winner.vouched_for:
        return winner.sound and verdict.verified
    return verdict.score is None or verdict.score >= (options.bar or VERIFIED)


def _by_vote(entrants: Sequence[Entrant], options: VerifySettings, pool: dict[int, Entrant]) -> Verdict:
    cast = dict(zip(pool, ballots([entrant.answer for entrant in pool.values()]), strict=True))
    counts = _count_of(cast.values())
    abstained = len(cast) - sum(counts.values())
    doubts = "".join(dict.fromkeys(f" {entrant.doubt}" for entrant in pool.values() if entrant.doubt))
    if not counts:
        advice = " Ask for one after `Answer:`, or set `verify.answer`."
        cause = Failure("no_answer", f"No candidate has a final answer to vote with.{doubts or advice}")
        return replace(ungraded(eligible_texts(entrants), "vote", not_graded(cause)), abstained=abstained)
    answer, *others = counts
    tie = " Another had as many." if others and counts[others[0]] == counts[answer] else ""
    reason = f"{counts[answer]} of {sum(counts.values())} answered {answer[:_QUOTED]!r}.{tie}"
    if abstained:
        reason += f" {abstained} more abstained, with no final answer."
    reason += doubts
    verdict = _verdict(entrants, options, next(i for i in cast if cast[i] == answer), reason)
    verdict.reason = reason
    verdict.unexplained = False
    verdict.answer = answer
    verdict.votes = counts
    verdict.abstained = abstained
    return verdict


def _verdict(entrants: Sequence[Entrant], options: VerifySettings, index: int, reason: str) -> Verdict:
    winner = entrants[index]
    grades = [entrant.grade for entrant in entrants if entrant.grade]
    verdict = Verdict(
        index=index,
        best="",
        score=winner.score,
        verified=bool(winner.grade and winner.grade.verified),
        reason=winner.grade.reason if winner.grade else reason,
        unexplained=bool(winner.grade and winner.grade.unexplained),
        strategy=options.strategy or ("checks" if options.bar is None else "accept"),
        candidates=[],
        **summed(grades).grading_fields(),
    )
    if options.strategy == "vote":
        cast = ballots([entrant.answer if entrant.sound else None for entrant in entrants])
        verdict.answer = cast[index]
        verdict.votes = _count_of(cast)
        verdict.abstained = len([entrant for entrant in entrants if entrant.sound and not entrant.answer])
    if winner.grade and winner.grade.breakdown:
        scores = [entrant.score for entrant in entrants]
        verdict.scores = scores
        verdict.ranking = [i for i in best_first(scores) if scores[i] is not None]
        verdict.breakdown = {
            name: [_on(entrant, name, i) for i, entrant in enumerate(entrants)]
            for name in winner.grade.breakdown
        }
    return verdict


def summed(grades: Sequence[Graded]) -> Graded:
    error = next((grade.error for grade in grades if grade.error), None)
    masses = [grade.letter_mass for grade in grades if grade.letter_mass is not None]
    return Graded(
        grading=grading_of(error, any_succeeded=any(grade.grading != "none" for grade in grades)),
        calls=sum(grade.calls for grade in grades),
        failed_calls=sum(grade.failed_calls for grade in grades),
        cached_calls=sum(grade.cached_calls for grade in grades),
        one_hot=sum(grade.one_hot for grade in grades),
        error=error,
        over_budget=any(grade.over_budget for grade in grades),
        letter_mass=fmean(masses) if masses else None,
    )


def _on(entrant: Entrant, criterion: str, place: int) -> float | None:
    return entrant.grade.breakdown[criterion][place] if entrant.grade and entrant.grade.breakdown else None
