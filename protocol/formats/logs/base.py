"""What the readers of agents' logs share. A log is read a line at a time, and only one step is held."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from turnward.protocol.conversation import AnyBlock, Entry

MAX_PIECES = 4_096
"""Of one step. Past it, the rest is taken for another."""
_SURROGATES = re.compile(rb"(\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


def with_whole_characters(data: bytes) -> bytes:
    """JavaScript leaves half of an emoji where it shortens a text, and no JSON reader of ours takes that."""
    return _SURROGATES.sub(lambda found: found[1] or rb"\ufffd", data) if b"\\ud" in data else data


class Logged(NamedTuple):
    """One entry of a log. `tokens` are the input and output, cached or not, of the request that gave it."""

    entry: Entry
    tokens: int = 0
    agent: str = ""
    """Empty unless the log holds several conversations, such as a sub-agent's beside its parent's."""


@dataclass
class OpenStep:
    """A reply and its results. Logs give these in pieces, and the reply's usage after them."""

    agent: str = ""
    name: str | None = None
    """The id of the reply, if the log gives one."""
    tokens: int = 0
    blocks: list[AnyBlock] = field(default_factory=list)
    results: list[Entry] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.blocks) + len(self.results) >= MAX_PIECES

    def close(self) -> list[Logged]:
        """Its entries. It is then empty again."""
        reply = Entry("assistant" if self.blocks else "system", self.blocks)
        logged = [Logged(reply, self.tokens, self.agent)] if self.blocks or self.tokens else []
        logged += [Logged(result, 0, self.agent) for result in self.results]
        self.name = None
        self.tokens = 0
        self.blocks = []
        self.results = []
        return logged


class LogReader(ABC):
    """Reads one log of JSON Lines."""

    marks: ClassVar[Mapping[str, str]]
    """A line shows that the log is of this sort if it has one of these as its `type`, and that type's key."""

    def __init__(self) -> None:
        self._step = OpenStep()

    @abstractmethod
    def read(self, line: bytes) -> Iterator[Logged]:
        """The entries that this line completes. Raises `TurnwardError` for a line that is damaged."""

    def finish(self) -> list[Logged]:
        return self._step.close()
