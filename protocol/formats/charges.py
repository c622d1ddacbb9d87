"""What a reply's `usage` says of its price, in whichever format."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from turnward.protocol import codec
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.settings import Target


class Charges(NamedTuple):
    """What a server says of a reply's price, beside its tokens."""

    cost: float | None = None
    """In dollars, as OpenRouter reports it."""
    hour_cache_tokens: int = 0
    """Those of the cache's writes that are kept for an hour, which costs more."""
    web_searches: int = 0
    service_tier: str | None = None
    speed: str | None = None
    is_final: bool = False
    """The reply was read to its end, so no cost is still to come."""
    broke_off: bool = False
    """The server failed in the middle of its reply."""


_Count = Annotated[int, Meta(ge=0, le=2**40)]
_Dollars = Annotated[float, Meta(ge=0, le=1e9)]


class _CostDetails(Struct):
    upstream_inference_cost: _Dollars | None = None


class _CacheWrites(Struct):
    ephemeral_1h_input_tokens: _Count | None = None


class _ServerTools(Struct):
    web_search_requests: _Count | None = None


class _ChargesInUsage(Struct):
    cost: _Dollars | None = None
    is_byok: bool | None = None
    """The user's own key paid the model's maker, and `cost` is only the router's fee."""
    cost_details: _CostDetails | None = None
    cache_creation: _CacheWrites | None = None
    server_tool_use: _ServerTools | None = None
    speed: str | None = None


def charges_in(usage: object, service_tier: object = None) -> Charges:
    """From a `usage` of any format. One that says these things in another shape has said none of them."""
    try:
        told = msgspec.convert(usage, _ChargesInUsage)
    except msgspec.ValidationError:
        return Charges()
    cost = told.cost
    if cost is not None and told.is_byok and told.cost_details:
        cost += told.cost_details.upstream_inference_cost or 0
    hour_cache_tokens = (told.cache_creation or _CacheWrites()).ephemeral_1h_input_tokens or 0
    web_searches = (told.server_tool_use or _ServerTools()).web_search_requests or 0
    return Charges(cost, hour_cache_tokens, web_searches, _word(service_tier), told.speed)


def charges_asked_for(request: ModelRequest, target: Target) -> Charges:
    """The tier that a request asks for, which stands until its server says which it gave."""
    original = request.original

    def asked(name: str) -> str | None:
        if original and original.format == target.api and name in original.fields:
            return _word(codec.decode(original.fields[name], Any))
        return _word(request.params.get(name) or target.params.get(name))

    return Charges(service_tier=asked("service_tier"), speed=asked("speed"))


def _word(value: object) -> str | None:
    return value if isinstance(value, str) else None
