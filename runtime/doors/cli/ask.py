"""`turnward ask`: the main job."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import nullcontext
from typing import cast

from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Ended
from turnward.protocol.formats.base import present
from turnward.runtime.doors.cli.input import Input
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json, warn
from turnward.runtime.doors.cli.view import LiveView, summary
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.doors.python.options import BestOfOptions
from turnward.runtime.local.model import DEFAULT_MODEL
from turnward.runtime.settings.routing import Routing


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("ask", help="generate several guarded answers and print the best")
    parser.add_argument("question", nargs="?", help="the question, or - to read it from stdin")
    parser.add_argument("-n", type=int, help="how many candidates, from 1 to 8 (default: 3)")
    parser.add_argument("--criteria", help="the name or path of a rubric")
    parser.add_argument("--strategy", help="how to choose among the candidates")
    parser.add_argument("--preset", choices=["deep_verifier"], help="run an agent that verifies its own work")
    parser.add_argument("--json", action="store_true", help="print the whole `ended` message")
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    if args.question is None and args.local not in (None, DEFAULT_MODEL):  # ask --local "a question"
        args.question, args.local = args.local, DEFAULT_MODEL
    if args.question == "-":
        args.question = await _piped_question()
    if not (args.question or "").strip():
        example = 'turnward ask "Why is the sky blue?"'
        raise TurnwardError("bad_message", f"Give a question, or - to read one from stdin: {example}")
    verify = cast(BestOfOptions, present(n=args.n, criteria=args.criteria, strategy=args.strategy))
    terminal = sys.stdout.isatty()
    async with shell.node() as node:
        Routing(node.settings).generator()
        async with Runtime(node).turn(
            args.question, verify=verify or not args.preset, preset=args.preset
        ) as turn:
            shell.on_signal = turn.cancel
            with LiveView() if terminal and not args.json else nullcontext() as view:
                async for event in turn:
                    if view:
                        view.show(event)
            ended = await turn.result()
    answered = ended.outcome == "completed" or ended.verdict is not None
    if args.json:
        print_json(ended)
    elif answered:
        print(f"{inert(ended.text)}\n\n{summary(ended)}" if terminal else ended.text)
    _warn_of_trouble(ended)
    return 128 + shell.signal if shell.signal else 0 if answered else 1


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
        warn(f"grading: {ended.verdict.grading}. {ended.verdict.error.message}")
    elif not ended.text.strip():
        warn("the model's answer is empty")
    if ended.finish_reason == "length":
        warn("the answer was cut at the output limit")
    for warning in ended.warnings:
        warn(warning)
