"""A run's attempts in plain words."""

import re
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from turnward.protocol.runs import AttemptRecord, CheckResult, RunRecord, duration, first_few
from turnward.runtime.doors.cli.shell import money

SHOWN_LINES = 15
_LAST_BYTES = 2_000


def line_of_an_attempt(index: int, attempt: AttemptRecord, currency: str) -> str:
    """Its state comes first, for a narrow terminal."""
    usage = attempt.usage
    steps = "1 step" if attempt.turns == 1 else f"{attempt.turns} steps"
    cost = f"{usage.input_tokens + usage.output_tokens:,} tokens"
    if usage.cost is not None:
        cost = f"{money(usage.cost)} {currency}"
    took = duration((attempt.ended or time.time()) - attempt.started)
    facts = [attempt.outcome or attempt.state, steps, cost, took]
    if attempt.diffstat:
        facts.append(attempt.diffstat.splitlines()[-1].split(",")[0].strip())
    if attempt.score is not None:
        facts.append(f"score {attempt.score:.2f}")
    return f"Attempt {index}: {', '.join(facts)}. {attempt.reason}".rstrip()


def account_of_attempts(record: RunRecord) -> Iterator[str]:
    for index, attempt in enumerate(record.attempts):
        yield line_of_an_attempt(index, attempt, record.currency)
        if attempt.restored:
            yield f"Protected files of attempt {index} were restored: {first_few(attempt.restored)}."
    if record.winner is None:
        yield from _of_the_last_failure(record.attempts)
    else:
        winner = record.attempts[record.winner]
        yield f"The winner is attempt {record.winner}. {record.verdict}\n{winner.diffstat}".rstrip()
        yield from cautions_about(winner, record)
    if record.outcome and not record.applied:
        yield from _of_what_is_kept(record)


def cautions_about(attempt: AttemptRecord, record: RunRecord) -> Iterator[str]:
    """How its change differs from what was checked, or from what the user would expect."""
    if attempt.left_out:
        names = first_few(attempt.left_out)
        yield f"Not in its change, since git ignores them or --setup made them: {names}."
    if attempt.stashed:
        kept = "That work stays in your folder, and the change has not been tested with it"
        yield f"It had stashed your uncommitted work in {first_few(attempt.stashed)}. {kept}."
    if attempt.undone:
        undo = _git_apply(attempt, record, "--reverse", f"--include={_as_a_pattern(attempt.undone[0])}")
        lost = f"Its change removes uncommitted work of yours in {first_few(attempt.undone)}."
        yield f"{lost} Once it is applied, this puts a file back as you had it: {undo}"


def how_to_merge(attempt: AttemptRecord, record: RunRecord) -> str:
    return f"To apply what fits, and have the rest in .rej files: {_git_apply(attempt, record, '--reject')}"


def of_a_check(check: CheckResult, what: str = "check") -> str:
    return f"The {what} `{check.command}` {check.ending}.{'' if check.passed else _quoted(check.output)}"


def _git_apply(attempt: AttemptRecord, record: RunRecord, *how: str) -> str:
    return shlex.join(["git", "-C", record.repository or ".", "apply", *how, attempt.patch or ""])


def _as_a_pattern(path: str) -> str:
    return re.sub(r"[\[*?\\]", r"\\\g<0>", path)


def _quoted(output: str) -> str:
    return "".join(f"\n  | {line}" for line in output.strip().splitlines()[-SHOWN_LINES:])


def _of_the_last_failure(attempts: list[AttemptRecord]) -> Iterator[str]:
    """An agent that lacks a key or a permission says so only in its own output."""
    for index, attempt in reversed([*enumerate(attempts)]):
        lines = [of_a_check(one, "set-up") for one in attempt.setup if not one.passed]
        did_nothing = attempt.command_status or not attempt.diffstat
        printed = _quoted(_end_of(attempt.stderr) + _end_of(attempt.stdout))
        if did_nothing and printed and attempt.outcome in ("finished", "checks_failed"):
            lines.append(f"The output of attempt {index} ended:{printed}")
        lines += [of_a_check(one) for one in attempt.checks if not one.passed]
        if lines:
            yield from lines
            return


def _end_of(path: str | None) -> str:
    with suppress(OSError):
        return Path(path).read_bytes()[-_LAST_BYTES:].decode(errors="replace") if path else ""
    return ""


def _of_what_is_kept(record: RunRecord) -> Iterator[str]:
    if output := next((attempt.stdout for attempt in record.attempts if attempt.stdout), None):
        yield f"What the attempts left is kept in {Path(output).parent.parent}"
    if record.outcome == "not_applied" and record.winner is not None:
        yield how_to_merge(record.attempts[record.winner], record)
    elif any(attempt.diffstat for attempt in record.attempts):
        passed = (str(index) for index, attempt in enumerate(record.attempts) if attempt.passed)
        which = next(passed, "ATTEMPT") if record.winner is None else record.winner
        yield f"To apply a change: turnward runs apply {record.id} {which}"
