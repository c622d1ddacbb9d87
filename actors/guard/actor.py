"""StreamGuard: the guard's settings, which sessions are watched, and their live readings."""

import logging
from collections.abc import Callable
from itertools import chain, islice
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from msgspec import UNSET
from msgspec.structs import replace

from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.protocol.actor_messages import Arm, ListSessions, Monitor, Reconsider, Report
from turnward.protocol.codec import patched
from turnward.protocol.conversation import Stream
from turnward.protocol.draft import Draft
from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import Notice, Reading, SessionState
from turnward.protocol.settings import GuardSettings, Patch, Settings
from turnward.protocol.tenancy import SessionKey

log = logging.getLogger("turnward")

Accepts = Arm | Reconsider | Report | Monitor | ListSessions


Armed = WeakKeyDictionary[Draft, tuple[SessionKey, Patch]]
"""For each draft that is still held, its session and its turn's own guard options."""


class StreamGuard:
    """It never sees a delta, since a mailbox on that path would let text out after a hit."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        ledger: Ledger,
        armed: Armed,
        announce: Callable[[Notice], None],
    ) -> None:
        """The ledger and `armed` outlive a restart."""
        self._settings = settings
        self._ledger = ledger
        self._armed = armed
        self._announce = announce
        self._readings: LRUCache[SessionKey, dict[Stream, Reading]] = LRUCache(settings().limits.sessions)

    async def handle(self, message: Accepts, turn: Turn | None) -> object:
        match message:
            case Arm(session, overrides, draft):
                self._readings.pop(session, None)  # They were of an earlier reply.
                self._note(session, {})
                draft.value.guard = self._settings_of(session, overrides)
                self._armed[draft.value] = (session, overrides)
            case Reconsider():
                self._rearm()
            case Report(session, readings):
                self._note(session, readings)
                self._announce(Notice("reading", session.name, tenant=session.tenant))
            case Monitor(session, watched):
                self._choose(session, watched)
                self._rearm()
            case ListSessions(most, also):
                chosen = map(SessionKey.from_stored, self._ledger.rows("monitor"))
                known = chain(reversed(list(self._readings)), chosen)
                return [self._state_of(session) for session in dict.fromkeys([*islice(known, most), *also])]
        return None

    def _state_of(self, session: SessionKey) -> SessionState:
        readings = self._readings.get(session, {})
        return SessionState(session.name, self._watched(session), readings, tenant=session.tenant or UNSET)

    def _watched(self, session: SessionKey) -> bool:
        by_default = self._settings().guard.scope_default == "all"
        return bool(self._ledger.rows("monitor").get(session.stored, by_default))

    def _settings_of(self, session: SessionKey, overrides: Patch) -> GuardSettings:
        general = self._settings().guard
        return patched(general if self._watched(session) else replace(general, enabled=False), overrides)

    def _rearm(self) -> None:
        for draft, (session, overrides) in self._armed.items():
            try:
                draft.guard = self._settings_of(session, overrides)
            except TurnwardError:
                log.warning("a running stream keeps its guard: the change conflicts with its own options")

    def _choose(self, session: SessionKey, watched: bool) -> None:
        self._ledger.put("monitor", session.stored, watched)
        chosen = self._ledger.rows("monitor")
        if len(chosen) > self._settings().limits.sessions:
            self._ledger.delete("monitor", next(iter(chosen)))

    def _note(self, session: SessionKey, readings: dict[Stream, Reading]) -> None:
        self._readings[session] = self._readings.pop(session, {}) | readings  # Popped, to list it last.
