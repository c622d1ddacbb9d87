"""The terminal that we share with a command. It is asked directly, since our streams may be pipes."""

import os
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_LOCAL_MODES = 3
_RESET = (
    b"\x1b[<u\x1b[?1000;1002;1003;1004;1006;1007;2004l"  # Plain keys, with no mouse, focus or paste.
    b"\x1b[?1047l\x1b[r\x1b[m\x1b[?25h"  # The main screen, all of it, in plain text and with a cursor.
    b"\x1b[999B\r\n"  # Below whatever it drew.
)


def _modes() -> list[Any] | None:
    """None unless there is a terminal, and our group is in its foreground."""
    with suppress(OSError, termios.error), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return termios.tcgetattr(terminal)
    return None


def is_ours() -> bool:
    return _modes() is not None


def shows_a_program() -> bool:
    """Whether a program reads it key by key, so that a line of ours would be in the way."""
    modes = _modes()
    return modes is not None and not modes[_LOCAL_MODES] & termios.ICANON


@contextmanager
def restored_if(was_ended: Callable[[], bool]) -> Iterator[None]:
    """Put its modes back after the block, for a program that was given no chance to."""
    before = _modes()
    try:
        yield
    finally:
        if before and was_ended() and _modes() not in (None, before):
            with suppress(OSError, termios.error), open("/dev/tty", "wb", buffering=0) as terminal:
                termios.tcsetattr(terminal, termios.TCSANOW, before)
                terminal.write(_RESET)
