"""StreamGuard: the guard's settings, which sessions are watched, and their live readings."""

from collections.abc import Callable
from itertools import chain, islice

from turnward.actors.guard.policy import Policy
from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.protocol.calls import Arm, ListSessions, Monitor, Report
from turnward.protocol.chat import Stream
from turnward.protocol.codec import patched
from turnward.protocol.records import Notice, Reading, SessionState
from turnward.protocol.settings import Settings

Accepts = Arm | Report | Monitor | ListSessions


class StreamGuard:
    """It never sees a delta. A mailbox on that path would let text out after a hit."""

    def __init__(
        self, settings: Callable[[], Settings], ledger: Ledger, announce: Callable[[Notice], None]
    ) -> None:
        self._settings, self._ledger, self._announce = settings, ledger, announce
        self._policy = Policy(settings, ledger)
        self._readings: dict[str, dict[Stream, Reading]] = {}

    async def handle(self, message: Accepts, turn: Turn | None) -> object:
        match message:
            case Arm(session, overrides):
                self._touch(session)
                return patched(self._policy.settings_of(session), overrides)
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
                return [SessionState(n, self._policy.watched(n), self._readings.get(n, {})) for n in names]
        return None

    def _touch(self, session: str) -> dict[Stream, Reading]:
        readings = self._readings[session] = self._readings.pop(session, {})
        if len(self._readings) > self._settings().limits.sessions:
            del self._readings[next(iter(self._readings))]
        return readings
