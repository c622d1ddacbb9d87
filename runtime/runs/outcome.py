"""Decides a run's outcome and its exit status, from what happened."""

import signal
from dataclasses import dataclass
from typing import NamedTuple

from turnward.protocol.errors import Failure, Stop
from turnward.protocol.runs import FAILING_STATUS, RunOutcome, RunRecord, duration

COMMAND_ENDED = Stop("cancelled", Failure("run_ended", "Its command has ended."))
TOO_MANY_STOPS = Stop("cancelled", Failure("run_ended", "The run reached --max-stops."))
_ONLY_OTHERS = "Only requests that cannot be guarded came through, such as for embeddings."
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)


def out_of_time(seconds: float) -> Stop:
    return Stop.of(Failure("over_budget", f"The run reached --max-time ({duration(seconds)})."))


def by_a_signal(number: int) -> Stop:
    return Stop.of(Failure("cancelled", f"It was stopped by {signal.Signals(number).name}."))


class Ending(NamedTuple):
    """How a run ended, why, and the status that turnward exits with."""

    outcome: RunOutcome
    reason: str
    status: int


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that decides how a run ends."""

    record: RunRecord
    strict: bool
    checks_wanted: int
    of_the_work: Stop
    """Why the command's part ended."""
    of_the_whole: Stop | None
    last_reply_stopped: bool
    signal: int | None
    """The one that made turnward stop the run."""
    interrupted_by: int | None
    """One that was passed on to the command, which asked for nothing after it."""
    killed_by: int | None

    @property
    def ending_signal(self) -> int | None:
        """The signal after which the command ended of its own accord, or that killed it."""
        return self.interrupted_by or (self.killed_by if self.killed_by in _ENDING_SIGNALS else None)

    @property
    def is_for_checks_to_decide(self) -> bool:
        by_itself = self.of_the_work is COMMAND_ENDED and not self.ending_signal
        return by_itself or self.of_the_work is TOO_MANY_STOPS


def cannot_start(program: str, error: OSError) -> Ending:
    status = 127 if isinstance(error, FileNotFoundError) else 126
    return Ending("unguarded", f"Cannot run {program}: {error.strerror}.", status)


def ending_of(facts: Facts) -> Ending:
    if not facts.is_for_checks_to_decide:
        ending = _cut_short(facts)
        is_unchecked = facts.checks_wanted and not facts.record.checks
        return ending._replace(reason=f"{ending.reason} It was not checked.") if is_unchecked else ending
    if facts.checks_wanted:
        return _by_the_checks(facts)
    record = facts.record
    status = record.command_status or 0
    if facts.of_the_work is TOO_MANY_STOPS:
        return too_many_stops(record)
    if facts.last_reply_stopped:
        stuck = failing("stuck", "The guard stopped its last reply.")
        return stuck if facts.strict or record.limits.stops else stuck._replace(status=status)
    if not record.turns:
        unguarded = failing("unguarded", _ONLY_OTHERS if record.requests else "No request came through.")
        return unguarded if facts.strict else unguarded._replace(status=status)
    return Ending("finished", f"The command exited with status {status}.", status)


def too_many_stops(record: RunRecord) -> Ending:
    return failing("stuck", f"The run reached --max-stops ({record.limits.stops}).")


def failing(outcome: RunOutcome, reason: str) -> Ending:
    return Ending(outcome, reason, FAILING_STATUS[outcome])


def _cut_short(facts: Facts) -> Ending:
    if facts.of_the_work is COMMAND_ENDED and facts.ending_signal:
        return stopped(by_a_signal(facts.ending_signal), _status_after(facts.ending_signal, facts))
    if facts.signal:
        return stopped(facts.of_the_work, _status_after(facts.signal, facts))
    return stopped(facts.of_the_work, 128 + (facts.killed_by or signal.SIGTERM))


def _status_after(number: int, facts: Facts) -> int:
    """The command's own. But work that should have been checked, and was not, is no success."""
    status = facts.record.command_status
    would_pass_unchecked = status == 0 and (facts.checks_wanted or facts.strict)
    return 128 + number if status is None or would_pass_unchecked else status


def _by_the_checks(facts: Facts) -> Ending:
    checks = facts.record.checks
    failed = [check for check in checks if not check.passed]
    if len(checks) == facts.checks_wanted and not failed:
        return Ending("finished", "Its checks passed.", 0)
    if facts.of_the_whole and facts.of_the_whole.error:
        return stopped(facts.of_the_whole, 128 + (facts.signal or signal.SIGTERM))
    reason = f"{len(failed)} of its {len(checks)} checks failed." if len(checks) > 1 else "Its check failed."
    return failing("checks_failed", reason)


def stopped(stop: Stop, status: int) -> Ending:
    reason = stop.error.message if stop.error else "It was stopped."
    if stop.outcome == "over_budget":
        return failing("over_budget", reason)
    return Ending("cancelled", reason, status)
