"""Whether the Selector's choice is good enough to be applied, and why it won. Pure."""

from typing import NamedTuple

from turnward.actors.grader.digest import shortening_of
from turnward.protocol.results import Verdict
from turnward.protocol.runs import RunRecord
from turnward.runtime.runs.attempts.order import AttemptsOrder

_UNCHECKED = (
    "It was the first to exit with status 0 and a change. It is unverified: give --check or --judge to have "
    "the work tested."
)


class Settlement(NamedTuple):
    """The winner and why it won, or None and why there is none."""

    winner: int | None
    why: str


def settlement_of(verdict: Verdict, record: RunRecord, order: AttemptsOrder, run_chars: int) -> Settlement:
    """The best of some bad replies is still an answer. But a change that was not judged is not applied."""
    has_passed = bool(record.attempts[verdict.index].passed)
    if not order.judge:
        return Settlement(verdict.index, "It was the first to pass the check." if has_passed else _UNCHECKED)
    if verdict.grading == "none" and has_passed and not order.accept:
        return Settlement(verdict.index, "It was the first of those that passed. The verifier gave no grade.")
    if verdict.grading == "none":
        return Settlement(None, "The verifier gave no grade, so no attempt was chosen.")
    if not order.is_content_with(verdict.score):
        return Settlement(None, f"No attempt scored {order.accept:g}. The best had {verdict.score or 0:.2f}.")
    why = [_how_it_was_chosen(verdict), verdict.reason]
    if not verdict.verified:
        why.append("It is unverified.")
    shortened = [attempt for attempt in record.attempts if attempt.shortened]
    if shortened and verdict.calls:
        why.append(shortening_of(len(shortened), run_chars))
    return Settlement(verdict.index, " ".join(filter(None, why)))


def _how_it_was_chosen(verdict: Verdict) -> str:
    if verdict.score is not None:
        return f"The verifier scored it {verdict.score:.2f}."
    return "The verifier preferred it." if verdict.calls else "The verifier was not needed."
