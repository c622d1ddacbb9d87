"""The list prices that ship in the package genai-prices. Nothing is looked up over the network.

Importing this takes 0.3 s, and needs the extra `prices`.
"""

import re
from dataclasses import dataclass

from genai_prices import Usage
from genai_prices.data_snapshot import DataSnapshot, get_snapshot
from genai_prices.types import ModelInfo, Provider

from turnward.protocol.codec import drop_none
from turnward.protocol.formats.charges import Charges
from turnward.protocol.results import Spend

_PROVIDERS = get_snapshot().providers
_VERSION = re.compile(r"(?:[-@]\d{8}|-\d{4}-\d\d-\d\d|-\d{4}|-00\d|-latest|-v\d(?::\d)?|\[1m\])*\Z")
_LAST_PART = re.compile(r"[-:.@][^-:.@]*\Z")


@dataclass(frozen=True)
class ListPrice:
    """One model's entry."""

    provider: Provider
    model: ModelInfo

    def cost_of(self, spend: Spend, charges: Charges) -> float:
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
        tier = drop_none(service_tier=charges.service_tier, speed=charges.speed)
        return float(self.model.calc_price(usage, self.provider, price_context=tier).total_price)


def list_price_of(base_url: str, model: str) -> ListPrice | None:
    """A server that the table does not know, such as a gateway, is taken to charge the maker's price."""
    snapshot = DataSnapshot(_PROVIDERS, False)  # A lasting one would keep each name that it is asked for.
    name = model.lower()[:200]
    try:
        try:
            provider = snapshot.find_provider(None, None, base_url)
        except LookupError:
            provider = snapshot.find_provider(name, None, None)
        _, listed = snapshot.find_provider_model(name, provider, None, None)
    except LookupError:
        return None
    return None if _only_begins_like(listed, name) else ListPrice(provider, listed)


def _only_begins_like(listed: ModelInfo, name: str) -> bool:
    """Many entries take any name that begins with theirs, such as a newer or a local model's."""
    takes_any_ending = listed.is_match(f"{name}-unknown")
    undated = _VERSION.sub("", name, count=1)
    return takes_any_ending and undated != listed.id and listed.is_match(_LAST_PART.sub("", undated))
