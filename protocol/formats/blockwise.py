"""What the writers of Messages and Responses share: streams in which blocks open and close."""

from abc import ABC, abstractmethod
from typing import ClassVar

from turnward.protocol.conversation import AnyBlock, Completion, Declined, Foreign, Text, Thought, ToolUse
from turnward.protocol.formats.base import Closing, Frame
from turnward.protocol.formats.signatures import needs_a_seal, sealed, with_call_seals
from turnward.protocol.settings import FormatName


class BlockWriter(ABC):
    """The base of a writer whose blocks open and close. A server's own events go out as they came.

    Once events of ours have come between them, they are renumbered.
    """

    format: ClassVar[FormatName]

    def __init__(self) -> None:
        self.committed = False
        self.renamed: tuple[str, str] | None = None
        self._begun = False
        self._renumbering = False
        self._calling = False
        self._awaited: set[str | None] = set()
        """The server's own calls that have no result yet. A history with such a call is refused."""
        self._reply = Completion()
        self._held: list[Frame] = []
        """The opening until there is something to say, a server's call until its result, and all from a
        client's first call on."""
        self._speaking = False
        """This reply has had something to say. Until then another server may yet take its place."""
        self._sent: list[AnyBlock] = []
        self._places: dict[int, int] = {}
        """By the identity of each block that has gone out, its index."""
        self._out: list[bytes] = []

    def relay(self, frames: list[Frame], reply: Completion) -> bytes:
        self._follow(reply)
        for frame in frames:
            if reply.origin == self.format and frame.parts:
                self._note_calls(frame.parts[0].block)
            if not self.committed:  # Also text that is held, which goes out before any retry.
                self.committed = any(text and isinstance(block, Text) for block, text in frame.parts)
            if not self._speaking:
                self._speaking = any(text or not block.stream for block, text in frame.parts)
            self._held.append(frame)
            if self._speaking and not (self._calling or self._awaited):
                self._release()
        return self._flush()

    def break_off(self, line: str) -> bytes:
        self._release_only(self._reply.sendable)
        self._close_with(line)
        return self._flush()

    def end(self, closing: Closing) -> bytes:
        self._follow(closing.reply)
        blocks = with_call_seals(closing.reply.sendable)
        self._release_only(blocks)
        for block in blocks:
            if id(block) not in self._places:
                self._replay(block)
        self._close_with(closing.notice)
        self._finish(closing)
        return self._flush()

    def _release_only(self, blocks: list[AnyBlock]) -> None:
        """Send what was held of these blocks, and drop what was held of the others."""
        wanted = set(map(id, blocks))
        held = [frame for frame in self._held if not frame.parts or id(frame.parts[0].block) in wanted]
        if len(held) < len(self._held):
            self._renumbering = True
        self._held = held
        self._release()
        self._begin()

    def _close_with(self, words: str) -> None:
        if words:
            last = self._sent[-1] if self._sent else None
            self._write(last if isinstance(last, Text) and self._is_open(last) else Text(), words)
        self._close()

    def _note_calls(self, block: AnyBlock) -> None:
        if isinstance(block, ToolUse):
            self._calling = True
        elif isinstance(block, Foreign) and block.server_call:
            self._awaited.add(block.server_call)
        elif isinstance(block, Foreign):
            self._awaited.discard(block.answers)

    def _follow(self, reply: Completion) -> None:
        if reply is not self._reply:
            if self._begun:
                self._renumbering = True
            self._close()
            self._reply = reply
            self._held = []
            self._awaited.clear()
            self._calling = False
            self._speaking = False

    def _release(self) -> None:
        held = self._held
        self._held = []
        for frame in held:
            if self._goes_as_it_came(frame):
                self._close_our_thought(frame)
                self._pass(frame)
            else:
                for block, text in frame.parts:
                    self._take(block, text)

    def _goes_as_it_came(self, frame: Frame) -> bool:
        reply = self._reply
        if not frame.raw or reply.origin != self.format:
            return False
        if not (reply.asides and frame.parts):
            return True
        return not needs_a_seal(frame.parts[0].block, reply, self.format)

    def _close_our_thought(self, frame: Frame) -> None:
        """A thought that we write ourselves ends where the server's next block begins."""
        if self._reply.asides and frame.parts and id(frame.parts[0].block) not in self._places:
            last = self._sent[-1] if self._sent else None
            if last and self._seal_of(last):
                self._close()

    def _take(self, block: AnyBlock, text: str) -> None:
        """Write more of a block. A thought with no text still takes its place, since order is signed."""
        is_a_new_thought = isinstance(block, Thought) and id(block) not in self._places
        if isinstance(block, Text | Thought | Declined) and (text or is_a_new_thought):
            self._begin()
            self._write(block, text)

    def _seal_of(self, block: AnyBlock) -> str | None:
        """What takes the place of a thought's own signature, if anything must."""
        if isinstance(block, Thought) and needs_a_seal(block, self._reply, self.format):
            return sealed(block, self._reply)
        return None

    def _place(self, block: AnyBlock) -> int:
        self._places[id(block)] = len(self._sent)
        self._sent.append(block)
        return len(self._sent) - 1

    def _flush(self) -> bytes:
        out = self._out
        self._out = []
        return b"".join(out)

    @abstractmethod
    def _begin(self) -> None:
        """Open the stream, unless it is open."""

    @abstractmethod
    def _pass(self, frame: Frame) -> None:
        """Pass on an event from a server of this format."""

    @abstractmethod
    def _is_open(self, block: AnyBlock) -> bool: ...

    @abstractmethod
    def _write(self, block: Text | Thought | Declined, text: str) -> None:
        """More text, in an event of ours. A block that is not open is opened, and the others closed."""

    @abstractmethod
    def _replay(self, block: AnyBlock) -> None:
        """Write a whole block that has not gone out."""

    @abstractmethod
    def _close(self) -> None:
        """Close every open block."""

    @abstractmethod
    def _finish(self, closing: Closing) -> None: ...
