"""A progress bar on standard error."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from turnward.runtime.doors.cli.live_lines import can_redraw, clipped_to, live_lines

BAR_COLUMNS = 40


class ProgressBar:
    """How much of some work is done. With no `total`, it only counts."""

    def __init__(self, what: str, total: int | None, of_bytes: bool) -> None:
        self._what = what
        self._total = total
        self._of_bytes = of_bytes
        self._done = 0
        self._began = time.monotonic()

    def __call__(self, advance: int = 1) -> None:
        self._done += advance

    def draw(self, size: os.terminal_size) -> list[str]:
        elapsed = timedelta(seconds=int(time.monotonic() - self._began))
        figures = f"{self._count()} {elapsed}"
        if not self._total:
            return [clipped_to(size.columns, f"{self._what} {figures}")]
        width = min(BAR_COLUMNS, max(size.columns - len(self._what) - len(figures) - 2, 0))
        filled = min(width, width * self._done // self._total)
        return [clipped_to(size.columns, f"{self._what} {'#' * filled}{'-' * (width - filled)} {figures}")]

    def _count(self) -> str:
        amounts = [self._done] if self._total is None else [self._done, self._total]
        if self._of_bytes:
            return "/".join(f"{amount / 1e6:.1f}" for amount in amounts) + " MB"
        return "/".join(map(str, amounts))


@contextmanager
def progress_bar(what: str, total: int | None = None, *, of_bytes: bool = False) -> Iterator[ProgressBar]:
    """It is shown only in a terminal. Call what it yields as things are done."""
    bar = ProgressBar(what, total, of_bytes)
    if not can_redraw(sys.stderr):
        yield bar
        return
    with live_lines(sys.stderr, bar.draw, stay=True):
        yield bar
