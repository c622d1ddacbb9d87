"""`turnward scan`: the guard over text, conversations and agents' logs. It needs no model."""

import os
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from typing import NamedTuple, get_args

import trio
from msgspec import Struct
from msgspec.structs import replace

from turnward.actors.guard.watch import PROFILES
from turnward.protocol import codec
from turnward.protocol.conversation import Stream
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.formats.recordings import recorded
from turnward.protocol.message import Opaque
from turnward.runtime.doors.cli.input import Input, refused_line
from turnward.runtime.doors.cli.progress import progress_bar
from turnward.runtime.doors.cli.scanning import Scanned, Scanner
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json, warn

_QUICK_BYTES = 4 * 2**20
"""A lone file that is smaller gets no progress bar."""
_LOG_SUFFIXES = (".json", ".jsonl", ".ndjson")
_UNREADABLE_LOGS = {
    (".jsonl.zst", ".jsonl.gz", ".json.gz"): "Compressed logs were not read: {}. Unpack them first.",
    ("opencode.db",): "opencode's database was not read ({}). `opencode export` writes a session as JSON.",
}


class _Row(Struct):
    text: str
    stream: Stream | None = None


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="path",
        help="a file, or a folder of agents' logs. By default, standard input",
    )
    parser.add_argument(
        "--profile", choices=PROFILES, type=str.lower, help="by default `agent` for agents' logs"
    )
    parser.add_argument(
        "--stream", choices=get_args(Stream), default="answer", type=str.lower, help="what kind of text it is"
    )
    parser.add_argument(
        "--jsonl", action="store_true", help='{"id"} with "text" or "messages" in, {"id","hit"} out'
    )
    add_settings_flags(parser, model=False)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    chosen = {"guard.profile": args.profile} if args.profile else {}
    loaded = shell.load({"guard.enabled": True, **chosen})
    settings = loaded.settings
    has_a_profile = "guard.profile" in loaded.sources
    guard_of_logs = settings.guard if has_a_profile else replace(settings.guard, profile="agent")
    scanner = Scanner(settings.guard, guard_of_logs, args.stream)
    names = args.files or ["-"]
    if args.jsonl:
        return await _scan_rows(scanner, names)
    if len(names) > 1 or await trio.Path(names[0]).is_dir():
        return await _scan_files(scanner, names)
    source = Input(names[0])
    is_long = (source.size or 0) > _QUICK_BYTES
    with (
        progress_bar("scan", source.size, of_bytes=True)
        if is_long
        else nullcontext(source.on_read) as advance
    ):
        source.on_read = advance
        found = await scanner.anything(source, "The input" if names[0] == "-" else names[0])
    for one in sorted(found, key=_waste, reverse=True):
        print(f"{inert(one.agent)}: {_describe(one)}" if one.agent and len(found) > 1 else _describe(one))
    return 1 if any(one.hit for one in found) else 0


class _Totals:
    """Keeps count for the summary."""

    def __init__(self) -> None:
        self.rules: Counter[str] = Counter()
        self.unread = 0
        self._read = 0
        self._chars = 0
        self._chars_after = 0
        self._steps = 0
        self._steps_after = 0
        self._tokens = 0
        self._tokens_after = 0

    def add(self, found: Scanned) -> None:
        self._read += 1
        self._chars += found.chars
        self._steps += found.steps
        self._tokens += found.tokens
        if found.hit:
            self.rules[found.hit.rule] += 1
            self._chars_after += found.chars_after
            self._steps_after += found.steps - found.hit.step
            self._tokens_after += found.tokens_after

    def summary(self) -> str:
        rules = ", ".join(f"{count} {rule}" for rule, count in self.rules.most_common())
        said = f"{self.rules.total()} of {self._read} would have been stopped"
        if rules:
            said += f" ({rules}). After that point came {self._chars_after} of the {self._chars} characters"
            said += f" that the model wrote ({self._chars_after / max(1, self._chars):.1%})"
            if self._steps:
                said += f", and {self._steps_after} of its {self._steps} steps"
            if self._tokens:
                said += f". That would have saved {self._tokens_after} of {self._tokens} tokens"
                said += f" ({self._tokens_after / self._tokens:.1%})"
        return said + (f". {self.unread} could not be read." if self.unread else ".")


async def _scan_rows(scanner: Scanner, names: list[str]) -> int:
    totals = _Totals()
    with progress_bar("scan") as advance:
        for source in map(Input, names):
            while line := await source.row():
                await trio.lowlevel.checkpoint()
                try:
                    document = codec.decode(line, Opaque)
                    found = _scan_row(scanner, document)
                    totals.add(found)
                    print_json({"id": document.get("id"), "hit": found.hit and _fields(found.hit)})
                except TurnwardError as error:
                    totals.unread += 1
                    print_json(refused_line(line, source.line_number, error))
                advance()
    warn(totals.summary())
    return 2 if totals.unread else 0


def _scan_row(scanner: Scanner, document: Opaque) -> Scanned:
    if "text" not in document and (recording := recorded(document)):
        return scanner.recording(recording)[0]
    row = codec.validated(document, _Row)
    return scanner.text(row.text, row.stream)


class _File(NamedTuple):
    path: str
    was_named: bool
    """One that was only found in a folder is read if it is a log, and listed if it is stuck."""


async def _scan_files(scanner: Scanner, names: list[str]) -> int:
    totals = _Totals()
    paths = list(_files_of(names, totals))
    files = [file for file in paths if file.was_named or file.path.lower().endswith(_LOG_SUFFIXES)]
    passed_over = len(paths) - len(files)
    misnamed = False
    listed: list[tuple[str, Scanned]] = []
    with progress_bar("scan", sum(map(_size_of, files)), of_bytes=True) as advance:
        for path, was_named in files:
            scan = scanner.anything if was_named else scanner.only_logs
            try:
                with closing(Input(path)) as source:
                    source.on_read = advance
                    found = await scan(source, path)
            except TurnwardError as error:
                totals.unread += 1
                misnamed = misnamed or was_named
                warn(f"{path}: {error}")
                continue
            if not found:
                passed_over += 1
            for one in found:
                totals.add(one)
                if one.hit or was_named:
                    listed.append((f"{path} ({one.agent})" if one.agent and len(found) > 1 else path, one))
    for name, one in sorted(listed, key=lambda pair: _waste(pair[1]), reverse=True):
        readable_name = os.fsencode(name).decode(errors="backslashreplace")
        print(f"{inert(readable_name)}: {_describe(one)}")
    _tell_of_the_rest(paths, passed_over)
    warn(totals.summary())
    if totals.rules and not misnamed:
        return 1
    return 2 if totals.unread else 0


def _files_of(names: list[str], totals: _Totals) -> Iterator[_File]:
    def note(error: OSError) -> None:
        totals.unread += 1
        warn(f"Cannot read {error.filename}: {error.strerror}.")

    seen: set[str] = set()

    def is_new(path: str) -> bool:
        real = os.path.realpath(path)
        was_seen = real in seen
        seen.add(real)
        return not was_seen

    for name in filter(is_new, names):
        if not os.path.isdir(name):
            yield _File(name, was_named=True)
            continue
        for folder, folders, files in os.walk(name, onerror=note, followlinks=True):
            folders[:] = [inner for inner in sorted(folders) if is_new(os.path.join(folder, inner))]
            paths = [os.path.join(folder, file) for file in sorted(files)]
            yield from (
                _File(path, was_named=False) for path in paths if os.path.isfile(path) and is_new(path)
            )


def _size_of(file: _File) -> int:
    with suppress(OSError):  # Opening it will say why.
        return os.path.getsize(file.path)
    return 0


def _tell_of_the_rest(files: list[_File], passed_over: int) -> None:
    for endings, message in _UNREADABLE_LOGS.items():
        if found := [file for file in files if not file.was_named and file.path.endswith(endings)]:
            warn(message.format(len(found)))
    if passed_over:
        warn(f"{passed_over} of the files held no whole log of an agent. Name one to read it as plain text.")


def _waste(found: Scanned) -> tuple[bool, int, int]:
    return bool(found.hit), found.tokens_after, found.chars_after


def _fields(hit: Hit) -> Opaque:
    fields = {name: getattr(hit, name) for name in ("rule", "unit", "repeats", "offset", "start")}
    if hit.summary:
        fields["summary"] = hit.summary
    if hit.step:
        fields |= {"step": hit.step, "stream": hit.stream}
    return fields


def _describe(found: Scanned) -> str:
    hit = found.stop if found.tokens and found.stop else found.hit
    if not hit:
        return f"No loop in {found.steps} steps." if found.steps else f"No loop in {found.chars} characters."
    where = f"at step {hit.step} of {found.steps}" if hit.step else f"after {hit.offset} characters"
    lines = [f"Loop found by the rule `{hit.rule}`, {where}."]
    if hit.summary:
        lines.append(inert(hit.summary))
    else:
        lines += [
            f"began at  character {hit.start}",
            f"repeats   {hit.repeats}",
            f"unit      {inert(repr(hit.unit))}",
        ]
    if found.tokens and found.stop:
        lines.append(f"{found.tokens_after} tokens were spent after that point, of {found.tokens} in all.")
    elif found.tokens:
        lines.append(
            "`turnward run` would have cut only that reply and asked again, so no tokens are counted."
        )
    return "\n  ".join(lines)
