"""What an attempt that has ended comes to: its outcome, and what keeps it from winning. Pure."""

from typing import NamedTuple

from turnward.actors.grader.digest import clipped
from turnward.protocol.errors import Stop
from turnward.protocol.runs import AttemptOutcome, AttemptRecord, CheckResult

FAULT_CHARS = 8_000


class AttemptEnding(NamedTuple):
    """For its record, and for the Selector."""

    outcome: AttemptOutcome
    reason: str
    fault: str = ""
    """What tells against its work, as a later attempt would be told it. Empty for one that may win."""


def ending_of_attempt(record: AttemptRecord, stop: Stop, *, strict: bool) -> AttemptEnding:
    if stop.outcome != "completed":
        return _of_one_that_was_stopped(stop)
    if record.passed:
        return AttemptEnding("finished", "It passed its checks.")
    if failed := [check for check in record.checks if not check.passed]:
        said = clipped("\n".join(map(account_of_a_check, failed)), FAULT_CHARS)
        return AttemptEnding("checks_failed", f"It failed a check. {_flaw_in(record) or ''}".rstrip(), said)
    if strict and not record.turns:
        return _at_fault("unguarded", "No request came through.")
    if flaw := _flaw_in(record):
        return _at_fault("finished", flaw)
    return AttemptEnding("finished", "It exited with status 0, and made a change.")


def _flaw_in(record: AttemptRecord) -> str | None:
    if record.command_status:
        return f"It exited with status {record.command_status}."
    return None if record.diffstat else "It changed nothing."


def account_of_a_check(check: CheckResult) -> str:
    return f"The check `{check.command}` {check.ending}.\n{check.output.strip()}".strip()


def _of_one_that_was_stopped(stop: Stop) -> AttemptEnding:
    reason = stop.error.message if stop.error else "It was stopped."
    if stop.outcome == "guarded":
        return _at_fault("stuck", reason)
    if stop.outcome == "over_budget":
        return AttemptEnding("over_budget", reason)
    if stop.outcome == "cancelled":
        return AttemptEnding("cancelled", reason)
    return AttemptEnding("failed", reason)


def _at_fault(outcome: AttemptOutcome, reason: str) -> AttemptEnding:
    return AttemptEnding(outcome, reason, fault=reason)
