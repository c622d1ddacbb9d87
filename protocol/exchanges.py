"""The size of an exchange, and the ways in which one is made smaller without losing what was done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from turnward.protocol.codec import decode, packed
from turnward.protocol.conversation import (
    UNANSWERED,
    AnyBlock,
    Entry,
    Foreign,
    Image,
    Text,
    Thought,
    ToolOutput,
    ToolUse,
    is_bound,
    readable,
    unbound,
)
from turnward.protocol.errors import TurnwardError

FILE_CHARS = 4_000
"""What an image or a file counts for among text: about the thousand tokens that it takes of a context."""
SHORTENED = " [The rest was not kept.]"
WITHHELD = "The call was made, but its result is left out, since the model's server refused it."
LEAST_OF_A_TEXT = 64
_OUTGREW = "The conversation outgrew the model's context"
SUBAGENT_CALL_PREFIX = "call_sub_"
"""In a history, the id of each call that a sub-agent made begins with this."""


class Revision(NamedTuple):
    """What had to be done to a history before a server took it."""

    forgotten: int = 0
    """How many of its oldest exchanges went."""
    withheld: int = 0
    """In how many of its newest the results went that no server had taken."""
    shortened: int = 0
    """In how many of its newest the texts were shortened, to `chars`."""
    chars: int = 0

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.forgotten:
            warnings.append(f"{_OUTGREW}, so {self.forgotten} of its oldest exchanges went.")
        if self.shortened:
            warnings.append(f"{_OUTGREW}, so its longest texts were shortened.")
        if self.withheld:
            warnings.append("The server refused a tool's result in the history, so that is now left out.")
        return warnings

    def of(self, history: Sequence[list[Entry]]) -> list[list[Entry]]:
        kept = history[self.forgotten :]
        return [self._changed(exchange, len(kept) - place) for place, exchange in enumerate(kept)]

    def _changed(self, exchange: list[Entry], age: int) -> list[Entry]:
        """The newest has an `age` of 1."""
        if age <= self.withheld and has_untried_results(exchange):
            exchange = _with_untried_results_withheld(exchange)
        return shortened(exchange, self.chars) if age <= self.shortened else exchange


UNREVISED = Revision()


def files_in(entries: Sequence[Entry]) -> Iterator[Image | Foreign]:
    """What a user attached, or a tool gave, that is too large to count as text. The oldest come first."""
    for entry in entries:
        inside_outputs = [block for output in entry.outputs for block in output.blocks]
        for block in [*entry.blocks, *inside_outputs] if entry.role == "user" else ():
            if isinstance(block, Image | Foreign) and bytes_of(block) > FILE_CHARS:
                yield block


def bytes_of(file: Image | Foreign) -> int:
    return len(file.url) if isinstance(file, Image) else len(packed(file.native, msgspec.json.encode))


def size_of(entries: Sequence[Entry]) -> int:
    """In characters, as they are stored."""
    files = list(files_in(entries))
    text = packed(without_files(entries, files), msgspec.json.encode).decode()
    return len(text) + FILE_CHARS * len(files)


def how_many_fit(sizes: Iterable[int], room: float) -> int:
    """Counted from the first."""
    return len([total for total in accumulate(sizes) if total <= room])


def without_files(entries: Sequence[Entry], files: Sequence[Image | Foreign]) -> list[Entry]:
    """The entries with a mark, such as `[image]`, in place of each of these very blocks."""
    going = set(map(id, files))
    return _changed(entries, lambda block: Text(text=readable([block])) if id(block) in going else block)


def shortened(entries: Sequence[Entry], chars: int) -> list[Entry]:
    """The entries with no reasoning, and no text longer than this. Every call stays, with its result."""

    def shorten(block: AnyBlock) -> AnyBlock:
        if len(block.text) <= chars:
            return block
        text = block.text[:chars] + SHORTENED
        if isinstance(block, ToolUse):
            return _with_arguments_as_text(block, text)
        return replace(block, text=text)

    unthinking = [
        replace(entry, blocks=[block for block in entry.blocks if not isinstance(block, Thought)], asides=[])
        for entry in entries
    ]
    return _changed(unthinking, shorten)


def _with_untried_results_withheld(exchange: Sequence[Entry]) -> list[Entry]:
    """The exchange, without whatever a server may have refused in its untried steps. The calls stay."""

    def withheld(block: AnyBlock) -> AnyBlock:
        if isinstance(block, ToolOutput):
            return replace(block, blocks=[Text(text=WITHHELD)])
        if isinstance(block, ToolUse) and not _is_json(block.text):
            return _with_arguments_as_text(block, block.text)
        return block

    first = len(exchange) - 3  # It ends with a step's calls, their results, and the closing words.
    while first > 1 and _is_a_subagents(exchange[first + 1]) and _is_a_subagents(exchange[first - 1]):
        first -= 2
    untried = [replace(entry, blocks=[*map(withheld, entry.blocks)]) for entry in exchange[first:]]
    return [*exchange[:first], *untried]


def _is_a_subagents(results: Entry) -> bool:
    return any(output.call_id.startswith(SUBAGENT_CALL_PREFIX) for output in results.outputs)


def has_untried_results(exchange: Sequence[Entry]) -> bool:
    """Whether a server may never have taken its last results: it broke off, or they are sub-agents'."""
    if len(exchange) <= 2 or not exchange[-2].outputs:
        return False
    return exchange[-1].text == UNANSWERED or _is_a_subagents(exchange[-2])


def came_to_nothing(exchange: Sequence[Entry]) -> bool:
    """Whether it was stopped before the model had said or done anything."""
    return len(exchange) == 2 and exchange[-1].text == UNANSWERED


def opens_with(exchange: Sequence[Entry], message: str) -> bool:
    """Whether its user said this, even if it has since been shortened."""
    said = exchange[0].text
    return said == message or (SHORTENED in said and message.startswith(said.partition(SHORTENED)[0]))


def _is_json(text: str) -> bool:
    with suppress(TurnwardError):
        decode(text, Raw)
        return True
    return False


def _with_arguments_as_text(call: ToolUse, text: str) -> ToolUse:
    """Servers want arguments that are JSON."""
    return replace(call, text=msgspec.json.encode({"began": text}).decode())


def as_heard(exchange: list[Entry], keep: int) -> list[Entry]:
    """The exchange, with only the first `keep` characters of all that the model said in it.

    It is the very same list if that is all of them.
    """
    for place, entry in enumerate(exchange):
        said = _said_in(entry)
        if len(said) > keep:
            unheard = [_saying(later, "") if _said_in(later) else later for later in exchange[place + 1 :]]
            return [*exchange[:place], _saying(entry, said[:keep]), *unbound(unheard)]
        keep -= len(said)
    return exchange


def _said_in(entry: Entry) -> str:
    said = "".join(block.text for block in entry.blocks if isinstance(block, Text))
    return said if entry.role == "assistant" and said != UNANSWERED else ""


def _saying(entry: Entry, words: str) -> Entry:
    """A step keeps its calls, and the thinking that led to them."""
    if not entry.calls:
        return Entry.of("assistant", words or UNANSWERED)
    thinking = list(takewhile(lambda block: isinstance(block, Thought), entry.blocks))
    rest = [
        block for block in entry.blocks[len(thinking) :] if not (isinstance(block, Text) or is_bound(block))
    ]
    spoken = [Text(text=words)] if words.strip() else []
    return replace(entry, blocks=[*thinking, *spoken, *rest])


def _changed(entries: Sequence[Entry], change: Callable[[AnyBlock], AnyBlock]) -> list[Entry]:
    """With `change` made to every block, those inside tools' outputs too."""

    def changed(block: AnyBlock) -> AnyBlock:
        if isinstance(block, ToolOutput):
            return replace(block, blocks=[changed(inner) for inner in block.blocks])
        return change(block)

    return [replace(entry, blocks=[changed(block) for block in entry.blocks]) for entry in entries]
