"""What a request costs: by the settings, else by what its server reports, else by a table of list prices."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import trio
from msgspec.structs import replace

from turnward.actors.turn.budget import (
    MOST_AWAITING_A_PRICE,
    Amount,
    Bill,
    CostReport,
    PriceProspect,
    Purpose,
    weight_of,
)
from turnward.protocol.formats.charges import Charges
from turnward.protocol.formats.chat.dialects import DIALECTS, dialect_of
from turnward.protocol.results import Spend
from turnward.protocol.runs import PriceSource
from turnward.protocol.settings import Settings, Target

log = logging.getLogger("turnward")

DOLLARS = "USD"
"""What servers report their costs in, and the table has its prices in."""
UNPRICED_SECONDS = 600.0
"""How long a server that has reported no cost is taken to report none."""
_SAMPLE = 1_000
_TRIES_AT_A_CACHE = 2
_NO_CHARGES = Charges()


class _Listed(Protocol):
    def cost_of(self, spend: Spend, charges: Charges) -> float: ...


class Rate(NamedTuple):
    """What a token of one request is expected to cost."""

    input: float = 0
    output: float = 0

    def for_request(self, input_tokens: int, output_tokens: int) -> Amount:
        cost = input_tokens * self.input + output_tokens * self.output
        return Amount(1, input_tokens + output_tokens, cost)


class _Priced(NamedTuple):
    spend: Spend
    source: PriceSource | None = None


@dataclass
class _SharedReport:
    """The latest report to any caller. It is only for one who has had none."""

    report: CostReport | None = None
    is_unlikely: bool = False
    """The operator gives prices for other models on its server, which therefore seems to report none."""


class Pricing:
    """Makes the tariff of each model. It loads the table at once, so that no turn waits for that."""

    def __init__(self, settings: Settings) -> None:
        self._has_a_warning_to_give = settings.prices is not None
        """Whether the operator has yet to be told that `prices` are for one model."""
        self._in_dollars = settings.currency.upper() == DOLLARS
        routes = [settings, settings.verifier, *settings.routes.values()]
        self._priced_by_hand = {route.base_url or settings.base_url for route in routes if route.prices}
        """Servers for some of whose models the operator has given prices."""
        has_a_table = self._in_dollars and settings.price_table and find_spec("genai_prices")
        self._table = import_module(f"{__package__}.price_table") if has_a_table else None

    def tariff_maker(self, target: Target) -> Callable[[], "Tariff"]:
        """Look a model up once, for all its callers."""
        if self._has_a_warning_to_give and target.name == "default" and not target.prices:
            self._has_a_warning_to_give = False
            log.warning("`prices` are for `model` alone, and do not apply to the other models that are asked")
        listed = self._table.list_price_of(target.base_url, target.model) if self._table else None
        is_priced_by_hand = target.base_url in self._priced_by_hand
        shared = _SharedReport(
            is_unlikely=is_priced_by_hand and dialect_of(target) is not DIALECTS["openrouter"]
        )
        return partial(Tariff, listed, shared, takes_reports=self._in_dollars)


class Tariff:
    """What one model on one server costs, with what one caller's bills so far have shown."""

    def __init__(self, listed: _Listed | None, shared: _SharedReport, *, takes_reports: bool) -> None:
        self._listed = listed
        self._shared = shared
        self._takes_reports = takes_reports
        self._reports_none_until = -math.inf if takes_reports else math.inf
        self._own_report: CostReport | None = None
        self._replies_with_no_report = 0
        self._longest_prompt = 0
        self._prompts = 0
        self._has_cached = False

    @property
    def _report(self) -> CostReport | None:
        return self._own_report or self._shared.report

    def prospect(self, target: Target) -> PriceProspect:
        if target.prices or self._listed or self._report:
            return "known"
        if trio.current_time() < self._reports_none_until:
            return "none"
        return "unlikely" if self._shared.is_unlikely else "possible"

    def rate(self, target: Target, prompt: Spend, charges: Charges = _NO_CHARGES) -> Rate:
        """For a request with this prompt. It is 0 until a server that reports costs has reported one."""

        def cost_with(output_tokens: int) -> float:
            return self._priced(target, replace(prompt, output_tokens=output_tokens), charges).spend.cost or 0

        of_the_prompt = cost_with(0)
        of_a_token = (cost_with(_SAMPLE) - of_the_prompt) / _SAMPLE
        return Rate(of_the_prompt / max(prompt.input_tokens, 1), of_a_token)

    def expected_prompt(self, tokens: int) -> Spend:
        """An agent's prompt begins with its last, which is cached. At full price a run would end too soon."""
        may_cache = self._has_cached or self._prompts < _TRIES_AT_A_CACHE
        return Spend(1, tokens, cached_tokens=min(tokens, self._longest_prompt) if may_cache else 0)

    def bill(self, purpose: Purpose, target: Target, spend: Spend, charges: Charges = _NO_CHARGES) -> Bill:
        """The bill of a request that has ended."""
        if charges.cost is not None and self._takes_reports and weight_of(spend):
            self._note_a_report(charges.cost, weight_of(spend))
        else:
            self._note_no_report(spend, charges)
        if not spend.estimated:
            self._note_the_prompt(spend)
        priced = self._priced(target, spend, charges)
        price_may_come = not priced.source and self.prospect(target) != "none"
        return Bill(purpose, target.model, priced.spend, priced.source, price_may_come)

    def _note_a_report(self, cost: float, weight: float) -> None:
        self._own_report = CostReport.of(cost, weight)
        self._shared.report = CostReport(cost / weight)

    def _note_no_report(self, spend: Spend, charges: Charges) -> None:
        """A reply that is cut proves nothing, but a caller who cuts them all would otherwise never pay."""
        if spend.output_tokens and not charges.broke_off:  # An outage must not count against the caller.
            self._replies_with_no_report += 1
        if charges.is_final or self._replies_with_no_report > MOST_AWAITING_A_PRICE:
            self._reports_none_until = max(self._reports_none_until, trio.current_time() + UNPRICED_SECONDS)

    def _note_the_prompt(self, spend: Spend) -> None:
        self._longest_prompt = max(self._longest_prompt, spend.input_tokens)  # The last may be a side job's.
        self._prompts += 1
        self._has_cached = self._has_cached or spend.cached_tokens > 0

    def _priced(self, target: Target, spend: Spend, charges: Charges) -> _Priced:
        if target.prices:
            return _Priced(spend.priced(target.prices), "settings")
        if charges.cost is not None and self._takes_reports:
            return _Priced(replace(spend, cost=charges.cost), "server")
        if self._listed:
            try:
                return _Priced(replace(spend, cost=self._listed.cost_of(spend, charges)), "table")
            except (ValueError, ArithmeticError):
                log.exception("the table of prices could not price a request")
        if self._report:  # As for a reply that was cut before its cost came.
            cost = self._report.estimate(weight_of(spend))
            return _Priced(replace(spend, cost=cost, estimated=True), "server")
        return _Priced(spend)
