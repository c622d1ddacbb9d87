"""`turnward runs`: lists the records of runs, prints one, or applies the change of one of its attempts."""

import sys
import time
from argparse import ArgumentParser
from pathlib import Path

from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import FAILING_STATUS, RunRecord, duration
from turnward.runtime.copies import patches, scratch
from turnward.runtime.doors.cli.attempt_words import cautions_about, how_to_merge
from turnward.runtime.doors.cli.run_words import account_of, ending_of
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, money, print_json, warn
from turnward.runtime.settings.sources import default_home
from turnward.runtime.state.runs import RunRecords

_HEADINGS = ("ID", "STARTED", "TIME", "OUTCOME", "STATUS", "REQUESTS", "TOKENS", "COST", "STOPS", "NAME")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument(
        "verb", nargs="?", choices=["show", "apply"], help="print one, or apply an attempt's change"
    )
    parser.add_argument("id", nargs="?", metavar="ID", help="its id, the beginning of that, or its name")
    parser.add_argument(
        "attempt", nargs="?", type=int, metavar="ATTEMPT", help="from 0 (default: the winner)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_settings_flags(parser, model=False)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    if args.verb and not args.id:
        raise TurnwardError("bad_message", f"Say which, as in: turnward runs {args.verb} ID")
    if args.verb == "show" and args.attempt is not None:
        raise TurnwardError(
            "bad_message", "`turnward runs show` takes only an ID, and shows all its attempts."
        )
    await scratch.sweep()
    shell.untrusted = ()  # Nothing is run.
    store = RunRecords(shell.load().settings.home or str(default_home()))
    records = store.newest_first()
    if args.verb == "apply":
        return await _apply(_named(args.id, records), args.attempt)
    if args.verb:
        _show(_named(args.id, records), as_json=args.json or not sys.stdout.isatty())
    elif args.json:
        print_json(records)
    elif records:
        _print_a_table(records)
    else:
        print(inert(f"No run is on record in {store.folder}."))
    return 0


def _named(name: str, records: list[RunRecord]) -> RunRecord:
    """Of several runs of one name, the newest."""
    by_name = [record for record in records if name in (record.id, record.name)]
    by_id = [record for record in records if record.id.startswith(name.lower())]
    if len(by_id) > 1 and not by_name:
        raise TurnwardError(
            "bad_message", f"The ids of {len(by_id)} runs begin with {name}. Give more of it."
        )
    if not (by_name or by_id):
        raise TurnwardError("not_found", f"No run {name} is on record. `turnward runs` lists those that are.")
    return (by_name or by_id)[0]


async def _apply(record: RunRecord, index: int | None) -> int:
    index = record.winner if index is None else index
    if not (record.attempts and record.repository):
        raise TurnwardError("bad_message", f"The run {record.id} made no attempts.")
    if index is None or not 0 <= index < len(record.attempts):
        raise TurnwardError("bad_message", f"Say which attempt, from 0 to {len(record.attempts) - 1}.")
    attempt = record.attempts[index]
    if not attempt.patch:
        raise TurnwardError("not_found", f"Attempt {index} has left no patch. {attempt.reason}".strip())
    try:
        await patches.apply(Path(attempt.patch), Path(record.repository))
    except TurnwardError as error:
        warn(f"Attempt {index} does not fit {record.repository}. {error} Its patch is {attempt.patch}")
        warn(how_to_merge(attempt, record))
        return FAILING_STATUS["not_applied"]
    if attempt.diffstat:
        print(inert(f"The change of attempt {index} is in {record.repository}.\n{attempt.diffstat}"))
    else:
        print(f"Attempt {index} changed nothing.")
    for caution in cautions_about(attempt, record):
        warn(caution)
    return 0


def _show(record: RunRecord, *, as_json: bool) -> None:
    if as_json:
        print_json(record, indent=2)
        return
    began = f"It ran {record.program} in {record.folder}, from {_moment(record.started)}."
    print(inert("\n".join([ending_of(record), began, *account_of(record)])))


def _print_a_table(records: list[RunRecord]) -> None:
    rows = [_HEADINGS, *map(_row, records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(inert("  ".join(map(str.ljust, row, widths)).rstrip()))


def _row(record: RunRecord) -> tuple[str, ...]:
    usage = record.usage
    return (
        record.id,
        _moment(record.started),
        duration(record.seconds if record.outcome else time.time() - record.started),
        record.outcome or "running",
        "-" if record.exit_status is None else str(record.exit_status),
        str(record.requests),
        str(usage.input_tokens + usage.output_tokens),
        "-" if usage.cost is None else f"{money(usage.cost)} {record.currency}",
        str(record.stops),
        " ".join(record.name.split()),
    )


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))
