"""The logs that coding agents keep as JSON Lines. A sort of log is a `LogReader`, and a line in `READERS`."""

from contextlib import suppress

from msgspec import Raw

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.logs.base import LogReader, with_whole_characters
from turnward.protocol.formats.logs.claude_code import ClaudeCodeLog
from turnward.protocol.formats.logs.codex import ExecLog, RolloutLog
from turnward.protocol.formats.logs.opencode import RunLog

READERS: tuple[type[LogReader], ...] = (ClaudeCodeLog, RolloutLog, ExecLog, RunLog)
_OPENING_LINES = 200


def reader_for(head: bytes) -> LogReader | None:
    """By the first lines of a file, which a few of standard error may be among. None if it is no such log."""
    lines = [*filter(bytes.strip, with_whole_characters(head).split(b"\n", _OPENING_LINES)[:_OPENING_LINES])]
    records = [line for line in lines if line.lstrip().startswith(b"{")]
    for line in records if 2 * len(records) > len(lines) else ():
        with suppress(TurnwardError):
            record = codec.decode(line, dict[str, Raw])
            kind = codec.decode(record.get("type", b'""'), str)
            for reader in READERS:
                if reader.marks.get(kind) in record:
                    return reader()
    return None
