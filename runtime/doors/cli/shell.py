"""What the commands share: settings from flags, a runtime, signals, and safe printing."""

import io
import logging
import os
import re
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import trio

from turnward.actors.kernel.tasks import background, worst_leaf
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import Patch, Settings
from turnward.runtime.local.model import DEFAULT_MODEL, SMALL_MODEL_DEFAULTS, local_model
from turnward.runtime.settings import sources
from turnward.runtime.settings.sources import default_home, flatten, from_text, nested

if TYPE_CHECKING:
    from turnward.runtime.core.node import Node
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Text that cannot drive a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class _InertLines(logging.Formatter):
    """A line of the log may quote a file of the folder."""

    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


class _ToStandardError(logging.Handler):
    """It looks the stream up for each line, since a live view stands in for it at times."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if sys.stderr:
                print(self.format(record), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Print to standard error.

    If nobody reads it, that changes neither what the command does nor its status.
    """
    if sys.stderr is None:  # It was closed, and print() would write to standard output.
        return
    try:
        print(f"turnward: {inert(text)}", file=sys.stderr)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Python flushes it again at exit.


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def money(cost: float) -> str:
    return f"{cost:.2f}" if cost >= 1 else f"{Decimal(f'{cost:.4g}'):f}"


def spent(spend: Spend, currency: str = "") -> str:
    about = "about " if spend.estimated else ""
    cost = "" if spend.cost is None else f", costing {money(spend.cost)} {currency}".rstrip()
    tokens = f"{about}{spend.input_tokens} tokens in and {spend.output_tokens} out"
    return f"{counted(spend.calls, 'call')}, {tokens}{cost}"


def print_json(value: object, *, indent: int = -1) -> None:
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    print(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text), flush=True)


def add_settings_flags(parser: ArgumentParser, *, model: bool = True) -> None:
    group = parser.add_argument_group("settings")
    if model:
        group.add_argument("--base-url", metavar="URL", help="a model server")
        group.add_argument("--model", help="a model on that server, or the name of a route")
        group.add_argument(
            "--local",
            nargs="?",
            const=DEFAULT_MODEL,
            metavar="MODEL",
            help=f"run a GGUF file or Hugging Face repository on this computer (default: {DEFAULT_MODEL})",
        )
    group.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="such as guard.repeats=8"
    )
    group.add_argument("--config", type=Path, metavar="FILE", help="read instead of ./turnward.toml")


class Shell:
    """What a command runs in: its arguments, its settings, and the signals that stop it."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.scope = trio.CancelScope()
        self.on_signal: Callable[[], None] = self.scope.cancel
        """A command that has a gentler way to stop sets it. A second signal always cancels."""
        self.signal: int | None = None
        self.untrusted = sources.NOTIFY
        """The settings that the working folder's files may not give."""
        self.loaded = sources.Loaded(Settings(), {})

    @property
    def checks(self) -> dict[str, str]:
        """The commands given with --check, by the names that they get in the settings."""
        return {f"check {n}": command for n, command in enumerate(getattr(self.args, "check", ()), 1)}

    def names_of_checks(self, settings: Settings) -> list[str]:
        """For each --check, the check of the settings that it names, or else its own command."""
        return [typed if typed in settings.checks else name for name, typed in self.checks.items()]

    async def watch_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            async for number in signals:
                self.signal = number
                self.on_signal()
                self.on_signal = self.scope.cancel

    def load(self, extra: Patch | None = None, defaults: sources.Layer | None = None) -> sources.Loaded:
        flags = {key: value for key in ("base_url", "model") if (value := getattr(self.args, key, None))}
        for pair in self.args.set:
            key, equals, text = pair.partition("=")
            if not equals:
                raise TurnwardError("bad_setting", f"--set takes KEY=VALUE, not {pair!r}.")
            flags[key] = from_text(key, text)
        flags |= {f"checks.{name}": command for name, command in self.checks.items()}
        return sources.load(
            nested(flags | (extra or {})), file=self.args.config, defaults=defaults, untrusted=self.untrusted
        )

    @asynccontextmanager
    async def settings(
        self, *, stored: bool = False, defaults: sources.Layer | None = None, extra: Patch | None = None
    ) -> AsyncIterator[Settings]:
        """The settings, with any local model running. `stored` ones have a home even if none is set."""
        loaded = self.load(extra, defaults)  # First, so that a bad setting is reported before any download.
        async with AsyncExitStack() as stack:
            if self.args.local:
                dry = getattr(self.args, "dry_run", False)
                route = {} if dry else await stack.enter_async_context(local_model(self.args.local))
                small = flatten(SMALL_MODEL_DEFAULTS) | (defaults.values if defaults else {})
                loaded = self.load(route | (extra or {}), sources.Layer("--local", small))
            self.loaded = loaded
            settings = loaded.settings
            if stored and not settings.home:
                settings = msgspec.structs.replace(settings, home=str(default_home()))
            yield settings

    @asynccontextmanager
    async def node(
        self, *, stored: bool = False, defaults: sources.Layer | None = None, extra: Patch | None = None
    ) -> AsyncIterator["Node"]:
        """A running runtime. It is imported only here, since some commands need none."""
        from turnward.runtime.observe.tracer import open_traced_node

        async with (
            self.settings(stored=stored, defaults=defaults, extra=extra) as settings,
            open_traced_node(settings) as node,
        ):
            yield node


def run_command(args: Namespace) -> int:
    """Run the parsed command under Trio, and give its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    to_the_terminal = _ToStandardError()
    to_the_terminal.setFormatter(_InertLines("turnward: %(message)s"))
    logging.basicConfig(handlers=[to_the_terminal])
    try:
        return trio.run(_run_until_a_signal, args)
    except Exception as raised:
        error = worst_leaf(raised)
        if isinstance(error, BrokenPipeError):  # Whoever read our output has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if not isinstance(error, TurnwardError):
            raise
        warn(str(error))
        return 2


async def _run_until_a_signal(args: Namespace) -> int:
    shell = Shell(args)
    async with background() as nursery:
        await nursery.start(shell.watch_signals)
        with shell.scope:
            status: int = await args.run(shell)
            return status
    return 128 + (shell.signal or 0)
