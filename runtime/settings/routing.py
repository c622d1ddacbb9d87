"""Finds the servers to ask for a model, in order, and the key and headers for each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from turnward.protocol.conversation import Original
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Route, Settings, Target
from turnward.protocol.tenancy import OPERATOR, Grant

DEFAULT = "default"
"""In a token's `routes`, any model on the top-level server."""
VERIFIER = "verifier"
_HOP_BY_HOP = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|cookie|origin|accept(-encoding)?|transfer-encoding"
    r"|(content|proxy|x-turnward|x-forwarded)-.*"
)


@dataclass(frozen=True)
class Routing:
    """The settings, as one caller may use them."""

    settings: Settings
    client: Original | None = None
    """The proxied request, whose format and credentials a route may ask for."""
    grant: Grant = OPERATOR
    priced_model: str | None = None
    """The model that the top-level `prices` were given with, whichever the turn asks for."""

    def generator(self, model: str | None = None) -> list[Target]:
        """The servers for an answer. With no model named, the default one, or else the token's first."""
        if model:
            self.require_allowed(model)
        elif self.grant.routes and not self.allows(self.settings.model):
            model = next((name for name in self.grant.routes if name != VERIFIER), VERIFIER)
        return self._targets_for(model or self.settings.model)

    def verifier(self) -> list[Target]:
        """The servers for a judgement.

        A token that may not use the operator's verifier has its own model judge.
        """
        own = self.settings.verifier
        model = own.model or self.settings.model
        if own.base_url not in (None, self.settings.base_url):
            allowed = self.grant.may_use(VERIFIER, model)
            return self._with_fallbacks(VERIFIER, own) if allowed else self.generator()
        if not (self.allows(model) or self.grant.may_use(VERIFIER)):
            return self.generator()
        if model in self.settings.routes:
            return self._targets_for(model)
        route = self._on_the_top_level_server(own) if own.model else self._any_model(own)
        return self._with_fallbacks(DEFAULT, route)

    def allows(self, model: str | None) -> bool:
        return self.grant.may_use(*self._names_of(model))

    def require_allowed(self, model: str) -> None:
        self.grant.require_route(*self._names_of(model))

    def _names_of(self, model: str | None) -> list[str | None]:
        return [model] if model in self.settings.routes else [model, DEFAULT]

    def _targets_for(self, model: str | None) -> list[Target]:
        if model in self.settings.routes:
            return self._with_fallbacks(model, self._named(model))
        return self._with_fallbacks(DEFAULT, self._any_model(Route(model=model)))

    def _named(self, name: str) -> Route:
        """One with no URL of its own is on the top-level server."""
        route = self.settings.routes[name]
        route = replace(route, model=route.model or name)
        if route.base_url:
            return route
        return replace(self._on_the_top_level_server(route), fallbacks=route.fallbacks)

    def _on_the_top_level_server(self, own: Route) -> Route:
        """It has all that it does not set of that server's, but for another model's prices."""
        route = _overlaid(self.settings, own)
        return route if route.model == self.priced_model else replace(route, prices=own.prices)

    def _any_model(self, own: Route) -> Route:
        """For a model that the settings do not name. Prices that were given with no model are for these."""
        return self._on_the_top_level_server(own) if self.priced_model else _overlaid(self.settings, own)

    def _with_fallbacks(self, name: str, route: Route) -> list[Target]:
        return [
            self._target(name, route),
            *(self._target(other, self._named(other)) for other in route.fallbacks),
        ]

    def _target(self, name: str, route: Route) -> Target:
        if not route.base_url:
            raise TurnwardError(
                "no_model",
                "No model is configured. Set TURNWARD_BASE_URL and TURNWARD_MODEL (and "
                "TURNWARD_API_KEY if the "
                "server needs one), or pass --local to try a small model on this computer.",
            )
        if not route.model:
            raise TurnwardError("no_model", "A server is configured but no model. Set TURNWARD_MODEL.")
        if route.api_key_env and not route.api_key:
            raise TurnwardError(
                "no_model", f"The route {name} takes its key from {route.api_key_env}, which is not set."
            )
        api = route.api or "chat"
        client = self.client
        if api == "client":
            api = client.format if client else "chat"
        key = route.api_key
        headers = {name.lower(): value for name, value in route.headers.items()}
        if route.client_credentials and client and client.format == api:
            if key_in(client.headers):
                key = None
            headers = end_to_end(client.headers) | headers
        elif route.client_credentials and client:
            key = key_in(client.headers) or key
        return Target(
            name=name,
            base_url=route.base_url,
            model=route.model,
            api_key=key,
            api=api,
            dialect=route.dialect,
            opens_thinking=route.opens_thinking,
            params=route.params,
            headers=headers,
            prices=route.prices,
        )


class NoServers(Routing):
    """A dry run's routing. It needs no server and no key, though a token's `routes` still bind it."""

    def _with_fallbacks(self, name: str, route: Route) -> list[Target]:
        """Only as much of a target as gives its prices."""
        return [
            Target(name=name, base_url=route.base_url or "", model=route.model or "", prices=route.prices)
        ]


def keys_of(route: Route) -> dict[str, Any]:
    """Those of a route's keys that are set."""
    return {name: value for name in Route.__struct_fields__ if (value := getattr(route, name))}


def _overlaid(server: Route, own: Route) -> Route:
    return Route(**keys_of(server) | keys_of(own))


def end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in headers.items() if value.isascii() and not _HOP_BY_HOP.fullmatch(name)
    }


def key_in(headers: Mapping[str, str]) -> str:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    return headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else "")
