"""What a terminal is left showing by the live views."""

import os
import re
import sys
import time

import pytest
import wcwidth

from turnward import Delta
from turnward.runtime.doors.cli.live_lines import live_lines
from turnward.runtime.doors.cli.progress import ProgressBar
from turnward.runtime.doors.cli.view import LiveView


def left_on_the_screen(written):
    lines = [""]
    for part in re.split(r"(\r\x1b\[2K|\x1b\[1A|\r\n)", re.sub(r"\x1b\[\?7[lh]", "", written)):
        if part == "\r\n":
            lines.append("")
        elif part == "\x1b[1A":
            lines.pop()
        else:
            lines[-1] = "" if part == "\r\x1b[2K" else lines[-1] + part
    return lines[:-1]


@pytest.mark.parametrize(("stay", "left"), [(True, ["a warning", "after"]), (False, ["a warning"])])
def test_other_output_passes_above_the_lines(monkeypatch, stay, left):
    ours, theirs = os.openpty()
    lines = ["before", "too"]
    with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", terminal)
        with live_lines(terminal, lambda size: list(lines), stay=stay):
            written = os.read(ours, 1_000)
            print("a warning", file=sys.stderr)
            lines[:] = ["after"]
            time.sleep(0.15)
        print("end", file=terminal, flush=True)
        while not written.endswith(b"end\r\n"):
            written += os.read(ours, 1_000)
    os.close(ours)
    assert left_on_the_screen(written.decode()) == [*left, "end"]


@pytest.mark.parametrize("columns", [12, 31, 80])
def test_no_line_is_wider_than_the_terminal(columns):
    size = os.terminal_size((columns, 24))
    view = LiveView()
    view.show(Delta(candidate=0, stream="answer", text="中文" * 50 + "\n\n\ta " + "x" * 200 + " 😀\x1b[2J"))
    bar = ProgressBar("eval", 30, of_bytes=False)
    bar(9)
    assert {wcwidth.width(line) for line in view.draw(size)} == {columns}
    assert wcwidth.width(bar.draw(size)[0]) <= columns
    assert " 9/30 " in bar.draw(size)[0]
