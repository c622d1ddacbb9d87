"""`turnward select`, `compare` and `track`: JSON in, JSON out."""

import sys
from argparse import ArgumentParser
from contextlib import closing
from typing import Any

import msgspec

from turnward.protocol import codec
from turnward.protocol.commands import Assessing, Compare, Select, Track
from turnward.protocol.conversation import Entry, transcript
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Ended
from turnward.protocol.formats.recordings import recorded
from turnward.protocol.results import Curve, Graded
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.batches.batch import (
    RowBatch,
    add_batch_flags,
    print_batch,
    refuse_batch_flags,
)
from turnward.runtime.doors.cli.batches.output import Answered
from turnward.runtime.doors.cli.batches.rows import Row, Rows
from turnward.runtime.doors.cli.input import Input
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, print_json, warn
from turnward.runtime.doors.python.api import required
from turnward.runtime.doors.python.embedded import Runtime, owned
from turnward.runtime.flows.judging import run_in
from turnward.runtime.flows.live import Caller
from turnward.runtime.settings.overrides import options_of

OPERATIONS: dict[str, type[Assessing]] = {"select": Select, "compare": Compare, "track": Track}


def add_arguments(parser: ArgumentParser, name: str) -> None:
    of_runs = (
        "" if name == "track" else ". A candidate in it is a text, a list of messages or an ATIF trajectory"
    )
    parser.add_argument("file", nargs="?", help=f"one JSON object, by default on standard input{of_runs}")
    parser.add_argument("--jsonl", action="store_true", help="one request a line, answered in order")
    add_batch_flags(parser)
    parser.add_argument("--dry-run", action="store_true", help="count calls and tokens, and call nothing")
    if name == "track":
        parser.add_argument("--online", metavar="PROBLEM", help="score each line of input as the next step")
    add_settings_flags(parser)
    parser.set_defaults(run=run, online=None)


async def run(shell: Shell) -> int:
    with closing(Input(shell.args.file)) as source:
        return await _answer(shell, source)


async def _answer(shell: Shell, source: Input) -> int:
    async with shell.node() as node:
        if shell.args.online:
            return await _online(shell, node, source)
        if shell.args.jsonl:
            rows = Rows.of_lines(source, source.count_rows(), arrays=shell.args.command == "track")
            return await print_batch(_JudgingBatch(shell, node), rows)
        refuse_batch_flags(shell.args)
        if not (request := await source.whole()).strip():
            raise TurnwardError("bad_input", "The input is empty. It should be one JSON object.")
        command, label = _command_in(request, shell, "1")
        async with owned(node.turns, command, "cli", Caller(trusted=True)) as turn:
            result = _result_of(await turn.result())
    print_json(label | msgspec.structs.asdict(result))
    if isinstance(result, Curve) and sys.stderr.isatty():
        _draw(result)
    if result.error:
        warn(f"grading: {result.grading}. {result.error.message}")
    return 1 if result.grading == "none" else 0


def _command_in(data: bytes, shell: Shell, name: str) -> tuple[Assessing, dict[str, Any]]:
    """The command, and the `id` that goes with its result."""
    kind = OPERATIONS[shell.args.command]
    document = codec.decode(data, Any)
    if kind is Track:
        document = as_track(document)
    fields = codec.validated(document, dict[str, Any])
    label = {"id": fields.pop("id")} if "id" in fields else {}
    fields["turn"] = name
    if kind is Track:
        fields["online"] = False
    elif "problem" not in fields:
        fields |= _problem_of_the_first_run(fields)
    if shell.args.dry_run:
        fields["dry_run"] = True
    return codec.validated(fields, kind), label


def _result_of(ended: Ended) -> Graded:
    result: Graded = required(ended, ended.verdict or ended.comparison or ended.curve)
    return result


def _problem_of_the_first_run(fields: dict[str, Any]) -> dict[str, str]:
    match fields:
        case {"candidates": [list() | dict() as first, *_]} | {"trajectory_a": list() | dict() as first}:
            return {"problem": run_in(first, 0).task}
    return {}


class _JudgingBatch(RowBatch):
    def key_of(self, row: Row) -> tuple[object, object]:
        command, _ = _command_in(row.data, self.shell, "1")
        return row.data, self.terms.of_a_choice(options_of(self.node.settings, command))

    async def answer(self, row: Row, earlier: Answered | None) -> Answered:
        command, label = _command_in(row.data, self.shell, str(row.number))
        result = _result_of(await self.runtime_for(row).carry_out(command))
        self.note_trouble(row, result.error, f"grading: {result.grading}. ")
        was_stopped = self.live.work.stopped and result.error
        return Answered(label | msgspec.structs.asdict(result), result.grading != "none" and not was_stopped)


async def _online(shell: Shell, node: Node, source: Input) -> int:
    async with Runtime(node).tracking(shell.args.online, dry_run=shell.args.dry_run) as turn:
        while line := await source.line():
            print_json(await turn.step(line.decode(errors="replace")))
        curve = await turn.finish()
    print_json(curve)
    return 1 if curve.grading == "none" else 0


def _draw(curve: Curve) -> None:
    for step, score in zip(curve.checkpoint_steps, curve.scores, strict=True):
        bar = "failed" if score is None else f"{'█' * round(40 * score):·<40} {score:.2f}"
        print(f"step {step:>4} {bar}", file=sys.stderr)
    print(f"advice: {curve.advice}", file=sys.stderr)


def as_track(document: Any) -> Any:
    """A recorded run as the fields of `track`. A step is a reply with all that answers it."""
    recording = recorded(document)
    if recording is None:
        return document
    task: list[str] = []
    steps: list[list[Entry]] = []
    for entry in recording.entries:
        if entry.role == "assistant":
            steps.append([entry])
        elif steps:
            steps[-1].append(entry)
        elif entry.role == "user":
            task.append(entry.text)
    if not steps:
        raise TurnwardError("bad_message", "The run has no step by the assistant.")
    given = document if isinstance(document, dict) else {}
    own = {key: given[key] for key in ("id", *Track.__struct_fields__) if key in given}
    return {"problem": "\n\n".join(task)} | own | {"steps": [transcript(step) for step in steps]}
