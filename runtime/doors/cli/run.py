"""`turnward run -- COMMAND`: the command line's door to a run."""

import argparse
import logging
import math
import os
import re
import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import RunLimits
from turnward.protocol.settings import Settings
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.run_words import closing_lines, limits_of
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, warn
from turnward.runtime.doors.gateway.private import open_private_proxy
from turnward.runtime.observe.tracer import open_traced_node
from turnward.runtime.processes import terminal
from turnward.runtime.processes.warden import PASSED_ON
from turnward.runtime.runs.agents import Sighting, agent_in
from turnward.runtime.runs.audit import ignored_variables, remarks_on, servers_named
from turnward.runtime.runs.foreign_keys import SafeSettings, without_foreign_keys
from turnward.runtime.runs.run import Run, RunOrder
from turnward.runtime.runs.single import SingleRun
from turnward.runtime.settings import sources
from turnward.runtime.settings.sources import BORROWED, Layer, Loaded

_DEFAULTS = Layer(
    "turnward run", {"proxy.ending": "notice", "guard.on_hit": "retry", "guard.profile": "agent"}
)
SILENT_SECONDS = 10.0
NOTHING_YET = (
    "No request has come through yet. If the command has a base URL of its own, it is not guarded, and no "
    "limit on what it spends is kept. If it is Claude Code or Codex by another name, say so with --agent."
)
_LOOKS_LIKE_OURS = re.compile(r"--(max-(cost|tokens|requests|time|stops)|check|strict)(=|\Z)")
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_TIMES = {"s": 1, "m": 60, "h": 3_600}


def _amount(text: str, units: Mapping[str, int], examples: str) -> float:
    found = re.fullmatch(r"(\d+(?:_\d+)*\.?\d*|\.\d+)(e-?\d{1,2})?\s*([a-z]?)", text.strip().lower())
    amount = 0.0
    if found and found[3] in units:
        amount = float(found[1] + (found[2] or "")) * units[found[3]]
    if not 0 < amount < 2**53:
        raise ArgumentTypeError(f"give {examples}, not {text!r}")
    return amount


def _count(text: str) -> int:
    examples = "a whole number above 0, such as 300 or 20M"
    count = _amount(text, _COUNTS, examples)
    if not math.isclose(count, round(count), rel_tol=1e-12):
        raise ArgumentTypeError(f"give {examples}, not {text!r}")
    return round(count)


def _time(text: str) -> float:
    """Such as `2h`, or `1h30m`."""
    parts = re.split(r"(?<=[smh])\s*(?=\d)", text.lower())
    return sum(_amount(part, _TIMES, "a time above 0, such as 90s, 30m or 2h") for part in parts)


def _words(text: str) -> str:
    """An empty check would pass, as when a variable of the shell's is unset."""
    if not text.strip():
        raise ArgumentTypeError("it is empty")
    return text


def add_arguments(parser: ArgumentParser, name: str) -> None:
    cost = partial(_amount, units={"": 1}, examples="a number above 0, such as 5 or 0.50")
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
    add = parser.add_argument_group("the command").add_argument
    add("--agent", choices=["claude", "codex"], type=str.lower, help="what it is, if its name does not say")
    add(
        "--trust-folder",
        action="store_true",
        help="let this folder's settings name commands, and servers for keys",
    )
    add_settings_flags(parser)
    parser.add_argument("child", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    command = _command_in(args.child, has_checks=bool(args.run_checks))
    agent = agent_in(command, args.agent)
    if args.agent and not agent:
        raise TurnwardError(
            "bad_message", "--agent needs a program or a script that passes its arguments on."
        )
    logging.getLogger("turnward").setLevel(logging.ERROR)  # The terminal is the command's.
    shell.untrusted = () if args.trust_folder else sources.ALL_COMMANDS
    extra = {"notify": args.notify} if args.notify else None
    async with shell.settings(stored=True, defaults=_DEFAULTS, extra=extra) as given:
        loaded = shell.loaded._replace(settings=_less_what_is_borrowed(given, shell.loaded))
        if args.trust_folder:
            safe = SafeSettings(loaded.settings, [])
        else:
            safe = without_foreign_keys(loaded, os.environ)
        # Signals are taken until the node has closed, by when `notify` has been told.
        async with background() as listeners, open_traced_node(safe.settings) as node:
            this_run = SingleRun(_order_of(args, command, loaded), node.turns, node.admin)
            remarks = remarks_on(loaded, node.admin.changed_settings(), this_run.record.limits)
            for warning in [*safe.warnings, *remarks]:
                this_run.recorder.warn(warning)
            await _listen(listeners, this_run)
            async with this_run.on_record():
                await _carry_out(this_run, command, agent, node, loaded)
            for line in closing_lines(this_run.record, is_stored=this_run.recorder.is_stored):
                warn(line)
    return this_run.record.exit_status or 0


def _command_in(words: list[str], *, has_checks: bool) -> list[str]:
    is_set_apart = words[:1] == ["--"]
    command = words[1:] if is_set_apart else words
    if not (command and command[0]):
        raise TurnwardError("bad_message", "Give a command, such as: turnward run -- python agent.py")
    if has_checks and not is_set_apart and "--" in command:
        advice = 'Quote a check of several words, as in --check "make test", and put `--` before the command.'
        raise TurnwardError("bad_message", f"It is not clear where the command begins. {advice}")
    if not is_set_apart and (ours := next(filter(_LOOKS_LIKE_OURS.match, command), None)):
        warn(f"{ours.partition('=')[0]} follows the command, so it is the command's. Put ours before a `--`.")
    return command


def _less_what_is_borrowed(settings: Settings, loaded: Loaded) -> Settings:
    """A server that only another tool's variables name is the command's, and not ours."""
    borrowed = {key: None for key, source in loaded.sources.items() if source in BORROWED}
    return replace(settings, **borrowed) if "base_url" in borrowed else settings


def _order_of(args: Namespace, command: list[str], loaded: Loaded) -> RunOrder:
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


async def _carry_out(
    run: SingleRun, command: list[str], agent: Sighting | None, node: Node, loaded: Loaded
) -> None:
    dotenv = sources.dotenv_as_written()
    node.admin.secrets.note_variables(dotenv)
    async with open_private_proxy(node, run, run.live.own_part) as destinations:
        launch = destinations.launch(command, agent, os.environ, dotenv)
        remarks = [*ignored_variables(loaded), *servers_named(loaded), *launch.remarks, limits_of(run.record)]
        for remark in filter(None, remarks):
            warn(remark)
        async with background() as nursery:
            nursery.start_soon(_say_if_nothing_comes, run)
            await run.carry_out(launch.command, launch.environment)


async def _say_if_nothing_comes(run: Run) -> None:
    await trio.sleep(SILENT_SECONDS)
    if not (run.record.turns or run.live.work.stopped or terminal.shows_a_program()):
        warn(NOTHING_YET)


async def _listen(nursery: trio.Nursery, run: Run) -> None:
    """Give the run our signals. One that we ignore, as under nohup, is only passed on."""
    ignored = {number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN}

    async def once_the_command_has_inherited_that() -> None:
        await run.has_started.wait()
        await _take(ignored, run.pass_on)

    await nursery.start(_take, set(PASSED_ON) - ignored, run.take_signal)
    if ignored:
        nursery.start_soon(once_the_command_has_inherited_that)


async def _take(
    numbers: Collection[signal.Signals],
    take: Callable[[int], None],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    with trio.open_signal_receiver(*numbers) as signals:
        task_status.started()
        async for number in signals:
            take(number)
