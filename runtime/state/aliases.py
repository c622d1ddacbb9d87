"""The ids of stored responses that a client knows under another id than their server does.

A stream of Responses keeps the id that it opened with, even if the reply then comes from a retry or from the
best of several requests. Only the operator may name stored responses, so these are not by tenant.
"""

from contextlib import suppress

from turnward.protocol.formats import MAX_ID_CHARS
from turnward.runtime.state import StoreError, StoreHealth
from turnward.runtime.state.vault import Vault, update

KEPT_SECONDS = 30 * 86_400
"""As long as OpenAI keeps a response."""
MOST_IN_MEMORY = 100_000


class Aliases:
    """A failed store shows in health and costs only the alias, so that it fails no request that has none."""

    def __init__(self, vault: Vault, health: StoreHealth) -> None:
        self._vault = vault
        self._health = health

    async def note(self, given: str, real: str) -> None:
        if max(len(given), len(real)) <= MAX_ID_CHARS:
            with suppress(StoreError), self._health.watching():
                await update(self._vault, given, lambda old: real.encode(), KEPT_SECONDS)

    async def real(self, given: str) -> str:
        found = None
        with suppress(StoreError), self._health.watching():
            found = await self._vault.get(given[:MAX_ID_CHARS])
        return found.decode() if found else given
