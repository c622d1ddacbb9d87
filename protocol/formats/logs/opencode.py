"""opencode's logs: what `opencode export` writes, and the output of `opencode run --format json`."""

from collections.abc import Iterator
from typing import ClassVar

import msgspec
from msgspec import Struct, field

from turnward.protocol import codec
from turnward.protocol.conversation import Entry, Text, Thought, ToolOutput, ToolUse
from turnward.protocol.formats.base import converted
from turnward.protocol.formats.logs.base import Logged, LogReader, OpenStep
from turnward.protocol.formats.responses import compaction
from turnward.protocol.message import Opaque


class _Cache(Struct):
    read: int = 0
    write: int = 0


class _Tokens(Struct):
    input: int = 0
    output: int = 0
    reasoning: int = 0
    cache: _Cache = field(default_factory=_Cache)

    @property
    def total(self) -> int:
        return self.input + self.output + self.reasoning + self.cache.read + self.cache.write


class _ToolState(Struct):
    input: Opaque = {}
    output: str | None = None
    error: str | None = None


class _Part(Struct):
    type: str = ""
    text: str = ""
    synthetic: bool = False
    tool: str = ""
    call_id: str = field(default="", name="callID")
    state: _ToolState | None = None
    tokens: _Tokens | None = None


class _Info(Struct):
    role: str
    tokens: _Tokens | None = None


class _Message(Struct):
    info: _Info
    parts: list[_Part] = []


class _Line(Struct):
    part: _Part | None = None


class RunLog(LogReader):
    """Each line has one part of a reply."""

    marks: ClassVar = {"step_start": "part", "step_finish": "part"}

    def read(self, line: bytes) -> Iterator[Logged]:
        if part := codec.decode(line, _Line).part:
            yield from _take(self._step, part)


def exported(messages: object) -> Iterator[Logged]:
    step = OpenStep()
    for message in converted(messages, list[_Message], "messages"):
        if message.info.role == "user":
            texts = [
                compaction.LEAD if part.type == "compaction" else part.text
                for part in message.parts
                if not part.synthetic
            ]
            yield Logged(Entry("user", [Text(text=text) for text in texts]))
            continue
        for part in message.parts:
            yield from _take(step, part)
        if message.info.tokens and not any(part.tokens for part in message.parts):
            step.tokens = message.info.tokens.total
        yield from step.close()


def _take(step: OpenStep, part: _Part) -> Iterator[Logged]:
    if part.type == "step-start" or step.is_full:
        yield from step.close()
    if part.tokens:
        step.tokens += part.tokens.total
    if part.type in ("text", "reasoning"):
        step.blocks.append(Text(text=part.text) if part.type == "text" else Thought(text=part.text))
    elif state := part.state:
        step.blocks.append(
            ToolUse(id=part.call_id, name=part.tool, text=msgspec.json.encode(state.input).decode())
        )
        if (result := state.error or state.output) is not None:
            output = ToolOutput(call_id=part.call_id, blocks=[Text(text=result)], error=bool(state.error))
            step.results.append(Entry("user", [output]))
