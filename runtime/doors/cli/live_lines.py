"""Lines at the foot of a terminal that are drawn again and again, while other output passes above them.

rich does this too, but it requires pygments, and the two are a third of what the core may take to install.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

REFRESH_SECONDS = 0.1
_STYLES = {
    "red": "31",
    "green": "32",
    "yellow": "33",
    "blue": "34",
    "magenta": "35",
    "cyan": "36",
    "faint": "2;3",
}
_SUSPENDED_SECONDS = 1.0
"""A pause this long is taken for Ctrl-Z, after which the shell has written below the lines."""
_ERASE_THE_LINE = "\r\x1b[2K"
_UP = "\x1b[1A"
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"
"""Terminals differ on the width of some characters, and a line that wrapped would not be erased."""
_USUAL_SIZE = os.terminal_size((80, 25))

Draw = Callable[[os.terminal_size], list[str]]
"""Gives the lines for a terminal of this size. It is called in a thread, and none may be wider than that."""


def can_redraw(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"


def styled(text: str, style: str) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if is_plain else f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def clipped_to(columns: int, text: str) -> str:
    """On one line, and with an ellipsis if it is cut."""
    import wcwidth  # It is slow to import, and only a terminal needs it.

    text = text.replace("\n", " ").replace("\t", " ")
    return text if wcwidth.width(text) <= columns else f"{wcwidth.clip(text, 0, max(columns - 1, 0))}…"


@contextmanager
def live_lines(stream: TextIO, draw: Draw, *, stay: bool) -> Iterator[None]:
    """A thread draws them, so a stopped terminal holds up only other output. With `stay`, the last remain."""
    region = _Region(stream, draw)
    done = threading.Event()

    def keep_drawing() -> None:
        with suppress(OSError):  # The terminal has been closed.
            while not done.is_set():
                region.refresh()
                began = time.monotonic()
                done.wait(REFRESH_SECONDS)
                if time.monotonic() - began > _SUSPENDED_SECONDS:
                    region.abandon()

    drawer = threading.Thread(target=keep_drawing, daemon=True)
    try:
        with ExitStack() as stack:
            if can_redraw(stream):
                if can_redraw(sys.stdout):
                    stack.enter_context(redirect_stdout(_Above(sys.stdout, region)))
                if can_redraw(sys.stderr):
                    stack.enter_context(redirect_stderr(_Above(sys.stderr, region)))
                drawer.start()
                stack.callback(drawer.join)
                stack.callback(done.set)
            yield
    finally:
        with suppress(OSError):
            region.finish(stay=stay)


class _Region:
    """The cursor rests at the end of its last line, so a bar erases no line of another program."""

    def __init__(self, stream: TextIO, draw: Draw) -> None:
        self._stream = stream
        self._draw = draw
        self._shown: list[str] = []
        self._lock = threading.RLock()

    def refresh(self) -> None:
        """Lines that have scrolled off cannot be drawn again, so only as many as fit are shown."""
        size = self._size()
        lines = self._draw(size)
        if len(lines) > size.lines > 1:
            lines = [*lines[: size.lines - 1], f"{len(lines) - size.lines + 1} more lines are not shown."]
        self._show(lines[: size.lines])

    def abandon(self) -> None:
        """Leave what is on the screen as it is, and begin again below."""
        with self._lock:
            self._shown = []

    def finish(self, *, stay: bool) -> None:
        self._show([])
        if stay:
            self._write("".join(f"{line}\n" for line in self._draw(self._size())))

    def write_above(self, stream: TextIO, lines: str) -> None:
        """The region comes back at the next refresh."""
        with self._lock:
            self._show([])
            stream.write(lines)
            stream.flush()

    def _show(self, lines: list[str]) -> None:
        with self._lock:
            if lines == self._shown:
                return
            erasing = _UP.join([_ERASE_THE_LINE] * len(self._shown))
            self._shown = lines
            self._write(erasing + (_UNWRAPPED.format("\n".join(lines)) if lines else ""))

    def _write(self, text: str) -> None:
        """A character that the terminal's encoding lacks becomes one mark, and not a longer escape."""
        self._stream.write(text.encode(self._stream.encoding, "replace").decode(self._stream.encoding))
        self._stream.flush()

    def _size(self) -> os.terminal_size:
        """COLUMNS and LINES overrule the terminal, which may not know its size."""
        measured = os.get_terminal_size(self._stream.fileno())
        asked = (os.environ.get(name, "") for name in ("COLUMNS", "LINES"))
        sizes = zip(asked, measured, _USUAL_SIZE, strict=True)
        columns, lines = [(int(text) if text.isdecimal() else real) or usual for text, real, usual in sizes]
        return os.terminal_size((columns, lines))


class _Above:
    """Stands in for standard output or error, and passes on whole lines."""

    def __init__(self, stream: TextIO, region: _Region) -> None:
        self._stream = stream
        self._region = region
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._region.write_above(self._stream, lines + newline)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
