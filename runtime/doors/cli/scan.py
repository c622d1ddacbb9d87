"""`turnward scan`: the guard over a file or a live pipe. It needs no model."""

import codecs
import io
from argparse import ArgumentParser
from collections.abc import Callable
from typing import get_args

import trio

from turnward.actors.guard.rules.base import Finding
from turnward.actors.guard.watch import PROFILE_BUDGETS, Watch
from turnward.protocol import codec
from turnward.protocol.conversation import Stream
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import GuardSettings
from turnward.runtime.doors.cli.input import Identified, Input, refused_line
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json


class _Row(Identified, kw_only=True):
    text: str
    stream: Stream | None = None


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("scan", help="look for a loop in text; exit 1 if there is one")
    parser.add_argument("file", nargs="?", help="by default, standard input")
    parser.add_argument("--profile", choices=PROFILE_BUDGETS, type=str.lower)
    parser.add_argument(
        "--stream", choices=get_args(Stream), default="answer", help="what kind of text it is"
    )
    parser.add_argument("--jsonl", action="store_true", help='{"id","text","stream"} in, {"id","hit"} out')
    add_settings_flags(parser, model=False)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    chosen = {"guard.profile": args.profile} if args.profile else {}
    guard = shell.load({"guard.enabled": True, **chosen}).settings.guard
    if args.jsonl:
        return await _rows(Input(args.file), guard, args.stream)
    source, watch, hit = Input(args.file), Watch(guard, args.stream), None
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    try:
        while not hit and (data := await source.some()):
            hit = watch.feed(decoder.decode(data))
        hit = hit or watch.feed(decoder.decode(b"", final=True)) or watch.finish()
    except UnicodeDecodeError as error:
        raise TurnwardError("bad_input", f"The input is not UTF-8: {error.reason}.") from None
    print(_describe(hit) if hit else f"No loop in {watch.chars} characters.")
    return 1 if hit else 0


def _describe(hit: Finding) -> str:
    return (
        f"Loop found by the rule `{hit.rule}`, after {hit.offset} characters.\n"
        f"  began at  character {hit.start}\n"
        f"  repeats   {hit.repeats}\n"
        f"  unit      {inert(repr(hit.unit))}"
    )


async def _rows(source: Input, guard: GuardSettings, stream: Stream) -> int:
    failed = False
    while line := await source.row():
        await trio.lowlevel.checkpoint()
        try:
            row: _Row = codec.decode(line, _Row)
        except TurnwardError as error:
            failed = True
            print_json(refused_line(line, source.line_number, error))
            continue
        watch = Watch(guard, row.stream or stream)
        hit = watch.feed(row.text) or watch.finish()
        print_json({"id": row.id, "hit": hit and hit._asdict()})
    return 2 if failed else 0
