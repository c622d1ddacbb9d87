"""Whether more candidates are needed, and how many. Pure."""

from collections import Counter
from collections.abc import Sequence

from turnward.actors.selector.answers import ballots
from turnward.protocol.actor_messages import Decision, Entrant
from turnward.protocol.results import StopReason
from turnward.protocol.settings import VerifySettings

SAFE_LEAD = 3
HOPELESS = 3
"""So many requests that fail in a row, and no more are made."""


def decide(entrants: Sequence[Entrant], options: VerifySettings) -> Decision:
    """How many more candidates to draw now, or why the drawing is over."""
    if accepted(entrants, options) is not None and not any(entrant.placeholder for entrant in entrants):
        return Decision(stopped="accepted")
    states = Counter(entrant.state for entrant in entrants)
    unfinished = states["running"] + states["late"]
    left = options.n - len(entrants)
    wanted = left
    if options.strategy == "vote":
        first, second, *_ = [*votes(entrants).values(), 0, 0]
        lead = first - second
        if lead >= SAFE_LEAD or lead > left + unfinished > 0:
            return Decision(stopped="agreed")
        # The fewest that could settle it. One that is late is not waited for.
        fewest = min(SAFE_LEAD - lead, (left + unfinished - lead) // 2 + 1)
        wanted = fewest - states["running"]
    if options.bar is not None:
        wanted = 0 if unfinished else min(wanted, _next_wave(entrants, options))
    obstacle = _obstacle(entrants, options) if left else None
    draw = 0 if obstacle else max(0, min(wanted, left))
    if draw or unfinished:
        return Decision(draw)
    return Decision(stopped=obstacle or "all_drawn")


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
    return count_of([entrant.answer for entrant in entrants if entrant.sound])


def count_of(answers: Sequence[str | None]) -> dict[str, int]:
    return dict(Counter(filter(None, ballots(answers))).most_common())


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
