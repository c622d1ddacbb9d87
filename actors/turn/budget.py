"""Budgets: the one way in which a turn, a run and a tenant are held to what they may spend.

A request claims its estimate from every budget that it is under before it is sent, and more as its reply
comes. When it ends, the claim is replaced by its bill.
"""

import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.results import Spend, Usage
from turnward.protocol.runs import PriceSource

Purpose = Literal["generator", "verifier"]
Measure = Literal["calls", "tokens", "cost"]
PriceProspect = Literal["known", "possible", "unlikely", "none"]
"""Whether a model has a price, or its server may yet report what a request has cost."""
MEASURES: tuple[Measure, ...] = ("calls", "tokens", "cost")
MOST_AWAITING_A_PRICE = 3
"""Replies that were cut before their server could report a cost. One more, and the model has no price."""
_FAR_LARGER = 10
"""A reported cost may be mostly a flat fee, so it says little of a request of this many times the size."""
_DEAREST = 30e-6
"""Dollars for a unit of `weight_of`, which few models pass. It bounds an estimate that has little ground."""
_ROUNDING = 1e-12
"""Ten costs of 0.1 fit a limit of 1."""


@dataclass(frozen=True, slots=True)
class Amount:
    """Requests, tokens and money: a limit, what has been used of it, or what one request needs."""

    calls: float = 0
    tokens: float = 0
    cost: float = 0

    @classmethod
    def of(cls, spend: Spend) -> "Amount":
        return cls(spend.calls, spend.input_tokens + spend.output_tokens, spend.cost or 0)

    @classmethod
    def at_most(cls, calls: float | None, tokens: float | None, cost: float | None) -> "Amount":
        """None is no limit."""
        return cls(*(math.inf if most is None else most for most in (calls, tokens, cost)))

    def __getitem__(self, measure: Measure) -> float:
        value: float = getattr(self, measure)
        return value

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.calls + other.calls, self.tokens + other.tokens, self.cost + other.cost)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.calls - other.calls, self.tokens - other.tokens, self.cost - other.cost)


NOTHING = Amount()


class Bill(NamedTuple):
    """What one request spent, on which model, and where the price came from."""

    purpose: Purpose
    model: str
    spend: Spend
    source: PriceSource | None = None
    price_may_come: bool = False
    """It has no price, but it was cut before its server could have reported one."""

    def add_to(self, usage: Usage) -> None:
        usage.add(self.spend)
        getattr(usage, self.purpose).add(self.spend)

    @property
    def lacks_a_price(self) -> bool:
        return self.spend.cost is None and bool(self.spend.input_tokens or self.spend.output_tokens)


def weight_of(spend: Spend) -> float:
    """Its tokens, by what each kind usually costs. It lets one reported cost give an estimate of another."""
    cached = min(spend.cached_tokens, spend.input_tokens)
    return spend.input_tokens - cached + cached / 10 + 5 * spend.output_tokens


class CostReport(NamedTuple):
    """What a server has charged for each unit of a request's `weight_of`."""

    rate: float
    holds_up_to: float = 0
    """The weight beyond which it is believed only as far as `_DEAREST`."""

    @classmethod
    def of(cls, cost: float, weight: float) -> "CostReport":
        return cls(cost / weight, holds_up_to=_FAR_LARGER * weight)

    def estimate(self, weight: float) -> float:
        near = min(weight, self.holds_up_to)
        return near * self.rate + (weight - near) * min(self.rate, _DEAREST)


def no_price(model: str) -> Failure:
    """Why a model cannot be used under a limit on cost, and how to mend that."""
    route = shlex.quote(f"routes.{model[:200]}.prices")
    message = (
        f"The model {model[:200]} has no price, so a limit on cost cannot be kept. Give the price of a "
        f"million tokens, as in --set {route}.input=3 --set {route}.output=15, or 0 if it is free. Add "
        "`prices.cached` if its cache is cheaper. The extra `prices` has the list prices of hosted models."
    )
    return Failure("no_price", message)


class Budget(ABC):
    """A limit, and what has been used of it. Requests in flight count by their claims."""

    def __init__(self, most: Amount, used: Amount = NOTHING) -> None:
        self.most = most
        self.used = used

    @property
    def is_limited(self) -> bool:
        return any(self.most[measure] < math.inf for measure in MEASURES)

    @abstractmethod
    def refusal(self, measure: Measure) -> Failure:
        """What to say when this limit is reached."""

    def refuse(self, failure: Failure) -> TurnwardError:
        """The error for a request that may not go on."""
        return TurnwardError.of(failure)

    def passed_by(self, more: Amount) -> Measure | None:
        """The first limit that so much more would pass."""
        for measure in MEASURES:
            if self.used[measure] + more[measure] > self.most[measure] * (1 + _ROUNDING):
                return measure
        return None

    def require_room(self, more: Amount) -> None:
        if measure := self.passed_by(more):
            raise self.refuse(self.refusal(measure))

    def left(self, measure: Measure) -> float:
        return self.most[measure] - self.used[measure]

    def add(self, more: Amount) -> None:
        self.used += more

    def settle(self, claimed: Amount, bill: Bill) -> None:
        self.add(Amount.of(bill.spend) - claimed)

    async def prepare_for(self, more: Amount) -> None:  # noqa: B027 - Few budgets have anything to do.
        """Before a claim, a budget that other processes share catches up with them."""

    def require_a_price(self, model: str, prospect: PriceProspect) -> None:
        """A model with no price is never counted as free. One whose server may report a cost is tried."""
        if prospect == "none" and self.most.cost < math.inf:
            raise self.refuse(no_price(model))


class TurnBudget(Budget):
    """A turn's own `max_calls` and `max_tokens`."""

    _SMALL = 4_096
    _MEANT_OUTPUT = (
        " That is the whole turn's budget, prompts included. To limit a reply, use max_output_tokens."
    )

    def refusal(self, measure: Measure) -> Failure:
        message = f"The turn reached max_{measure} ({self.most[measure]:.0f})."
        if measure == "tokens" and self.used.calls <= 1 and self.most.tokens <= self._SMALL:
            message += self._MEANT_OUTPUT
        return Failure("over_budget", message)


class UsageCounter(Budget):
    """It limits nothing, and only adds up what a part of some work has spent."""

    def __init__(self, usage: Usage) -> None:
        super().__init__(Amount.at_most(None, None, None))
        self._usage = usage

    def refusal(self, measure: Measure) -> Failure:
        raise AssertionError("it has no limit")

    def settle(self, claimed: Amount, bill: Bill) -> None:
        super().settle(claimed, bill)
        bill.add_to(self._usage)


class Claim:
    """What one request holds of the budgets that it is under, until it has its bill."""

    def __init__(self, budgets: Sequence[Budget]) -> None:
        self._budgets = budgets
        self._held = NOTHING

    async def grow_to(self, needed: Amount) -> None:
        """`raise_to`, with what other processes have spent taken into account. It seldom has to wait."""
        more = self._beyond_what_is_held(needed)
        for budget in self._budgets:
            await budget.prepare_for(more)
        self.raise_to(needed)

    def raise_to(self, needed: Amount) -> None:
        """Hold at least this much, or raise if some budget has no room for it."""
        more = self._beyond_what_is_held(needed)
        if more == NOTHING:
            return
        for budget in self._budgets:
            budget.require_room(more)
        self._hold(more)

    def set_aside(self, tokens: int) -> None:
        """Hold more tokens, as far as the budgets go."""
        room = (budget.left("tokens") for budget in self._budgets)
        self._hold(Amount(tokens=max(0, min([tokens, *room]))))

    def settle(self, bill: Bill) -> None:
        for budget in self._budgets:
            budget.settle(self._held, bill)

    def _beyond_what_is_held(self, needed: Amount) -> Amount:
        return Amount(*(max(needed[measure] - self._held[measure], 0) for measure in MEASURES))

    def _hold(self, more: Amount) -> None:
        self._held += more
        for budget in self._budgets:
            budget.add(more)
