"""The flags of `turnward run`, and the orders that they come to."""

import argparse
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import RunLimits
from turnward.runtime.doors.cli.amounts import amount_in, cost
from turnward.runtime.doors.cli.shell import add_settings_flags, warn
from turnward.runtime.runs.attempts.order import AttemptsOrder
from turnward.runtime.runs.run import RunOrder
from turnward.runtime.settings.sources import Loaded

_LOOKS_LIKE_OURS = re.compile(r"--(max-(cost|tokens|requests|time|stops)|check|strict|attempts)(=|\Z)")
_ONLY_WITH_ATTEMPTS = ("jobs", "setup", "protect", "judge", "accept", "refine", "no_apply")
MOST_ATTEMPTS = 64
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_TIMES = {"s": 1, "m": 60, "h": 3_600}


def _count(text: str) -> int:
    examples = "a whole number above 0, such as 300 or 20M"
    count = amount_in(text, _COUNTS, examples)
    if not math.isclose(count, round(count), rel_tol=1e-12):
        raise ArgumentTypeError(f"give {examples}, not {text!r}")
    return round(count)


def _few(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= MOST_ATTEMPTS):
        raise ArgumentTypeError(f"give a whole number from 1 to {MOST_ATTEMPTS}, not {text!r}")
    return int(text)


def _score(text: str) -> float:
    examples = "a score above 0 and up to 1, such as 0.8"
    if (score := amount_in(text, {"": 1}, examples)) > 1:
        raise ArgumentTypeError(f"give {examples}, not {text!r}")
    return score


def _time(text: str) -> float:
    """Such as `2h`, or `1h30m`."""
    parts = re.split(r"(?<=[smh])\s*(?=\d)", text.lower())
    return sum(amount_in(part, _TIMES, "a time above 0, such as 90s, 30m or 2h") for part in parts)


def _words(text: str) -> str:
    """An empty check would pass, as when a variable of the shell's is unset."""
    if not text.strip():
        raise ArgumentTypeError("it is empty")
    return text


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("limits, for the whole run").add_argument
    add("--max-cost", type=cost, metavar="5", help="in dollars, or in the setting `currency`")
    add("--max-tokens", type=_count, metavar="20M", help="in and out, cached or not")
    add("--max-requests", type=_count, metavar="300", help="to models, with retries and judgements")
    add("--max-time", type=_time, metavar="2h", help="with s, m or h. It covers the checks too")
    add("--max-stops", type=_count, metavar="N", help="end at the Nth reply that the guard stops for good")
    add = parser.add_argument_group("the outcome").add_argument
    add("--strict", action="store_true", help="fail if the last reply was stopped, or no request came")
    add(
        "--check",
        action="append",
        default=[],
        type=_words,
        dest="run_checks",
        metavar="CMD",
        help="a shell command that must pass afterwards. It may be given several times",
    )
    add("--report", type=Path, metavar="FILE", help="write the run's record there too, as JSON")
    add("--name", type=_words, help="for the record (default: the program's)")
    add("--notify", type=_words, metavar="CMD", help="gets JSON at each stop, and if the run does not finish")
    _add_flags_of_attempts(parser)
    add = parser.add_argument_group("the command").add_argument
    add("--agent", choices=["claude", "codex"], type=str.lower, help="what it is, if its name does not say")
    add(
        "--trust-folder",
        action="store_true",
        help="let this folder's settings name commands, and servers for keys",
    )
    add_settings_flags(parser)
    parser.add_argument("child", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _add_flags_of_attempts(parser: ArgumentParser) -> None:
    about = "Each works in a copy of the git work tree, which is not a sandbox. The best change is applied."
    add = parser.add_argument_group("attempts", about).add_argument
    several: dict[str, Any] = {"action": "append", "default": [], "type": _words}
    add("--attempts", type=_few, metavar="N", help=f"run the command up to N times, at most {MOST_ATTEMPTS}")
    add("--jobs", type=_few, metavar="J", help="how many at once (default: 1 if a check or --accept decides)")
    add("--setup", **several, metavar="CMD", help="a shell command that prepares each copy")
    add("--protect", **several, metavar="GLOB", help="files that are restored before the check. Quote it")
    add("--judge", action="store_true", help="have the verifier choose among those that pass")
    add("--accept", type=_score, metavar="SCORE", help="judge, and take the first that scores this, up to 1")
    add("--refine", action="store_true", help="tell a later attempt what the check or the judge said")
    add("--no-apply", action="store_true", help="leave the folder as it is, and only keep the patches")


def command_in(args: Namespace) -> list[str]:
    words: list[str] = args.child
    is_set_apart = words[:1] == ["--"]
    command = words[1:] if is_set_apart else words
    if not (command and command[0]):
        raise TurnwardError("bad_message", "Give a command, such as: turnward run -- python agent.py")
    if not is_set_apart and "--" in command and (quoting := _what_to_quote(args)):
        advice = f"Quote {quoting}, and put `--` before the command."
        raise TurnwardError("bad_message", f"It is not clear where the command begins. {advice}")
    if not is_set_apart and (ours := next(filter(_LOOKS_LIKE_OURS.match, command), None)):
        warn(f"{ours.partition('=')[0]} follows the command, so it is the command's. Put ours before a `--`.")
    return command


def _what_to_quote(args: Namespace) -> str | None:
    if args.protect:
        return 'a glob or a command of several words, as in --protect "tests/*"'
    if args.run_checks:
        return 'a check of several words, as in --check "make test"'
    return 'a command of several words, as in --setup "npm ci"' if args.setup else None


def attempts_order_of(args: Namespace) -> AttemptsOrder | None:
    if not args.attempts:
        if flag := next((name for name in _ONLY_WITH_ATTEMPTS if getattr(args, name)), None):
            raise TurnwardError("bad_message", f"--{flag.replace('_', '-')} needs --attempts N.")
        return None
    judge = args.judge or args.accept is not None
    if args.refine and not (judge or args.run_checks):
        raise TurnwardError("bad_message", "--refine needs --check or --judge, whose findings it passes on.")
    return AttemptsOrder(
        count=args.attempts,
        jobs=args.jobs,
        setup=args.setup,
        protect=args.protect,
        judge=judge,
        accept=args.accept,
        refine=args.refine,
        apply=not args.no_apply,
    )


def order_of(args: Namespace, command: list[str], loaded: Loaded) -> RunOrder:
    limits = RunLimits(
        cost=args.max_cost,
        tokens=args.max_tokens,
        requests=args.max_requests,
        seconds=args.max_time,
        stops=args.max_stops,
    )
    return RunOrder(
        program=command[0],
        name=args.name,
        limits=limits,
        strict=args.strict,
        checks=args.run_checks,
        check_timeout_ms=loaded.settings.check_timeout_ms if "check_timeout_ms" in loaded.sources else None,
        report=args.report,
    )
