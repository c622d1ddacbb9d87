"""`turnward ask`: generates several guarded answers to a question, and prints the best."""

import argparse
import sys
from argparse import ArgumentParser
from contextlib import closing
from typing import cast

import msgspec

from turnward.protocol.codec import without
from turnward.protocol.commands import Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Ended
from turnward.protocol.options import AS_FLAG, Option, description_of, given_in, offered
from turnward.protocol.presets import preset_named
from turnward.protocol.settings import Patch, Settings, VerifySettings
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.batches.batch import (
    RowBatch,
    add_batch_flags,
    print_batch,
    refuse_batch_flags,
)
from turnward.runtime.doors.cli.batches.output import Answered
from turnward.runtime.doors.cli.batches.questions import RowQuestion
from turnward.runtime.doors.cli.batches.rows import Row, rows_of_questions
from turnward.runtime.doors.cli.input import Input
from turnward.runtime.doors.cli.live_lines import live_lines
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json, spent, warn
from turnward.runtime.doors.python.api import TurnHandle
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.doors.python.options import BestOfOptions, TurnOptions
from turnward.runtime.local.model import DEFAULT_MODEL
from turnward.runtime.settings.overrides import verify_settings_with
from turnward.runtime.settings.routing import Routing


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_flag(parser: ArgumentParser, option: Option) -> None:
    """The flag of one key of `verify`. It only converts the text: the value is checked with the others."""
    flag = f"-{option.name}" if len(option.name) == 1 else f"--{option.name.replace('_', '-')}"
    sentence = description_of(VerifySettings, option.name).replace("%", "%%")
    help = sentence[:1].lower() + sentence[1:].removesuffix(".")
    kind = msgspec.inspect.type_info(option.type)
    if isinstance(kind, msgspec.inspect.UnionType):
        kind = kind.types[0]
    least = getattr(kind, "ge", None)
    most = getattr(kind, "le", None)
    if least is not None and most is not None:
        help += f", from {least:g} to {most:g}"
    if option.default:
        help += f" (default: {option.default})"
    match kind:
        case msgspec.inspect.BoolType() if option.default:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=help)
        case msgspec.inspect.LiteralType(values=choices):
            parser.add_argument(flag, metavar=f"{{{','.join(map(str, choices))}}}", help=help)
        case msgspec.inspect.BoolType():
            parser.add_argument(flag, action="store_const", const=True, help=help)
        case msgspec.inspect.IntType():
            parser.add_argument(flag, type=int, metavar="N", help=help)
        case msgspec.inspect.FloatType():
            parser.add_argument(flag, type=float, metavar="NUMBER", help=help)
        case msgspec.inspect.VarTupleType():
            parser.add_argument(flag, type=_names, metavar="A,B", help=help)
        case _:
            parser.add_argument(flag, metavar="TEXT", help=help)


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("question", nargs="?", help="the question, or - for stdin; with --jsonl, a file")
    for option in offered(VerifySettings, AS_FLAG).values():
        add_flag(parser, option)
    parser.add_argument(
        "--check",
        action="append",
        default=[],
        metavar="CMD",
        help="a check's name, or a command that gets a candidate on stdin and passes it with exit 0",
    )
    parser.add_argument("--dry-run", action="store_true", help="count calls and tokens, and call nothing")
    parser.add_argument(
        "--jsonl", action="store_true", help='a batch: one {"id","prompt"} or {"messages"} a line, or a table'
    )
    add_batch_flags(parser, tables=True)
    parser.add_argument(
        "--preset", metavar="NAME", help="one of `presets`, or deep_verifier, which verifies its own work"
    )
    parser.add_argument("--json", action="store_true", help="print the whole `ended` message")
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    if args.question is None and args.local not in (None, DEFAULT_MODEL):  # ask --local "a question"
        args.question = args.local
        args.local = DEFAULT_MODEL
    if args.jsonl:
        with closing(Input(args.question)) as source:
            rows = await rows_of_questions(source, args.encoding)
            async with shell.node() as node:
                return await print_batch(_AskBatch(shell, node), rows)
    refuse_batch_flags(args)
    if args.question == "-":
        args.question = await _piped_question()
    if not (args.question or "").strip():
        example = 'turnward ask "Why is the sky blue?"'
        raise TurnwardError("bad_message", f"Give a question, or - to read one from stdin: {example}")
    terminal = sys.stdout.isatty()
    async with shell.node() as node:
        options = _options(shell, node, {})
        async with Runtime(node).turn(args.question, **options) as turn:
            shell.on_signal = turn.cancel
            if terminal and not args.json:
                await _show_live(turn)
            ended = await turn.result()
    answered = _answered(ended)
    if args.json:
        print_json(ended)
    elif args.dry_run:
        print(f"At most {spent(ended.usage, node.settings.currency)}.")
    elif answered:
        print(f"{inert(ended.text)}\n\n{_summary(ended)}" if terminal else ended.text)
    _warn_of_trouble(ended)
    if shell.signal:
        return 128 + shell.signal
    return 0 if answered and not _failed_its_checks(ended) else 1


async def _show_live(turn: TurnHandle) -> None:
    from turnward.runtime.doors.cli.view import LiveView  # It is slow to import.

    view = LiveView()
    with live_lines(sys.stdout, view.draw, stay=True):
        async for event in turn:
            view.show(event)


def _summary(ended: Ended) -> str:
    verdict = ended.verdict
    cost = spent(ended.usage)
    if verdict is None:
        return cost
    score = "no score" if verdict.score is None else f"score {verdict.score:.2f}"
    standing = "verified" if verdict.verified else "not verified"
    return inert(f"{score}, {standing}. {verdict.reason}\n{verdict.drawn} drawn. {cost}")


def _options(shell: Shell, node: Node, own: Patch) -> TurnOptions:
    args = shell.args
    preset = _preset_to_ask(args.preset, node.settings)
    of_the_preset = preset.verify if preset and isinstance(preset.verify, dict) else {}
    verify = given_in(args, offered(VerifySettings, AS_FLAG)) | own
    in_force = verify_settings_with(node.settings.verify, of_the_preset | verify)
    if shell.checks:
        verify["checks"] = [*in_force.checks, *shell.names_of_checks(node.settings)]
    model = (args.model or preset.model) if preset else None  # A flag wins over the preset.
    if not args.dry_run:
        Routing(node.settings).generator(in_force.model_for(0) or model)
    is_verified = _is_verified(preset) if preset else True
    return {
        "verify": cast(BestOfOptions, verify) if verify else is_verified,
        "preset": args.preset,
        "model": model,
        "dry_run": args.dry_run,
    }


def _preset_to_ask(name: str | None, settings: Settings) -> Start | None:
    preset = preset_named(name, settings) if name else None
    if preset and (preset.tools or preset.approve):
        message = f"The preset {name} has `tools` or `approve`, and `ask` can neither run nor approve a call."
        raise TurnwardError("bad_input", message)
    return preset


def _is_verified(preset: Start) -> bool:
    """With a preset, only its own options make the answer the best of several."""
    if preset.verify is None:
        return bool(given_in(preset, ["auto_verify"]).get("auto_verify"))
    return preset.verify is not False


class _AskBatch(RowBatch):
    def key_of(self, row: Row) -> tuple[object, object]:
        own = _options(self.shell, self.node, RowQuestion.of(row, preferred="prompt").verify)["verify"]
        options = verify_settings_with(self.node.settings.verify, dict(own) if isinstance(own, dict) else {})
        samples = [self.terms.of_a_sample(model) for model in options.models or [None]]
        name = self.shell.args.preset
        preset = (name, self.node.settings.presets[name]) if name in self.node.settings.presets else name
        return row.data, (samples, self.terms.of_a_choice(options), preset)

    async def answer(self, row: Row, earlier: Answered | None) -> Answered:
        question = RowQuestion.of(row, preferred="prompt")
        options = _options(self.shell, self.node, question.verify)
        options["system"] = question.system
        async with self.runtime_for(row).turn(question.messages, **options) as turn:
            ended = await turn.result()
        self.note_trouble(row, ended.error or (ended.verdict.error if ended.verdict else None))
        if ended.finish_reason == "length":
            warn(f"line {row.number}: the answer was cut at the output limit")
        for warning in ended.warnings:
            self.say_once(warning)
        was_stopped = self.live.work.stopped and ended.outcome != "completed"
        output = without(msgspec.to_builtins(ended), "type", "turn", "seq")
        is_done = _answered(ended) and not (_failed_its_checks(ended) or _went_ungraded(ended) or was_stopped)
        return Answered({"id": question.id, "line": row.number, **output}, is_done)


def _answered(ended: Ended) -> bool:
    return ended.outcome == "completed" or ended.verdict is not None


def _went_ungraded(ended: Ended) -> bool:
    """Such a row is not what was asked for, so `--resume` does it again."""
    verdict = ended.verdict
    return bool(verdict and verdict.grading == "none" and verdict.error and verdict.error.code != "no_answer")


def _failed_its_checks(ended: Ended) -> bool:
    error = ended.verdict.error if ended.verdict else None
    return bool(error and error.code in ("checks_failed", "check_cannot_run"))


async def _piped_question() -> str:
    try:
        return (await Input(None).whole()).decode().replace("\r\n", "\n").strip()
    except UnicodeDecodeError as error:
        raise TurnwardError("bad_input", f"The question is not UTF-8: {error}.") from None


def _warn_of_trouble(ended: Ended) -> None:
    if ended.outcome != "completed":
        cause = ended.error.message if ended.error else ""
        if ended.hit and not cause:
            cause = f"{ended.hit.rule} {ended.hit.unit!r}"
        warn(f"{ended.outcome}: {cause}" if cause else ended.outcome)
    elif ended.verdict and ended.verdict.error:
        grading = "" if _failed_its_checks(ended) else f"grading: {ended.verdict.grading}. "
        warn(f"{grading}{ended.verdict.error.message}")
    elif not ended.text.strip():
        warn("the model's answer is empty")
    if ended.finish_reason == "length":
        warn("the answer was cut at the output limit")
    for warning in ended.warnings:
        warn(warning)
