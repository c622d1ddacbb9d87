"""`turnward runs`: lists the records of runs, or prints one."""

import sys
import time
from argparse import ArgumentParser

from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import RunRecord, duration
from turnward.runtime.doors.cli.run_words import account_of, ending_of
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, money, print_json
from turnward.runtime.settings.sources import default_home
from turnward.runtime.state.runs import RunRecords

_HEADINGS = ("ID", "STARTED", "TIME", "OUTCOME", "STATUS", "REQUESTS", "TOKENS", "COST", "STOPS", "NAME")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("verb", nargs="?", choices=["show"], help="print one: in words on a terminal")
    parser.add_argument("id", nargs="?", metavar="ID", help="its id, the beginning of that, or its name")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_settings_flags(parser, model=False)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    if args.verb and not args.id:
        raise TurnwardError("bad_message", "Say which, as in: turnward runs show ID")
    shell.untrusted = ()  # Nothing is run.
    store = RunRecords(shell.load().settings.home or str(default_home()))
    records = store.newest_first()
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
