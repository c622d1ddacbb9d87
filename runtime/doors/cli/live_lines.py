"""Lines at the foot of a terminal that are drawn again and again, while other output passes above them.

rich does this too, but it requires pygments, and the two are a third of what the core may take to install.
"""

import os
import sys
import threading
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
_USUAL_SIZE = os.terminal_size((80, 25))

Draw = Callable[[os.terminal_size], list[str]]
"""Gives the lines for a terminal of this size. It is called in a thread, and none may be wider than that."""


def can_redraw(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"


def styled(text: str, style: str) -> str:
    return text if os.environ.get("NO_COLOR") else f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def clipped_to(columns: int, text: str) -> str:
    """On one line, and with an ellipsis if it is cut."""
    import wcwidth  # It is slow to import, and only a terminal needs it.

    text = text.replace("\n", " ").replace("\t", " ")
    return text if wcwidth.width(text) <= columns else f"{wcwidth.clip(text, 0, max(columns - 1, 0))}…"


@contextmanager
def live_lines(stream: TextIO, draw: Draw, *, stay: bool) -> Iterator[None]:
    """A thread draws them, so a terminal that is not read holds up nothing. With `stay`, the last remain."""
    region = _Region(stream, draw)
    done = threading.Event()

    def keep_drawing() -> None:
        with suppress(OSError):  # The terminal has been closed.
            region.refresh()
            while not done.wait(REFRESH_SECONDS):
                region.refresh()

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
    """The cursor rests at the start of the line below it."""

    def __init__(self, stream: TextIO, draw: Draw) -> None:
        self._stream = stream
        self._draw = draw
        self._shown: list[str] = []
        self._lock = threading.RLock()

    def refresh(self) -> None:
        """Lines that have scrolled off cannot be drawn again, so only as many as fit are shown."""
        size = self._size()
        self._show(self._draw(size)[: max(size.lines - 1, 1)])

    def finish(self, *, stay: bool) -> None:
        self._show(self._draw(self._size()) if stay else [])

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
            erasing = f"\r\x1b[{len(self._shown)}A\x1b[J" if self._shown else ""
            self._shown = lines
            self._stream.write(erasing + "".join(f"{line}\n" for line in lines))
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
