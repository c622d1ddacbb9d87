"""What a turn has spent, and what it may spend."""

import re
import sys
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw

from turnward.protocol.codec import packed
from turnward.protocol.conversation import AnyBlock, Aside, Entry, ModelRequest, Thought, ToolOutput
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS, entries_of
from turnward.protocol.results import Spend, Usage

Purpose = Literal["generator", "verifier"]
_SMALL_BUDGET = 4_096
_MEANT_OUTPUT = " That is the whole turn's budget, prompts included. To limit a reply, use max_output_tokens."
_SMALL_FILE = 8_192
_FILE = re.compile(rb'base64[,"]')
_SKIM_OVER = 64 * 2**10
JUDGEMENT_TOKENS = 300
"""A guess at a verifier's analysis. A thinking model can spend twenty times more."""


def estimate_tokens(text: str) -> int:
    """About four bytes a token, which holds better across scripts than a count of characters."""
    return (len(text.encode()) + 3) // 4


def estimate_prompt(request: ModelRequest) -> int:
    """The conversation, and the tools that are declared with it."""
    return _estimate_conversation(request) + _estimate_asides(request.asides) + _estimate_tools(request)


def _holds_files(messages: Sequence[Raw]) -> bool:
    """A small one is not far off if it is weighed as text."""
    return any(_FILE.search(message) for message in messages if len(message) > _SMALL_FILE)


def _estimate_conversation(request: ModelRequest) -> int:
    """A client's long history is only weighed, unless it holds files, whose size says nothing."""
    if original := request.original:
        history = original.fields.get(FORMATS[original.format].history, b"")
        if len(history) > _SKIM_OVER and not _holds_files(original.messages or ()):
            system = sum(len(original.fields.get(name, b"")) for name in ("system", "instructions"))
            return (len(history) + system) // 4
    return _estimate_entries(entries_of(request))


def _estimate_tools(request: ModelRequest) -> int:
    theirs = request.original.fields.get("tools", b"") if request.original else b""
    ours = packed(request.tools, msgspec.json.encode) if request.tools else b""
    return (len(theirs) + len(ours)) // 4


def _estimate_entries(entries: list[Entry]) -> int:
    blocks = sum(4 + sum(map(_estimate_block, entry.blocks)) for entry in entries)
    return blocks + _estimate_asides([aside for entry in entries for aside in entry.asides])


def _estimate_asides(asides: list[Aside]) -> int:
    return sum(_estimate_entries(aside.entries) for aside in asides)


def _estimate_block(block: AnyBlock) -> int:
    if isinstance(block, ToolOutput):
        return sum(map(_estimate_block, block.blocks))
    return 0 if isinstance(block, Thought) else estimate_tokens(block.text)


class Meter:
    """One turn's spend and its budget, shared with all its children.

    Requests in flight count by their estimates.
    """

    def __init__(self, max_calls: int | None = None, max_tokens: int | None = None) -> None:
        self.usage = Usage()
        self.warnings: dict[str, None] = {}
        """Trouble that did not fail a request, each kind once."""
        self.first_output_at: float | None = None
        self._max_calls = max_calls
        self._max_tokens = max_tokens
        self._calls = 0
        self._tokens = 0

    @property
    def calls_left(self) -> int:
        return (self._max_calls or sys.maxsize) - self._calls

    def warn(self, warning: str) -> None:
        self.warnings[warning] = None

    def admit(self, prompt_tokens: int, reply_tokens: int = 0) -> int:
        """Let one request go out, or raise `over_budget`. Returns the tokens that it was charged.

        `reply_tokens` are set aside, as far as the budget goes, so that many requests at once do not spend it
        all on prompts and have their replies cut.
        """
        if self._max_calls is not None and self._calls >= self._max_calls:
            raise TurnwardError("over_budget", f"The turn reached max_calls ({self._max_calls}).")
        self.charge(prompt_tokens)
        self._calls += 1
        if self._max_tokens is not None:
            reply_tokens = min(reply_tokens, self._max_tokens - self._tokens)
        self._tokens += reply_tokens
        return prompt_tokens + reply_tokens

    def allow_another_call(self) -> None:
        """Give back a call that was refused for how we asked. It stays in `usage`."""
        self._calls -= 1

    def charge(self, tokens: int) -> None:
        if self._max_tokens is not None and self._tokens + tokens > self._max_tokens:
            hint = _MEANT_OUTPUT if self._calls <= 1 and self._max_tokens <= _SMALL_BUDGET else ""
            raise TurnwardError("over_budget", f"The turn reached max_tokens ({self._max_tokens}).{hint}")
        self._tokens += tokens

    def settle(self, purpose: Purpose, charged: int, spend: Spend) -> None:
        """Replace what a request was charged while it ran by what it cost."""
        self._tokens += spend.input_tokens + spend.output_tokens - charged
        self.usage.add(spend)
        getattr(self.usage, purpose).add(spend)

    def pretend(self, purpose: Purpose, input_tokens: int, output_tokens: int) -> None:
        """Count a request that a dry run did not make."""
        self.admit(input_tokens)
        self.settle(purpose, input_tokens, Spend(1, input_tokens, output_tokens, estimated=True))

    def pretend_more(self, purpose: Purpose, calls: int) -> int:
        """Count more requests like those so far, as many as `max_calls` allows. Returns how many that is."""
        calls = min(calls, self.calls_left)
        so_far: Spend = getattr(self.usage, purpose)
        input_tokens = calls * so_far.input_tokens // so_far.calls
        output_tokens = calls * so_far.output_tokens // so_far.calls
        self._calls += calls
        self.settle(purpose, 0, Spend(calls, input_tokens, output_tokens, estimated=True))
        return calls
