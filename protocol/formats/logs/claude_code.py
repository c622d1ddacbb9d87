"""Claude Code's logs: the files of its sessions and sub-agents, and its `stream-json` output."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Raw, Struct, field

from turnward.protocol import codec
from turnward.protocol.conversation import Entry
from turnward.protocol.formats.logs.base import Logged, LogReader, OpenStep
from turnward.protocol.formats.messages.content import blocks_of
from turnward.protocol.message import Opaque

MAX_OPEN_STEPS = 64


class _Usage(Struct):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def total(self) -> int:
        cached = (self.cache_creation_input_tokens or 0) + (self.cache_read_input_tokens or 0)
        return (self.input_tokens or 0) + cached + (self.output_tokens or 0)


class _Message(Struct):
    content: str | list[Opaque] = ""
    id: str | None = None
    model: str | None = None
    usage: _Usage | None = None


class _Attachment(Struct):
    type: str = ""
    prompt: str | list[Opaque] | None = None


class _Line(Struct, rename="camel"):
    type: str = ""
    message: Raw = Raw(b"{}")
    attachment: Raw = Raw(b"{}")
    is_sidechain: bool = False
    is_meta: bool = False
    agent_id: str | None = None
    parent_call: str | None = field(default=None, name="parent_tool_use_id")

    @property
    def agent(self) -> str:
        return self.parent_call or ((self.agent_id or "sub-agent") if self.is_sidechain else "")


class ClaudeCodeLog(LogReader):
    """Each block of a reply has a line of its own, with the reply's id and all of its usage again."""

    marks: ClassVar = {
        "user": "message",
        "assistant": "message",
        "system": "session_id",
        "queue-operation": "sessionId",
        "file-history-snapshot": "snapshot",
    }

    def __init__(self) -> None:
        self._steps: dict[str, OpenStep] = {}

    def read(self, line: bytes) -> Iterator[Logged]:
        record: _Line = codec.decode(line, _Line)
        if record.type not in ("user", "assistant", "attachment"):
            return
        if record.agent not in self._steps and len(self._steps) >= MAX_OPEN_STEPS:
            yield from self._steps.pop(next(iter(self._steps))).close()
        step = self._steps.setdefault(record.agent, OpenStep(record.agent))
        if step.is_full:
            yield from step.close()
        if record.type == "assistant":
            yield from _take_reply(step, codec.decode(record.message, _Message))
        elif record.type == "user":
            message: _Message = codec.decode(record.message, _Message)
            step.results.append(Entry("system" if record.is_meta else "user", blocks_of(message.content)))
        elif (attachment := codec.decode(record.attachment, _Attachment)).type == "queued_command":
            step.results.append(Entry("user", blocks_of(attachment.prompt)))

    def finish(self) -> list[Logged]:
        return [logged for step in self._steps.values() for logged in step.close()]


def _take_reply(step: OpenStep, message: _Message) -> Iterator[Logged]:
    if message.model == "<synthetic>":  # Claude Code's own words, such as for a request that failed.
        return
    if not message.id or message.id != step.name:
        yield from step.close()
    step.name = message.id
    step.blocks += blocks_of(message.content)
    step.tokens = max(step.tokens, message.usage.total if message.usage else 0)
