"""What models are told of attempts: the verifier of each one, and a later attempt of an earlier. Pure."""

import shlex
from collections.abc import Sequence

from turnward.actors.grader.digest import RunText, clipped
from turnward.protocol.runs import AttemptRecord
from turnward.runtime.runs.attempts.endings import account_of_a_check

COMMAND_CHARS = 4_000
PRINTED_CHARS = 4_000
EARLIER_DIFF_CHARS = 6_000
REVIEW_CHARS = 8_000


def problem_of(command: Sequence[str]) -> str:
    """Before any attempt has asked a model, the command is all that is known of the task."""
    return (
        "An agent was started several times on one task, each time in a fresh copy of a repository. Each "
        "candidate is one of those runs, and begins with the task if that is not all in this command:\n"
        f"{clipped(shlex.join(command), COMMAND_CHARS)}"
    )


def with_its_ending(run: RunText, record: AttemptRecord, printed: str) -> RunText:
    """The steps, and after them what turnward itself saw."""
    said = f" It had printed:\n{clipped(printed.strip(), PRINTED_CHARS)}" if printed.strip() else ""
    ending = [f"The command exited with status {record.command_status}.{said}"]
    if record.restored:
        ending.append(f"It had changed protected files, which were restored: {', '.join(record.restored)}.")
    ending += map(account_of_a_check, record.checks)
    return run._replace(steps=[*run.steps, *(f"[end] {line}" for line in ending)])


def briefing_on(review: str, diff: str) -> str:
    change = f"\n\nThis was its change:\n{clipped(diff, EARLIER_DIFF_CHARS)}" if diff else ""
    return (
        "An earlier attempt was made at this task. None of its changes is in your folder. Do better than it "
        f"did. This is what was found:\n{clipped(review, REVIEW_CHARS)}{change}"
    )
