"""Which guard settings apply to a session now."""

from collections.abc import Callable

from msgspec.structs import replace

from turnward.actors.ledger import Ledger
from turnward.protocol.settings import GuardSettings, Settings


class Policy:
    """Reading it never waits, so a running stream can follow a pause or a changed setting."""

    def __init__(self, settings: Callable[[], Settings], ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger

    def watched(self, session: str) -> bool:
        return bool(self._ledger.rows("monitor").get(session, self._settings().guard.scope_default == "all"))

    def settings_of(self, session: str) -> GuardSettings:
        """Before a turn's own overrides."""
        guard = self._settings().guard
        return guard if self.watched(session) else replace(guard, enabled=False)
