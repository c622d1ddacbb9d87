"""Verdicts that need no further judgement: from checks, votes, and grades already bought. Pure."""

from collections.abc import Sequence
from statistics import fmean

from turnward.actors.selector.answers import ballots
from turnward.actors.selector.drawing import accepted, count_of, eligible, eligible_texts, votes
from turnward.actors.selector.tally import best_first
from turnward.actors.selector.verdict import not_graded, strategy_name, ungraded, with_texts
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.errors import Failure
from turnward.protocol.results import Dropped, Graded, Verdict, grading_of
from turnward.protocol.settings import VerifySettings

_QUOTED = 200


def without_judge(entrants: Sequence[Entrant], options: VerifySettings) -> Verdict | None:
    """The verdict, if checks, votes or grades already settle it. None if a judge must compare them."""
    pool = {i: entrant for i, entrant in enumerate(eligible(entrants)) if entrant}
    first = next(iter(pool))
    if (index := accepted(entrants, options)) is not None:
        return _verdict(entrants, options, index, "It was the first that passed.")
    if options.strategy == "vote":
        return _by_vote(entrants, options, pool)
    if pool[first].passed is False:
        return _verdict(entrants, options, first, "")
    if any(entrant.grade for entrant in pool.values()) and (not options.strategy or len(pool) == 1):
        return best_graded(entrants, options)
    if pool[first].vouched_for and len({entrant.text for entrant in pool.values()}) == 1:
        return _verdict(entrants, options, first, "It is the only answer that passed the checks.")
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
    """The best that can be said with nothing more bought. It is for a turn that can no longer ask."""
    verdict = so_far or without_judge(entrants, options) or best_graded(entrants, options)
    if not verdict:
        verdict = ungraded(eligible_texts(entrants), strategy_name(options, len(entrants)), not_graded(cause))
    elif not verdict.error:
        verdict.grading = "partial"
        verdict.error = cause.brief()
    return with_texts(annotated(verdict, entrants), entrants)


def annotated(verdict: Verdict, entrants: Sequence[Entrant]) -> Verdict:
    """Add to a verdict what is known of the candidates themselves, however the winner was found."""
    winner = entrants[verdict.index]
    verdict.drawn = len(entrants)
    verdict.truncated = [i for i, entrant in enumerate(entrants) if entrant.text and not entrant.whole]
    verdict.dropped = [
        Dropped(i, stop.outcome, stop.error and stop.error.brief())
        for i, entrant in enumerate(entrants)
        if (stop := entrant.stop)
    ]
    if any(entrant.passed is not None for entrant in entrants):
        verdict.passed = [entrant.passed for entrant in entrants]
    if winner.passed is False:
        verdict.reason = f"No candidate passed the checks. {winner.fault}"
        verdict.grading = "none"
        verdict.error = Failure("checks_failed", verdict.reason)
    verdict.verified = winner.sound and (verdict.verified or winner.vouched_for)
    if any(loss.outcome == "over_budget" for loss in verdict.dropped):
        verdict.over_budget = True
    return verdict


def _by_vote(entrants: Sequence[Entrant], options: VerifySettings, pool: dict[int, Entrant]) -> Verdict:
    cast = dict(zip(pool, ballots([entrant.answer for entrant in pool.values()]), strict=True))
    counts = count_of(list(cast.values()))
    if not counts:
        cause = Failure("no_answer", "No candidate has a final answer to vote with.")
        return ungraded(eligible_texts(entrants), "vote", not_graded(cause))
    answer, *others = counts
    tie = " Another had as many." if others and counts[others[0]] == counts[answer] else ""
    reason = f"{counts[answer]} of {sum(counts.values())} answered {answer[:_QUOTED]!r}.{tie}"
    verdict = _verdict(entrants, options, next(i for i in cast if cast[i] == answer), reason)
    verdict.reason = reason
    verdict.answer = answer
    verdict.votes = counts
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
        strategy=options.strategy or ("checks" if options.bar is None else "accept"),
        candidates=[],
        **summed(grades).grading_fields(),
    )
    if options.strategy == "vote":
        verdict.answer = winner.answer
        verdict.votes = votes(entrants)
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
