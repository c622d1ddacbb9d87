"""What a request costs: by the settings, else by what its server reports, else by a table of list prices."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from msgspec.structs import replace

from turnward.actors.turn.budget import Amount, Bill, Purpose
from turnward.protocol.formats.charges import Charges
from turnward.protocol.results import Spend
from turnward.protocol.runs import PriceSource
from turnward.protocol.settings import Settings, Target

log = logging.getLogger("turnward")

DOLLARS = "USD"
"""What servers report their costs in, and the table has its prices in."""
_SAMPLE = 1_000
_NO_CHARGES = Charges()
ListPrice = Callable[[Spend, Charges], float]


class PriceTable:
    """The list prices that ship in the package genai-prices. Nothing is looked up over the network."""

    def __init__(self) -> None:
        from genai_prices.data_snapshot import get_snapshot  # It takes 0.3 s, which no turn should wait.

        self._snapshot = get_snapshot()

    def price_of(self, base_url: str, model: str) -> ListPrice | None:
        """A server that the table does not know, such as a gateway, is taken to charge the maker's price."""
        from genai_prices.data_snapshot import DataSnapshot

        snapshot = DataSnapshot(self._snapshot.providers, False)  # Ours would keep each name that is asked.
        with suppress(LookupError):
            try:
                provider = snapshot.find_provider(None, None, base_url)
            except LookupError:
                provider = snapshot.find_provider(model.lower(), None, None)
            _, listed = snapshot.find_provider_model(model, provider, None, None)
            return partial(_at_list_price, partial(listed.calc_price, provider=provider))
        return None


def _at_list_price(calculate: Callable[..., object], spend: Spend, charges: Charges) -> float:
    from genai_prices import Usage
    from genai_prices.types import PriceCalculation

    # The table refuses parts that are more than their whole, which some servers report.
    read = min(spend.cached_tokens, spend.input_tokens)
    written = min(spend.cache_write_tokens, spend.input_tokens - read)
    usage = Usage(
        input_tokens=spend.input_tokens,
        output_tokens=spend.output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(charges.hour_cache_tokens, written),
        web_searches=charges.web_searches,
    )
    price = calculate(usage)
    assert isinstance(price, PriceCalculation)
    return float(price.total_price)


class Rate(NamedTuple):
    """What a token of one request is expected to cost."""

    input: float = 0
    output: float = 0

    def for_request(self, input_tokens: int, output_tokens: int) -> Amount:
        return Amount(
            1, input_tokens + output_tokens, input_tokens * self.input + output_tokens * self.output
        )


class _Priced(NamedTuple):
    spend: Spend
    source: PriceSource | None = None


class Pricing:
    """Makes the tariff of each model."""

    def __init__(self, settings: Settings) -> None:
        self._in_dollars = settings.currency.upper() == DOLLARS
        has_a_table = self._in_dollars and settings.price_table and find_spec("genai_prices")
        self._table = PriceTable() if has_a_table else None

    def tariff(self, target: Target) -> "Tariff":
        list_price = self._table.price_of(target.base_url, target.model) if self._table else None
        return Tariff(list_price, takes_reports=self._in_dollars)


class Tariff:
    """What one model on one server costs, with what its bills so far have shown."""

    def __init__(self, list_price: ListPrice | None, *, takes_reports: bool) -> None:
        self._list_price = list_price
        self._takes_reports = takes_reports
        self._may_report = takes_reports
        """Until a whole reply has come with no cost."""
        self._reported_per_token: float | None = None
        self._cached_share = 0.0

    def has_no_price(self, target: Target) -> bool:
        return not (target.prices or self._list_price or self._may_report)

    def rate(self, target: Target, prompt: Spend) -> Rate:
        """For a request with this prompt. It is 0 until a server that reports costs has reported one."""
        alone = replace(prompt, output_tokens=0)
        of_the_prompt = self._priced(target, alone, _NO_CHARGES).spend.cost or 0
        with_a_reply = (
            self._priced(target, replace(alone, output_tokens=_SAMPLE), _NO_CHARGES).spend.cost or 0
        )
        return Rate(of_the_prompt / max(prompt.input_tokens, 1), (with_a_reply - of_the_prompt) / _SAMPLE)

    def expected_prompt(self, tokens: int) -> Spend:
        """As much of it is taken to be cached as was of the last. At full price a run would end too soon."""
        return Spend(1, tokens, cached_tokens=int(tokens * self._cached_share))

    def bill(self, purpose: Purpose, target: Target, spend: Spend, charges: Charges = _NO_CHARGES) -> Bill:
        """The bill of a request that has ended."""
        tokens = spend.input_tokens + spend.output_tokens
        if charges.cost is not None and self._takes_reports and tokens:
            self._reported_per_token = charges.cost / tokens
        if not spend.estimated or charges.cost is not None:
            self._cached_share = min(1, spend.cached_tokens / max(spend.input_tokens, 1))
        self._may_report = self._reported_per_token is not None or (self._may_report and not charges.is_final)
        return Bill(purpose, target.model, *self._priced(target, spend, charges))

    def _priced(self, target: Target, spend: Spend, charges: Charges) -> _Priced:
        if target.prices:
            return _Priced(spend.priced(target.prices), "settings")
        if charges.cost is not None and self._takes_reports:
            return _Priced(replace(spend, cost=charges.cost), "server")
        if self._list_price:
            try:
                return _Priced(replace(spend, cost=self._list_price(spend, charges)), "table")
            except (ValueError, ArithmeticError):
                log.exception("the table of prices could not price a request")
        if self._reported_per_token is not None:  # As for a reply that was cut before its cost came.
            cost = self._reported_per_token * (spend.input_tokens + spend.output_tokens)
            return _Priced(replace(spend, cost=cost, estimated=True), "server")
        return _Priced(spend)
