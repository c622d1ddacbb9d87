"""Codex's logs: the rollout of a session, and the output of `codex exec --json`."""

from collections.abc import Iterator
from typing import ClassVar

import msgspec
from msgspec import Raw, Struct

from turnward.protocol import codec
from turnward.protocol.conversation import Entry, Text, Thought, ToolOutput, ToolUse
from turnward.protocol.formats.logs.base import Logged, LogReader
from turnward.protocol.formats.responses import compaction
from turnward.protocol.formats.responses.items import entry_of_item
from turnward.protocol.message import Opaque


class _Tokens(Struct, frozen=True):
    input_tokens: int = 0
    """Those that were cached are among these."""
    output_tokens: int = 0


class _Counts(Struct):
    last_token_usage: _Tokens | None = None
    total_token_usage: _Tokens | None = None


class _Event(Struct):
    info: _Counts | None = None


class _UsageRecord(Struct):
    usage: _Tokens | None = None
    thread_token_usage: _Tokens | None = None


class _Line(Struct):
    type: str = ""
    payload: Raw = Raw(b"{}")


class RolloutLog(LogReader):
    """Its items are those of Responses. A request's usage follows them, and may be told several times."""

    marks: ClassVar = dict.fromkeys(["session_meta", "response_item", "event_msg"], "payload")
    _total: _Tokens | None = None

    def read(self, line: bytes) -> Iterator[Logged]:
        record: _Line = codec.decode(line, _Line)
        if record.type == "response_item":
            if entry := entry_of_item(codec.decode(record.payload, Opaque)):
                yield from self._take(entry)
        elif record.type == "compacted":
            yield from self._take(Entry.of("user", compaction.LEAD))
        elif record.type == "token_usage_record":
            told: _UsageRecord = codec.decode(record.payload, _UsageRecord)
            self._count(told.usage, told.thread_token_usage)
        elif record.type == "event_msg" and b'"token_count"' in line:
            counts = codec.decode(record.payload, _Event).info or _Counts()
            self._count(counts.last_token_usage, counts.total_token_usage)

    def _take(self, entry: Entry) -> Iterator[Logged]:
        step = self._step
        if step.is_full or (entry.role == "assistant" and (step.results or step.tokens)):
            yield from step.close()
        if entry.role == "assistant":
            step.blocks += entry.blocks
        else:
            step.results.append(entry)

    def _count(self, last: _Tokens | None, total: _Tokens | None) -> None:
        is_uncounted = bool(self._step.blocks) and not self._step.tokens
        if last and (is_uncounted or total != self._total):
            self._step.tokens += last.input_tokens + last.output_tokens
            self._total = total


class _Item(Struct):
    type: str
    id: str = ""
    text: str = ""
    command: str = ""
    aggregated_output: str = ""
    exit_code: int | None = None
    tool: str = ""
    arguments: Raw = Raw(b"{}")
    result: Raw = Raw(b"null")
    changes: list[Opaque] = []
    status: str = ""


class _ExecLine(Struct):
    type: str = ""
    item: Raw = Raw(b"{}")


class ExecLog(LogReader):
    """It has neither the person's words nor the usage of each request. Each turn is a conversation."""

    marks: ClassVar = {"thread.started": "thread_id", "item.completed": "item"}
    _turns = 0

    def read(self, line: bytes) -> Iterator[Logged]:
        record: _ExecLine = codec.decode(line, _ExecLine)
        step = self._step
        if record.type == "turn.started":
            yield from step.close()
            self._turns += 1
            step.agent = f"turn {self._turns}" if self._turns > 1 else ""
        if record.type != "item.completed":
            return
        item: _Item = codec.decode(record.item, _Item)
        if step.results or step.is_full:
            yield from step.close()
        if item.type in ("agent_message", "reasoning"):
            step.blocks.append(
                Text(text=item.text) if item.type == "agent_message" else Thought(text=item.text)
            )
        elif made := _call_of(item):
            name, arguments, result = made
            output = ToolOutput(call_id=item.id, blocks=[Text(text=result)], error=item.status == "failed")
            step.blocks.append(ToolUse(id=item.id, name=name, text=msgspec.json.encode(arguments).decode()))
            step.results.append(Entry("user", [output]))


def _call_of(item: _Item) -> tuple[str, object, str] | None:
    """The tool's name, its arguments and its result."""
    match item.type:
        case "command_execution":
            status = f"Exit code {item.exit_code}\n" if item.exit_code else ""
            return "exec_command", {"cmd": item.command}, status + item.aggregated_output
        case "mcp_tool_call":
            return item.tool, item.arguments, bytes(item.result).decode(errors="replace")
        case "file_change":  # The patch is not logged, so its id has to tell it from the others.
            path = item.changes[0].get("path") if item.changes else None
            return "apply_patch", {"path": path, "patch": item.id}, item.status
    return None
