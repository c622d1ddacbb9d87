"""What a turn has spent, and estimates of what a request will."""

import math
import re
import sys
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from turnward.actors.turn.budget import (
    Amount,
    Bill,
    Budget,
    Claim,
    PriceProspect,
    Purpose,
    TurnBudget,
)
from turnward.protocol.codec import packed
from turnward.protocol.conversation import AnyBlock, Aside, Entry, ModelRequest, Thought, ToolOutput
from turnward.protocol.formats import FORMATS, entries_of
from turnward.protocol.results import Spend, Usage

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
    """One turn's spend and the budgets that it is under, shared with all its children."""

    def __init__(self, max_calls: int | None = None, max_tokens: int | None = None) -> None:
        self.usage = Usage()
        self.warnings: dict[str, None] = {}
        """Trouble that did not fail a request, each kind once."""
        self.first_output_at: float | None = None
        self._own = TurnBudget(Amount.at_most(max_calls, max_tokens, None))
        self.budgets: list[Budget] = [self._own] if self._own.is_limited else []
        """Its own, and then those of its run and its tenant."""
        self._unpriced: dict[str, None] = {}

    @property
    def calls_left(self) -> int:
        return int(min(self._own.most.calls - self._own.used.calls, sys.maxsize))

    @property
    def limits_cost(self) -> bool:
        return any(budget.most.cost < math.inf for budget in self.budgets)

    def warn(self, warning: str) -> None:
        self.warnings[warning] = None

    def admit(self, needed: Amount) -> Claim:
        """Let one request go out, or raise if it does not fit."""
        claim = Claim(self.budgets)
        claim.raise_to(needed)
        return claim

    def require_a_price(self, model: str, prospect: PriceProspect) -> None:
        for budget in self.budgets:
            budget.require_a_price(model, prospect)

    def allow_another_call(self) -> None:
        """Give the turn back a call that was refused for how we asked. It stays in `usage`."""
        self._own.used -= Amount(calls=1)

    def settle(self, bill: Bill, claim: Claim | None = None) -> None:
        """Replace what a request claimed while it ran by what it cost."""
        bill.add_to(self.usage)
        if bill.lacks_a_price and bill.model:  # One that `pretend_more` made up is of no one model.
            self._unpriced[bill.model] = None
        if self.usage.cost is not None:
            for model in self._unpriced:
                self.warn(f"The cost leaves out the model {model}, which has no price.")
        (claim or Claim(self.budgets)).settle(bill)

    def pretend_more(self, purpose: Purpose, calls: int) -> int:
        """Count more requests like those so far, as many as `max_calls` allows. Returns how many that is."""
        calls = min(calls, self.calls_left)
        so_far: Spend = getattr(self.usage, purpose)
        input_tokens = calls * so_far.input_tokens // so_far.calls
        output_tokens = calls * so_far.output_tokens // so_far.calls
        more = Spend(calls, input_tokens, output_tokens, estimated=True)
        more.cost = so_far.cost and so_far.cost * calls / so_far.calls
        self.settle(Bill(purpose, "", more))
        return calls
