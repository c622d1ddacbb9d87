"""`turnward select`, `compare`, `track` and `criteria`: JSON in, JSON out."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from turnward.criteria import library
from turnward.criteria.parser import parse_markdown
from turnward.protocol import codec
from turnward.protocol.commands import Compare, Opening, Select, Track
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Curve, Graded
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.batch import Answered, Row, add_batch_flags, print_batch, refuse_batch_flags
from turnward.runtime.doors.cli.input import Input
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json, warn
from turnward.runtime.doors.cli.trajectory import as_track
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.doors.python.interface import required
from turnward.runtime.doors.python.owner import owned
from turnward.runtime.flows.live import Caller

OPERATIONS: dict[str, tuple[type[Opening], str]] = {
    "select": (Select, 'the best of {"problem","candidates","criteria"}'),
    "compare": (Compare, 'both rewards for {"problem","trajectory_a","trajectory_b","criteria"}'),
    "track": (Track, 'progress over {"problem","steps"}, a chat `messages` list or an ATIF trajectory'),
}


def register(add: Callable[..., ArgumentParser]) -> None:
    for name, (_, summary) in OPERATIONS.items():
        parser = add(name, help=summary, description=summary)
        parser.add_argument("file", nargs="?", help="by default, standard input")
        parser.add_argument("--jsonl", action="store_true", help="one request a line, answered in order")
        add_batch_flags(parser)
        parser.add_argument("--dry-run", action="store_true", help="count calls and tokens, and call nothing")
        if name == "track":
            parser.add_argument(
                "--online", metavar="PROBLEM", help="score each line of input as the next step"
            )
        add_settings_flags(parser)
        parser.set_defaults(run=run, online=None)
    parser = add("criteria", help="list the rubrics, or check and print one")
    parser.add_argument("name", nargs="?", help="a name or a path")
    parser.add_argument("--json", action="store_true", help="print it as parsed")
    parser.set_defaults(run=show_criteria)


async def show_criteria(shell: Shell) -> int:
    if shell.args.name is None:
        rubrics = {name: parse_markdown(text) for name, text in library.shipped().items()}
        if shell.args.json:
            print_json(rubrics)
        else:
            print("\n".join(f"{name:22}{', '.join(c.id for c in r.criteria)}" for name, r in rubrics.items()))
        return 0
    text = library.source(shell.args.name, paths=True)
    rubric = parse_markdown(text)
    if shell.args.json:
        print_json(rubric)
    else:
        print(inert(text), end="")
    return 0


async def run(shell: Shell) -> int:
    source = Input(shell.args.file)
    async with shell.node() as node:
        if shell.args.online:
            return await _online(shell, node, source)
        if shell.args.jsonl:
            answer = partial(_answer_row, shell, node)
            return await print_batch(shell, node, source, answer, arrays=shell.args.command == "track")
        refuse_batch_flags(shell.args)
        if not (request := await source.whole()).strip():
            raise TurnwardError("bad_input", "The input is empty. It should be one JSON object.")
        output, result = await _operate(shell, node, request, "1")
    print_json(output)
    if isinstance(result, Curve) and sys.stderr.isatty():
        _draw(result)
    if result.error:
        warn(f"grading: {result.grading}. {result.error.message}")
    return int(result.grading == "none")


async def _operate(shell: Shell, node: Node, data: bytes, name: str) -> tuple[dict[str, Any], Graded]:
    kind, document = OPERATIONS[shell.args.command][0], codec.decode(data, Any)
    document = codec.validated(as_track(document) if kind is Track else document, dict[str, Any])
    label = {"id": document.pop("id")} if "id" in document else {}
    forced = {"turn": name, "online": False} if kind is Track else {"turn": name}
    command = codec.validated(document | forced | ({"dry_run": True} if shell.args.dry_run else {}), kind)
    async with owned(node.turns, command, "cli", Caller(may_read_files=True)) as turn:
        ended = await turn.result()
    result: Graded = required(ended, ended.verdict or ended.comparison or ended.curve)
    return label | msgspec.structs.asdict(result), result


async def _answer_row(shell: Shell, node: Node, row: Row) -> Answered:
    output, result = await _operate(shell, node, row.data, str(row.number))
    if result.error:
        warn(f"line {row.number}: grading: {result.grading}. {result.error.message}")
    return Answered(output, result.grading != "none")


async def _online(shell: Shell, node: Node, source: Input) -> int:
    async with Runtime(node).tracking(shell.args.online, dry_run=shell.args.dry_run) as turn:
        while line := await source.line():
            print_json(await turn.step(line.decode(errors="replace")))
        curve = await turn.finish()
    print_json(curve)
    return int(curve.grading == "none")


def _draw(curve: Curve) -> None:
    for step, score in zip(curve.checkpoint_steps, curve.scores, strict=True):
        bar = "failed" if score is None else f"{'█' * round(40 * score):·<40} {score:.2f}"
        print(f"step {step:>4} {bar}", file=sys.stderr)
    print(f"advice: {curve.advice}", file=sys.stderr)
