"""A run's record in plain words, for its closing lines and for `turnward runs`."""

import time
from collections.abc import Iterator
from pathlib import Path

from turnward.protocol.records import HitRecord
from turnward.protocol.runs import AttemptRecord, CheckResult, ModelSpend, RunRecord, duration
from turnward.runtime.doors.cli.shell import money, spent

SHOWN_STOPS = 10
SHOWN_LINES = 15
SHOWN_FILES = 5
_UNIT_CHARS = 120
_NOTHING_CAME = (
    "no request came through for the guard. The command may set its own base URL, may be an agent that needs "
    "--agent, or may not have asked a model."
)
_PRICED_BY = {
    "settings": "at the prices in the settings",
    "server": "as its server reported",
    "table": "at list prices",
}


def limits_of(record: RunRecord) -> str | None:
    limits = record.limits
    each = [
        limits.cost and f"{money(limits.cost)} {record.currency}",
        limits.tokens and f"{limits.tokens:,} tokens",
        limits.requests and f"{limits.requests:,} requests",
        limits.seconds and duration(limits.seconds),
        limits.stops and f"{limits.stops:,} stops",
    ]
    return f"Limits in force: {', '.join(words for words in each if words)}." if any(each) else None


def last_line_of(record: RunRecord, *, is_stored: bool) -> str:
    where = f" Its record: turnward runs show {record.id}" if is_stored else ""
    return ending_of(record) + where


def account_of(record: RunRecord) -> Iterator[str]:
    """What happened in it."""
    yield from record.warnings
    yield _tally(record)
    for model, spend in record.models.items():
        if spend.input_tokens or spend.output_tokens:
            yield _of_a_model(model, spend, record.currency)
    if record.told_to_finish:
        yield "The model was told to finish, since a limit was near. Its work may be cut short."
    stops = [hit for hit in record.hits if hit.is_a_stop]
    if len(stops) > SHOWN_STOPS:
        yield f"The record has {len(stops) - SHOWN_STOPS} earlier stops."
    yield from map(_of_a_stop, stops[-SHOWN_STOPS:])
    if record.attempts:
        yield from _of_the_attempts(record)
    else:
        yield from map(_of_a_check, record.checks)


def ending_of(record: RunRecord) -> str:
    run = f'The run "{record.name}"'
    if not record.outcome:
        return f"{run} has been going for {duration(time.time() - record.started)}."
    status = "" if record.exit_status is None else f", with exit status {record.exit_status}"
    return f"{run} ended `{record.outcome}` after {duration(record.seconds)}{status}. {record.reason}"


def _tally(record: RunRecord) -> str:
    if not record.turns:
        return _NOTHING_CAME
    by_count = sorted(record.loops.items(), key=lambda pair: -pair[1])
    rules = ", ".join(f"{count} {rule}" for rule, count in by_count)
    if rules:
        loops = f"loops found: {rules}; replies cut: {record.stops}"
    elif not record.guarded:
        loops = "the guard was off"
    else:
        loops = "no loop was found" if record.outcome in ("over_budget", "cancelled") else "nothing was cut"
    unsent = f", {record.unsent} not sent" if record.unsent else ""
    failed = f", {sum(record.errors.values())} failed ({', '.join(record.errors)})" if record.errors else ""
    currency = "" if record.usage.cost is None else f" {record.currency}"
    return f"requests: {record.turns}{unsent}{failed}; {loops}; spent: {spent(record.usage)}{currency}."


def _of_a_model(model: str, spend: ModelSpend, currency: str) -> str:
    cache = f"{spend.cached_tokens} read from the cache, {spend.cache_write_tokens} written to it"
    tokens = f"{spend.input_tokens} tokens in ({cache}) and {spend.output_tokens} out"
    if spend.cost is None or not spend.priced_by:
        return f"{model}: {tokens}, with no price."
    return f"{model}: {tokens}, costing {money(spend.cost)} {currency} {_PRICED_BY[spend.priced_by]}."


def _of_a_stop(hit: HitRecord) -> str:
    unit = " ".join(hit.unit.split())[:_UNIT_CHARS]
    what = " ".join(hit.summary.split()) or f'The {hit.stream} repeated "{unit}".'
    return f"Stopped at {time.strftime('%H:%M:%S', time.localtime(hit.time))} (rule: {hit.rule}). {what}"


def _of_a_check(check: CheckResult, what: str = "check") -> str:
    return f"The {what} `{check.command}` {check.ending}.{'' if check.passed else _quoted(check.output)}"


def _quoted(output: str) -> str:
    return "".join(f"\n  | {line}" for line in output.strip().splitlines()[-SHOWN_LINES:])


def line_of_an_attempt(index: int, attempt: AttemptRecord, currency: str) -> str:
    """Its steps, its cost and its state."""
    usage = attempt.usage
    steps = "1 step" if attempt.turns == 1 else f"{attempt.turns} steps"
    cost = f"{usage.input_tokens + usage.output_tokens:,} tokens"
    if usage.cost is not None:
        cost = f"{money(usage.cost)} {currency}"
    state = f"{attempt.outcome}. {attempt.reason}" if attempt.outcome else attempt.state
    score = "" if attempt.score is None else f" It scored {attempt.score:.2f}."
    took = duration((attempt.ended or time.time()) - attempt.started)
    return f"Attempt {index}: {steps}, {cost}, {took}, {state}{score}"


def _of_the_attempts(record: RunRecord) -> Iterator[str]:
    for index, attempt in enumerate(record.attempts):
        yield line_of_an_attempt(index, attempt, record.currency)
        if attempt.restored:
            names = ", ".join(attempt.restored[:SHOWN_FILES])
            more = ", and more" if len(attempt.restored) > SHOWN_FILES else ""
            yield f"Attempt {index} had changed protected files, which were restored: {names}{more}."
    if record.winner is None:
        yield from _of_the_last_failure(record.attempts)
    else:
        diffstat = record.attempts[record.winner].diffstat or " It changed nothing."
        yield f"The winner is attempt {record.winner}. {record.verdict}\n{diffstat}"
    if record.outcome and not record.applied:
        yield from _of_what_is_kept(record)


def _of_the_last_failure(attempts: list[AttemptRecord]) -> Iterator[str]:
    for attempt in reversed(attempts):
        failed = [_of_a_check(one, "set-up") for one in attempt.setup if not one.passed]
        failed += [_of_a_check(one) for one in attempt.checks if not one.passed]
        if failed:
            yield from failed
            return


def _of_what_is_kept(record: RunRecord) -> Iterator[str]:
    if output := next((attempt.stdout for attempt in record.attempts if attempt.stdout), None):
        yield f"Each attempt's patch and output are kept in {Path(output).parent.parent}"
    if any(attempt.diffstat for attempt in record.attempts):
        which = "ATTEMPT" if record.winner is None else record.winner
        yield f"To apply a change: turnward runs apply {record.id} {which}"
