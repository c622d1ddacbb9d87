"""Which values are secret, so that they reach no command that we run and no record that we keep."""

import os
import re
from collections.abc import Mapping

from cachetools import LRUCache
from msgspec.structs import replace

from turnward.actors.guard.rules.lines import DIGITS
from turnward.protocol.records import HitRecord
from turnward.protocol.settings import Route, Settings, secrets_in

MAX_SEEN = 1_000
"""Of the keys that requests have shown, those that were longest unused go."""
_NAMES_A_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|WEBHOOK", re.IGNORECASE)
_SHORTEST = 8
"""A shorter value, such as that of MAX_TOKENS, is no key, and would be found everywhere."""


def keys_of_route(route: Route) -> set[str]:
    return set(filter(None, [route.api_key, *secrets_in(route.headers)]))


def our_secrets(settings: Settings, *more: Route) -> set[str]:
    secrets = set(filter(None, [settings.token, settings.broker_url]))
    for route in [settings, settings.verifier, *settings.routes.values(), *more]:
        secrets |= keys_of_route(route)
    return secrets


def without_ours(environment: Mapping[str, str], settings: Settings, *more: Route) -> dict[str, str]:
    """The variables that are neither turnward's, nor hold one of its secrets."""
    secrets = our_secrets(settings, *more)
    return {
        name: value
        for name, value in environment.items()
        if value.strip() not in secrets and not name.upper().startswith("TURNWARD_")
    }


def is_a_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST and bool(_NAMES_A_SECRET.search(name))


def secrets_among(variables: Mapping[str, str]) -> set[str]:
    """The values of the variables that are named like a key."""
    return {value.strip() for name, value in variables.items() if is_a_secret(name, value)}


class KnownSecrets:
    """The keys that this process knows of: ours, those in its variables, and those that it is told of."""

    def __init__(self, settings: Settings) -> None:
        self._secrets = our_secrets(settings) | secrets_among(os.environ)
        self._seen: LRUCache[str, None] = LRUCache(MAX_SEEN)

    def note_variables(self, variables: Mapping[str, str]) -> None:
        self._secrets |= secrets_among(variables)

    def note_headers(self, headers: Mapping[str, str]) -> None:
        self._seen.update(dict.fromkeys(secrets_in(headers)))

    def redacted(self, text: str) -> str:
        secrets = {*self._secrets, *self._seen}
        secrets |= {DIGITS.sub("#", secret) for secret in secrets}  # As the guard shows a numbered line.
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST:
                text = text.replace(secret, "[key]")
        return text

    def redacted_hit(self, hit: HitRecord) -> HitRecord:
        return replace(hit, unit=self.redacted(hit.unit), summary=self.redacted(hit.summary))
