"""The one fold of a stream's frames into a whole reply."""

from turnward.protocol.conversation import AnyBlock, Completion, ToolUse
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import Part

MAX_TOOL_CALLS = 128
MAX_BLOCKS = 4_096


class Assembler:
    """Folds a stream's frames into a whole reply, whatever its format."""

    def __init__(self, reply: Completion, max_chars: int) -> None:
        self._reply = reply
        self._room = max_chars
        self._max_chars = max_chars
        self._texts: dict[int, bytearray] = {}
        """By the identity of their block. As UTF-8: a string for each token takes ten times the memory."""

    def add(self, parts: list[Part]) -> None:
        for block, text in parts:
            held = self._texts.get(id(block))
            if held is None:
                held = self._begin(block)
            held += text.encode()
            self._room -= len(text)
        if self._room < 0:
            raise TurnwardError("too_large", f"The reply passed limits.reply_chars ({self._max_chars}).")

    def reply(self) -> Completion:
        """As far as it has come."""
        for block in self._reply.blocks:
            block.text = self._texts[id(block)].decode()
        return self._reply

    def _begin(self, block: AnyBlock) -> bytearray:
        blocks = self._reply.blocks
        calls = (
            [other for other in blocks if isinstance(other, ToolUse)] if isinstance(block, ToolUse) else []
        )
        if len(calls) >= MAX_TOOL_CALLS or len(blocks) >= MAX_BLOCKS:
            raise TurnwardError(
                "too_large", f"The reply has over {MAX_TOOL_CALLS} tool calls or {MAX_BLOCKS} blocks."
            )
        blocks.append(block)
        return self._texts.setdefault(id(block), bytearray())
