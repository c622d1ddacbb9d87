"""A conversation as the steps that an agent has taken since a person last spoke."""

import dataclasses
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from turnward.actors.guard.steps.signs import (
    RequestedRepeats,
    ResultKind,
    commands_in,
    fingerprint,
    is_go_on,
    kind_of,
    waits,
)
from turnward.protocol.conversation import Block, Entry, Foreign, Image, ToolOutput, ToolUse
from turnward.protocol.formats.base import NOTICE_MARK

ENTRIES_A_STEP = 4
"""A call, its result, a word from the agent and a "go on"."""


@dataclass
class Move:
    """One step: what the agent did, and what came of it."""

    action: str
    tool: str
    """The names of its calls. Empty if it only wrote text."""
    acts: bool
    """It called a tool or wrote a command, and did not only talk."""
    results: list[str] = field(default_factory=list)
    failed: bool = False

    @cached_property
    def result(self) -> str:
        return "\n".join(self.results)

    @cached_property
    def outcome(self) -> int:
        return fingerprint(self.result)

    @cached_property
    def kind(self) -> ResultKind:
        return "failure" if self.failed else kind_of(self.result)

    @cached_property
    def waits(self) -> bool:
        return self.acts and waits(self.action)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(filter(str.isalpha, f"{self.result[:300]} {self.result[-300:]}".split()))

    def ends_like(self, other: "Move") -> bool:
        """Whether the results are the same, times and ids aside.

        Most differ in words, which is quick to see.
        """
        if self.result == other.result:
            return True
        apart = len(self._words) + len(other._words) - 2 * len(self._words & other._words)
        return apart <= max(4, len(self._words) // 2) and self.outcome == other.outcome

    def repeats(self, other: "Move") -> bool:
        return self.action == other.action and self.ends_like(other)


class Trail:
    """A conversation as the moves that an agent has made since a person last spoke."""

    def __init__(self, repeats: int, request: str = "") -> None:
        """`request` is what the person opened with, if the entries to come begin later than that."""
        self.longest = 8 * repeats
        self.moves: list[Move] = []
        self.requested = RequestedRepeats.of(request)
        self._awaiting: Move | None = None
        """The latest move, until the agent speaks again."""
        self._calls_tools = False
        self._has_replied = False
        self._heard: deque[int] = deque(maxlen=self.longest)

    def add(self, entry: Entry) -> None:
        if entry.role == "assistant":
            self._reply(entry)
        elif entry.role == "user":
            for output in entry.outputs:
                if self._awaiting:
                    self._awaiting.results.append(_content(output.blocks))
                    if output.error:
                        self._awaiting.failed = True
            if said := _content([block for block in entry.blocks if not isinstance(block, ToolOutput)]):
                self._hear(said)

    def _reply(self, entry: Entry) -> None:
        self._awaiting = None
        self._has_replied = True
        text = entry.text
        if calls := entry.calls:
            if not self._calls_tools:  # What came before was only talk.
                self._calls_tools = True
                self.moves = []
            action = "; ".join(sorted(map(canonical_call, calls)))
            self._awaiting = Move(action, " ".join(sorted({call.name for call in calls})), acts=True)
        elif text and not self._calls_tools and NOTICE_MARK not in text[-1_000:]:
            commands = commands_in(text)
            self._awaiting = Move(commands or text, "", acts=bool(commands))

        if self._awaiting:
            self.moves = [*self.moves[-self.longest :], self._awaiting]

    def _hear(self, said: str) -> None:
        """A user's message is a command's result, a program's prompt, or a person."""
        move = self._awaiting
        shape = hash(re.sub(r"\d+", "", said[:1_000]))
        automatic = is_go_on(said) or (shape in self._heard and not said.rstrip().endswith(("?", "？")))
        self._heard.append(shape)
        if move and not move.tool and not move.results and (move.acts or automatic):
            move.results.append(said)
            earlier = [other for other in self.moves[:-1] if other.action == move.action][-3:]
            steady = len(earlier) == 3 and all(map(earlier[0].ends_like, earlier[1:]))
            if steady and not automatic and not move.ends_like(earlier[0]):
                self.moves = []  # What always gave the same has given something else: perhaps a person spoke.
        elif automatic and self._has_replied:
            if move and not (is_go_on(said) and len(said) < 80):
                self._awaiting = dataclasses.replace(move, results=[*move.results, said])
                self.moves[-1] = self._awaiting
        else:
            self.moves = []
            self._awaiting = None
            self.requested = RequestedRepeats.of(said)


def canonical_call(call: ToolUse) -> str:
    """A call as text that is the same for the same call, however its JSON was laid out."""
    arguments = call.text
    with suppress(msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.encode(msgspec.json.decode(arguments), order="sorted").decode()
    return f"{call.name}({arguments})"


def _content(blocks: Sequence[Block]) -> str:
    """The blocks as text. A picture leaves a mark of its own, since a new one is news too."""
    unseen = (
        f"[file of {len(repr(block))}, {hash(repr(block)) % 10**9}]"
        for block in blocks
        if isinstance(block, Image | Foreign)
    )
    return "\n".join([*(block.text for block in blocks if block.text), *unseen])
