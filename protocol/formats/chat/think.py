"""Reasoning that a server left inside the answer."""

from typing import Literal

from turnward.protocol.conversation import Stream

OPEN = "<think>"
CLOSE = "</think>"
_MAX_LEADING_SPACE = 64


class ThinkSplitter:
    """Parts the reasoning that a server left in the answer. Only a `<think>` that opens the reply counts."""

    def __init__(self, opened: bool = False) -> None:
        """`opened` is for a model whose prompt ends with the opening tag."""
        self._state: Literal["start", "reasoning", "answer"] = "start"
        self._opened = opened
        self._held = ""

    def feed(self, text: str) -> list[tuple[Stream, str]]:
        if self._state == "answer":
            return [("answer", text)]
        text = self._held + text
        self._held = ""
        if self._state == "start":
            head = text[:_MAX_LEADING_SPACE].lstrip() + text[_MAX_LEADING_SPACE:]
            if head.startswith(OPEN):
                self._state = "reasoning"
                text = head.removeprefix(OPEN)
            elif OPEN.startswith(head):
                self._held = text
                return []
            elif self._opened:
                self._state = "reasoning"
            else:
                self._state = "answer"
                return [("answer", text)]
        thought, closed, answer = text.partition(CLOSE)
        if closed:
            self._state = "answer"
        elif (cut := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[cut:]):
            self._held = thought[cut:]
            thought = thought[:cut]
        pieces: list[tuple[Stream, str]] = [("reasoning", thought), ("answer", answer)]
        return [piece for piece in pieces if piece[1]]

    def flush(self) -> list[tuple[Stream, str]]:
        held = self._held
        self._held = ""
        stream: Stream = "reasoning" if self._state == "reasoning" else "answer"
        return [(stream, held)] if held else []
