"""The logs that coding agents keep as JSON Lines. A sort of log is a `LogReader`, and a line in `READERS`."""

from contextlib import suppress

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import Typed
from turnward.protocol.formats.logs.base import LogReader
from turnward.protocol.formats.logs.claude_code import ClaudeCodeLog
from turnward.protocol.formats.logs.codex import ExecLog, RolloutLog
from turnward.protocol.formats.logs.opencode import RunLog

READERS: tuple[type[LogReader], ...] = (ClaudeCodeLog, RolloutLog, ExecLog, RunLog)
_OPENING_LINES = 200


def reader_for(head: bytes) -> LogReader | None:
    """By the first lines of a file. None if it is no such log."""
    for line in head.split(b"\n", _OPENING_LINES)[:_OPENING_LINES]:
        with suppress(TurnwardError):
            kind = codec.decode(line, Typed).type
            if reader := next((reader for reader in READERS if kind in reader.kinds), None):
                return reader()
    return None
