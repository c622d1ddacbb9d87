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
_HIDDEN = "[key]"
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
        for secret in self._longest_first():
            text = text.replace(secret, _HIDDEN)
        return text

    def redacted_hit(self, hit: HitRecord) -> HitRecord:
        """The guard shows a stretch of the text, which may begin or end inside a key.

        A tenant reads its own hits. If parts of keys were hidden there, it could guess one letter by letter.
        """
        unit = self.redacted(hit.unit)
        summary = self.redacted(hit.summary)
        if hit.tenant is None:
            for secret in self._longest_first():
                unit = _without_parts_of(secret, unit)
                summary = _without_parts_of(secret, summary)
        return replace(hit, unit=unit, summary=summary)

    def _longest_first(self) -> list[str]:
        secrets = {*self._secrets, *self._seen}
        secrets |= {DIGITS.sub("#", secret) for secret in secrets}  # As the guard shows a numbered line.
        return sorted((secret for secret in secrets if len(secret) >= _SHORTEST), key=len, reverse=True)


def _without_parts_of(secret: str, text: str) -> str:
    """Hide its end where the text begins, and its beginning where the text ends or is shortened."""
    if len(text) >= _SHORTEST and text in secret:  # A long key may hold all of it.
        return _HIDDEN
    if secret[:_SHORTEST] not in text and secret[-_SHORTEST:] not in text:
        return text
    for length in range(min(len(secret), len(text)), _SHORTEST - 1, -1):
        beginning = secret[:length]
        end = secret[-length:]
        if text.startswith(end):
            text = _HIDDEN + text.removeprefix(end)
        if text.endswith(beginning):
            text = text.removesuffix(beginning) + _HIDDEN
        text = text.replace(f"{beginning}...", f"{_HIDDEN}...")
    return text
