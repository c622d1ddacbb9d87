"""`turnward scan`: the guard over text or conversations, in files or a live pipe. It needs no model."""

import codecs
import io
import re
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

import msgspec
import trio
from msgspec import Struct

from turnward.actors.guard.rules import Finding
from turnward.actors.guard.steps import Review, hit_of, review
from turnward.actors.guard.watch import PROFILES, Watch
from turnward.protocol import codec
from turnward.protocol.conversation import Stream
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.formats.recordings import recorded
from turnward.protocol.message import Opaque
from turnward.protocol.settings import GuardSettings
from turnward.runtime.doors.cli.input import Input, refused_line
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json, progress_bar, warn

_CONVERSATION = re.compile(rb'\W*[\[{].*"(role|schema_version|messages|trajectory)"\s*:', re.DOTALL)


class _Row(Struct):
    text: str
    stream: Stream | None = None


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("files", nargs="*", metavar="file", help="by default, standard input")
    parser.add_argument("--profile", choices=PROFILES, type=str.lower)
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
    scanner = _Scanner(shell.load({"guard.enabled": True, **chosen}).settings.guard, args.stream)
    if not args.jsonl and len(args.files) < 2:
        found = await scanner.whole(Input(args.files[0] if args.files else None))
        print(_describe(found))
        return 1 if found.hit else 0
    with progress_bar("scan", None if args.jsonl else len(args.files)) as advance:
        for name in args.files or [None]:
            if args.jsonl:
                await scanner.rows(Input(name), advance)
            else:
                await scanner.file(name, advance)
    warn(scanner.summary())
    if scanner.unread:
        return 2
    return 1 if scanner.rules and not args.jsonl else 0


class _Scanner:
    """Runs the guard over each input, and keeps count for the summary."""

    def __init__(self, guard: GuardSettings, stream: Stream) -> None:
        self._guard = guard
        self._stream = stream
        self.rules: Counter[str] = Counter()
        self.unread = 0
        self._read = 0
        self._chars = 0
        self._chars_after = 0
        self._steps = 0
        self._steps_after = 0

    async def whole(self, source: Input) -> Review:
        """Text is read only as far as its hit, so that a live pipe is reported at once."""
        data = await source.some()
        if _CONVERSATION.match(data):
            data = data.removeprefix(codecs.BOM_UTF8) + await source.whole()
            with suppress(msgspec.DecodeError, RecursionError):
                if (entries := recorded(msgspec.json.decode(data))) is not None:
                    return review(entries, self._guard)
        watch = Watch(self._guard, self._stream)
        finding = None
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
        try:
            while data and not (finding := watch.feed(decoder.decode(data))):
                data = await source.some()
            finding = finding or watch.feed(decoder.decode(b"", final=True)) or watch.finish()
        except UnicodeDecodeError as error:
            raise TurnwardError("bad_input", f"The input is not UTF-8: {error.reason}.") from None
        return _of_text(watch, finding, self._stream)

    async def file(self, name: str, advance: Callable[[], None]) -> None:
        try:
            found = self._count(await self.whole(Input(name)))
            print(f"{inert(name)}: {_describe(found)}")
        except TurnwardError as error:
            self.unread += 1
            warn(f"{name}: {error}")
        advance()

    async def rows(self, source: Input, advance: Callable[[], None]) -> None:
        while line := await source.row():
            await trio.lowlevel.checkpoint()
            try:
                document = codec.decode(line, Opaque)
                hit = self._count(self._row(document)).hit
                print_json({"id": document.get("id"), "hit": hit and _fields(hit)})
            except TurnwardError as error:
                self.unread += 1
                print_json(refused_line(line, source.line_number, error))
            advance()

    def summary(self) -> str:
        rules = ", ".join(f"{count} {rule}" for rule, count in self.rules.most_common())
        said = f"{self.rules.total()} of {self._read} would have been stopped"
        if rules:
            said += f" ({rules}). After that point came {self._chars_after} of the {self._chars} characters"
            said += f" that the model wrote ({self._chars_after / max(1, self._chars):.1%})"
            if self._steps:
                said += f", and {self._steps_after} of its {self._steps} steps"
        return said + (f". {self.unread} could not be read." if self.unread else ".")

    def _row(self, document: Opaque) -> Review:
        if "text" not in document and (entries := recorded(document)) is not None:
            return review(entries, self._guard)
        row = codec.validated(document, _Row)
        watch = Watch(self._guard, row.stream or self._stream)
        return _of_text(watch, watch.feed(row.text) or watch.finish(), row.stream or self._stream)

    def _count(self, found: Review) -> Review:
        self._read += 1
        self._chars += found.chars
        self._steps += found.steps
        if found.hit:
            self.rules[found.hit.rule] += 1
            self._chars_after += found.chars_after
            self._steps_after += found.steps - found.hit.step
        return found


def _of_text(watch: Watch, finding: Finding | None, stream: Stream) -> Review:
    if not finding:
        return Review(None, 0, watch.chars, 0)
    return Review(hit_of(finding, stream), 0, watch.chars, watch.chars - finding.offset)


def _fields(hit: Hit) -> Opaque:
    fields = {name: getattr(hit, name) for name in ("rule", "unit", "repeats", "offset", "start")}
    if hit.summary:
        fields["summary"] = hit.summary
    if hit.step:
        fields |= {"step": hit.step, "stream": hit.stream}
    return fields


def _describe(found: Review) -> str:
    hit = found.hit
    if not hit:
        return f"No loop in {found.steps} steps." if found.steps else f"No loop in {found.chars} characters."
    where = f"at step {hit.step} of {found.steps}" if hit.step else f"after {hit.offset} characters"
    if hit.summary:
        return f"Loop found by the rule `{hit.rule}`, {where}.\n  {inert(hit.summary)}"
    return (
        f"Loop found by the rule `{hit.rule}`, {where}.\n"
        f"  began at  character {hit.start}\n"
        f"  repeats   {hit.repeats}\n"
        f"  unit      {inert(repr(hit.unit))}"
    )
