"""`turnward run -- COMMAND`: runs an agent, with a private proxy between it and its model."""

import argparse
import logging
import os
import signal
import tomllib
from argparse import ArgumentParser
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import Notice, TurnSummary
from turnward.protocol.results import Spend
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, spent, warn
from turnward.runtime.doors.gateway.server import open_private_proxy
from turnward.runtime.doors.proxy.routes import OWN_URLS
from turnward.runtime.settings.sources import BORROWED, Layer

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ON_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


class ChildCommand:
    """The command that `turnward run` starts. Signals to us are passed on to it."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._process: trio.Process | None = None
        self._early_signals: set[int] = set()

    @property
    def was_started(self) -> bool:
        return self._process is not None

    async def run(self, command: list[str], env: dict[str, str]) -> int:
        """Returns its status as a shell would. It has our process group, and the descriptors that we got."""
        passed = {number for number in signal.Signals if number.name in _PASSED_ON}
        ignored = {number for number in passed if signal.getsignal(number) == signal.SIG_IGN}
        # Listen first, or a signal could end us and leave the command running.
        await self._nursery.start(self._pass_on, passed - ignored)
        start = partial(trio.run_process, command, env=env, stdin=None, close_fds=False, check=False)
        try:
            process: trio.Process = await self._nursery.start(start)
        except OSError as error:
            warn(f"Cannot run {command[0]}: {error.strerror}.")
            return 127 if isinstance(error, FileNotFoundError) else 126
        self._process = process
        for number in self._early_signals:
            process.send_signal(number)
        if ignored:  # As under nohup. The command had to inherit that before we could listen for them.
            await self._nursery.start(self._pass_on, ignored)
        status = await process.wait()
        return 128 - status if status < 0 else status

    async def _pass_on(self, numbers: set[signal.Signals], task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(*numbers) as signals:
            task_status.started()
            async for number in signals:
                if not self._process:
                    self._early_signals.add(number)
                elif not _sent_by_the_terminal(number):
                    self._process.send_signal(number)


@asynccontextmanager
async def open_child() -> AsyncIterator[ChildCommand]:
    """Signals are taken until the block ends, even after the command has.

    One that is sent to the whole group can end the command before our own copy is read.
    """
    async with background() as nursery:
        yield ChildCommand(nursery)


def _sent_by_the_terminal(number: int) -> bool:
    """Whether the command has this signal already. The terminal is asked, since our input may be a pipe."""
    if signal.Signals(number).name not in _ON_THE_KEYBOARD:
        return False
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


_DEFAULTS = Layer(
    "turnward run", {"proxy.ending": "notice", "guard.on_hit": "retry", "guard.profile": "agent"}
)
MAX_WARNINGS = 20
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "DEEPSEEK_API_KEY")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    add_settings_flags(parser)
    parser.add_argument("child", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:

    command = shell.args.child[1:] if shell.args.child[:1] == ["--"] else shell.args.child
    if not command:
        raise TurnwardError("bad_message", "Give a command, such as: turnward run -- python agent.py")
    logging.getLogger("turnward").setLevel(logging.ERROR)  # The terminal is the child's.
    before = {name: os.environ.get(name, "").strip() or url for name, url in OWN_URLS.items()}
    codex = _codex_setting(command)
    if codex and codex.url:
        before["CODEX"] = codex.url
    async with open_child() as child, shell.node(stored=True, defaults=_DEFAULTS) as node:
        ours = node.settings.base_url and shell.sources.get("base_url") not in BORROWED
        tally = _Tally()
        node.admin.observers.add(tally.note)
        async with open_private_proxy(node, None if ours else before) as urls:
            env = {**dict.fromkeys(_KEYS if ours else (), "unused"), **os.environ}
            env |= {name: urls[name] for name in OWN_URLS} | _without_a_proxy_for_loopback()
            if codex:
                url = urls.get("CODEX", urls["OPENAI_BASE_URL"])
                command[1:1] = [
                    "-c",
                    f'{codex.key}="{url}"',
                    "-c",
                    "features.enable_request_compression=false",
                ]
            status = await child.run(command, env)
    if child.was_started:
        for warning in tally.warnings:
            warn(warning)
        warn(tally.summary())
    return status


class _CodexSetting(NamedTuple):
    key: str
    url: str | None


def _codex_setting(command: list[str]) -> _CodexSetting | None:
    """Codex takes its URL from its own settings, not from the environment."""
    if Path(command[0]).stem != "codex":
        return None
    config: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        path = Path(os.environ.get("CODEX_HOME", "~/.codex"), "config.toml").expanduser()
        config = tomllib.loads(path.read_text("utf-8-sig"))
    name = config.get("model_provider")
    if provider := config.get("model_providers", {}).get(name):
        return _CodexSetting(f"model_providers.{name}.base_url", provider.get("base_url"))
    return _CodexSetting("openai_base_url", config.get("openai_base_url"))


def _without_a_proxy_for_loopback() -> dict[str, str]:
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*":
        exempt = f"{exempt},127.0.0.1".lstrip(",")
    return {"no_proxy": exempt, "NO_PROXY": exempt}


class _Tally:
    """Counts the run's requests, loops and spend, for the line that is printed at its end."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        """Each kind once. An agent does not show those in its replies."""
        self._spend = Spend()
        self._rules: Counter[str] = Counter()
        self._outcomes: Counter[str | None] = Counter()

    def note(self, notice: Notice, summary: TurnSummary | None) -> None:
        if notice.kind == "hit":
            self._rules[notice.detail or ""] += 1
        elif summary:
            self._outcomes[summary.outcome] += 1
            self._spend.add(summary.billed)
            self.warnings = [*dict.fromkeys(self.warnings + summary.warnings)][:MAX_WARNINGS]

    def summary(self) -> str:
        outcomes = self._outcomes
        if not outcomes:
            return (
                "no request came through. The command may set its own base URL, or may not have "
                "asked a model."
            )
        rules = ", ".join(f"{count} {rule}" for rule, count in self._rules.most_common())
        loops = f"loops found: {rules}; replies cut: {outcomes['guarded']}" if rules else "nothing was cut"
        failed = f", {outcomes['failed']} failed" if outcomes["failed"] else ""
        return f"requests: {outcomes.total()}{failed}; {loops}; spent: {spent(self._spend)}."
