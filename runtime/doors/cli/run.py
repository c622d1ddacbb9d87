"""`turnward run -- COMMAND`: the command line's door to a run."""

import logging
import os
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.copies import scratch
from turnward.runtime.doors.cli.attempts_view import replay, showing_attempts
from turnward.runtime.doors.cli.run_flags import add_flags, attempts_order_of, command_in, order_of
from turnward.runtime.doors.cli.run_words import account_of, last_line_of, limits_of
from turnward.runtime.doors.cli.shell import Shell, warn
from turnward.runtime.doors.gateway.private import open_private_proxy
from turnward.runtime.observe.tracer import open_traced_node
from turnward.runtime.processes import terminal
from turnward.runtime.processes.warden import PASSED_ON
from turnward.runtime.runs.agents import agent_in
from turnward.runtime.runs.attempts.context import AgentCommand
from turnward.runtime.runs.attempts.run import AttemptsRun
from turnward.runtime.runs.audit import ignored_variables, remarks_on, servers_named
from turnward.runtime.runs.destinations import Destinations, Launch
from turnward.runtime.runs.foreign_keys import SafeSettings, without_foreign_keys
from turnward.runtime.runs.run import Run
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


def add_arguments(parser: ArgumentParser, name: str) -> None:
    add_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    command = command_in(args)
    attempts = attempts_order_of(args)
    agent = agent_in(command, args.agent)
    if args.agent and not agent:
        raise TurnwardError(
            "bad_message", "--agent needs a program or a script that passes its arguments on."
        )
    logging.getLogger("turnward").setLevel(logging.ERROR)  # The terminal is the command's.
    shell.untrusted = () if args.trust_folder else sources.ALL_COMMANDS
    await scratch.sweep()
    extra = {"notify": args.notify} if args.notify else None
    async with shell.settings(stored=True, defaults=_DEFAULTS, extra=extra) as settings:
        loaded = shell.loaded._replace(settings=_less_what_is_borrowed(settings, shell.loaded))
        if args.trust_folder:
            safe = SafeSettings(loaded.settings, [])
        else:
            safe = without_foreign_keys(loaded, os.environ)
        # Signals are taken until the node has closed, by when `notify` has been told.
        async with background() as listeners, open_traced_node(safe.settings) as node:
            order = order_of(args, command, loaded)
            this_run: SingleRun | AttemptsRun
            if attempts:
                this_run = AttemptsRun(order, attempts, node.turns, node.admin)
            else:
                this_run = SingleRun(order, node.turns, node.admin)
            remarks = remarks_on(loaded, node.admin.changed_settings(), this_run.record.limits)
            for warning in [*safe.warnings, *remarks]:
                this_run.recorder.warn(warning)
            await _listen(listeners, this_run)
            given = AgentCommand(command, agent, partial(open_private_proxy, node, this_run))
            this_run.recorder.note_the_keys_in(Path())
            if isinstance(this_run, AttemptsRun):
                await _make_attempts(this_run, given, loaded)
            else:
                await _run_once(this_run, given, loaded)
    return this_run.record.exit_status or 0


def _less_what_is_borrowed(settings: Settings, loaded: Loaded) -> Settings:
    """A server that only another tool's variables name is the command's, and not ours."""
    borrowed = {key: None for key, source in loaded.sources.items() if source in BORROWED}
    return replace(settings, **borrowed) if "base_url" in borrowed else settings


async def _run_once(run: SingleRun, command: AgentCommand, loaded: Loaded) -> None:
    async with (
        run.on_record(),
        command.open_proxy(run.live.own_part, None) as destinations,
        background() as nursery,
    ):
        launch = _announced(run, command, destinations, loaded)
        nursery.start_soon(_say_if_nothing_comes, run)
        await run.carry_out(launch.command, launch.environment)
    if run.record.command_status is None and run.record.outcome == "unguarded":  # It could not start.
        warn(run.record.reason)
        return
    for line in account_of(run.record):
        warn(line)
    warn(last_line_of(run.record, is_stored=run.recorder.is_stored))


async def _make_attempts(run: AttemptsRun, command: AgentCommand, loaded: Loaded) -> None:
    said: set[str] = set()

    def say(warning: str) -> None:
        if warning not in said:
            said.add(warning)
            warn(warning)

    async with run.on_record():
        async with command.open_proxy(run.live.own_part, None) as destinations:
            launch = _announced(run, command, destinations, loaded)  # Each attempt gets a proxy of its own.
        async with showing_attempts(run.record, say), background() as nursery:
            nursery.start_soon(_say_if_nothing_comes, run)
            await run.carry_out(command, launch.remarks, say)
    output = run.winners_output
    if output:
        replay(output.stderr.data, sys.stderr)
    else:
        said -= set(run.record.warnings)  # One of those may be why none won, and is far above by now.
    for line in account_of(run.record):
        say(line)
    if output:
        replay(output.stdout.data, sys.stdout)
    warn(last_line_of(run.record, is_stored=run.recorder.is_stored))


def _announced(run: Run, command: AgentCommand, destinations: Destinations, loaded: Loaded) -> Launch:
    """Say where the command's requests will go. It raises if they cannot come through as they must."""
    launch = destinations.launch(command.words, command.agent, os.environ, sources.dotenv_as_written())
    remarks = [*ignored_variables(loaded), *servers_named(loaded), *launch.remarks, limits_of(run.record)]
    for remark in filter(None, remarks):
        warn(remark)
    return launch


async def _say_if_nothing_comes(run: Run) -> None:
    await run.has_started.wait()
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
