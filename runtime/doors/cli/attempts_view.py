"""Shows a run's attempts as they go, and then the winner's own output."""

import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TextIO

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.runs import RunRecord
from turnward.runtime.doors.cli.attempt_words import line_of_an_attempt
from turnward.runtime.doors.cli.live_lines import can_redraw, clipped_to, live_lines
from turnward.runtime.doors.cli.shell import inert, warn

REFRESH_SECONDS = 0.25


@asynccontextmanager
async def showing_attempts(record: RunRecord, say: Callable[[str], None]) -> AsyncIterator[None]:
    """In a terminal each has a live line. A log gets a line when one changes its state."""
    if can_redraw(sys.stderr):
        with live_lines(sys.stderr, partial(_draw, record), stay=False):
            yield
        return
    async with background() as nursery:
        nursery.start_soon(_log_states, record, say)
        yield


def _draw(record: RunRecord, size: os.terminal_size) -> list[str]:
    lines = lines_that_fit(record, max(size.lines - 2, 1)) or ["Preparing the first attempt."]
    return [clipped_to(size.columns, inert(" ".join(line.split()))) for line in lines]


def lines_that_fit(record: RunRecord, most: int) -> list[str]:
    """Those that are running come before those that have ended, and later ones before earlier."""
    attempts = list(record.attempts)
    by_interest = sorted(range(len(attempts)), key=lambda index: (bool(attempts[index].outcome), -index))
    shown = sorted(by_interest[:most])
    lines = [line_of_an_attempt(index, attempts[index], record.currency) for index in shown]
    return [f"{len(attempts) - most} more are not shown.", *lines] if len(attempts) > most else lines


async def _log_states(record: RunRecord, say: Callable[[str], None]) -> None:
    states: dict[int, str] = {}
    while True:
        for index, attempt in enumerate(record.attempts):
            if states.get(index) != attempt.state and attempt.state != "copying":
                states[index] = attempt.state
                say(line_of_an_attempt(index, attempt, record.currency))
        await trio.sleep(REFRESH_SECONDS)


def replay(output: bytearray, stream: TextIO | None) -> None:
    """Byte for byte, but to a terminal only as text. If nobody reads it, the run's status stands."""
    if not (stream and output):
        return
    data = bytes(output)
    if stream.isatty():
        data = f"{inert(data.decode(errors='replace')).rstrip()}\n".encode()
    try:
        with suppress(BrokenPipeError), open(stream.fileno(), "wb", closefd=False) as binary:
            stream.flush()
            binary.write(data)
    except OSError as error:
        warn(f"The winner's output could not be written: {error.strerror}. It is kept with the record.")
