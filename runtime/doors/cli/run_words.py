"""A run's record in plain words, for its closing lines and for `turnward runs`."""

import time
from collections.abc import Iterator

from turnward.protocol.records import HitRecord
from turnward.protocol.runs import ModelSpend, RunRecord, duration
from turnward.runtime.doors.cli.attempt_words import account_of_attempts, of_a_check
from turnward.runtime.doors.cli.shell import money, spent

SHOWN_STOPS = 10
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
        limits.stops and f"{limits.stops:,} {'stop' if limits.stops == 1 else 'stops'}",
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
        yield from account_of_attempts(record)
    else:
        yield from map(of_a_check, record.checks)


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
