"""StreamGuard: the guard's settings, which sessions are watched, and their live readings."""

from collections.abc import Callable
from itertools import chain, islice

from msgspec.structs import replace

from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.protocol.calls import Arm, ListSessions, Monitor, Report
from turnward.protocol.chat import Stream
from turnward.protocol.codec import patched
from turnward.protocol.records import Notice, Reading, SessionState
from turnward.protocol.settings import GuardSettings, Settings

Accepts = Arm | Report | Monitor | ListSessions


class StreamGuard:
    """It never sees a delta. A mailbox on that path would let text out after a hit."""

    def __init__(
        self, settings: Callable[[], Settings], ledger: Ledger, announce: Callable[[Notice], None]
    ) -> None:
        self._settings, self._ledger, self._announce = settings, ledger, announce
        self._readings: dict[str, dict[Stream, Reading]] = {}

    async def handle(self, message: Accepts, turn: Turn | None) -> object:
        match message:
            case Arm(session, overrides):
                self._touch(session)
                return self._arm(session, overrides)
            case Report(session, readings):
                self._touch(session).update(readings)
                self._announce(Notice("reading", session))
            case Monitor(session, watched):
                self._ledger.put("monitor", session, watched)
                chosen = self._ledger.rows("monitor")
                if len(chosen) > self._settings().limits.sessions:
                    self._ledger.delete("monitor", next(iter(chosen)))
            case ListSessions(most, also):
                known = chain(reversed(self._readings), self._ledger.rows("monitor"))
                names = dict.fromkeys([*islice(known, most), *also])
                return [SessionState(n, self._watched(n), self._readings.get(n, {})) for n in names]
        return None

    def _watched(self, session: str) -> bool:
        return bool(self._ledger.rows("monitor").get(session, self._settings().guard.scope_default == "all"))

    def _arm(self, session: str, overrides: dict[str, object]) -> GuardSettings:
        settings = self._settings().guard
        return patched(settings if self._watched(session) else replace(settings, enabled=False), overrides)

    def _touch(self, session: str) -> dict[Stream, Reading]:
        readings = self._readings[session] = self._readings.pop(session, {})
        if len(self._readings) > self._settings().limits.sessions:
            del self._readings[next(iter(self._readings))]
        return readings
