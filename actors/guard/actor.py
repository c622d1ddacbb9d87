"""StreamGuard: the guard's settings, watched sessions, their readings and steps. And what a hit does."""

import logging
import time
import uuid
from collections.abc import Callable
from itertools import chain, islice
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from msgspec import UNSET
from msgspec.structs import replace

from turnward.actors.guard.steps.memory import Memory
from turnward.actors.guard.steps.stuck import finding_in, times_found_before
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import (
    Arm,
    Follow,
    Forget,
    ListSessions,
    Monitor,
    Reconsider,
    Record,
    Replied,
    Report,
    StepsSoFar,
)
from turnward.protocol.codec import patched
from turnward.protocol.conversation import ModelRequest, Stream
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.records import Finding, HitRecord, Notice, Reading, SessionState
from turnward.protocol.settings import GuardSettings, Patch, Settings
from turnward.protocol.tenancy import SessionKey

log = logging.getLogger("turnward")


def raise_hit(
    turn: ModelTurn,
    draft: Draft,
    alarm: Ref[None],
    guard: GuardSettings,
    stream: Stream,
    finding: Finding,
    *,
    retry: bool = False,
) -> None:
    """Stop the turn, then tell its owner, then Alarm. It returns only if it reports, or will `retry`."""
    context = turn.context
    cancelled = guard.action != "report"
    # Inside a tool, the number of a candidate is the tool's own, and would name another of the turn's.
    candidate = None if context.tool else draft.candidate
    shared = {
        "stream": stream,
        "candidate": candidate,
        "alarm": guard.alarm,
        "cancelled": cancelled,
        **finding._asdict(),
    }
    hit = Hit(step=draft.step, tool=context.tool, **shared)
    if cancelled and not retry:
        draft.hit = hit
        turn.stop(Stop("guarded"))
    turn.sink.put(hit)
    hit_id = uuid.uuid4().hex
    with turn.timeline.during("hit", hit.rule) as mark:
        mark.span.facts |= {"stream": stream, "offset": hit.offset, "cut": cancelled, "retry": retry}
        mark.span.facts["id"] = hit_id
    record = HitRecord(
        id=hit_id,
        time=time.time(),
        tenant=context.session.tenant,
        session=context.session.name,
        turn=context.turn,
        retried=retry,
        run=context.run,
        turn_id=context.turn_id,
        tool=context.tool,
        **shared,
    )
    turn.hits.append(record)
    if not alarm.tell(Record(record)):
        log.error("a hit was not recorded", extra={"turn": context.turn, "rule": hit.rule})
    if cancelled and not retry:
        raise TurnwardError("guarded", f"The {stream} began to loop ({hit.rule}).")


Accepts = Arm | Follow | Replied | Reconsider | Report | Monitor | Forget | ListSessions


Armed = WeakKeyDictionary[Draft, tuple[SessionKey, Patch]]
"""For each draft that is still held, its session and its turn's own guard options."""


class StreamGuard:
    """It never sees a delta, since a mailbox on that path would let text out after a hit."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        ledger: Ledger,
        armed: Armed,
        memory: Memory,
        announce: Callable[[Notice], None],
    ) -> None:
        """The ledger, `armed` and the memory outlive a restart."""
        self._settings = settings
        self._ledger = ledger
        self._armed = armed
        self._memory = memory
        self._announce = announce
        self._readings: LRUCache[SessionKey, dict[Stream, Reading]] = LRUCache(settings().limits.sessions)

    async def handle(self, message: Accepts, turn: Turn | None) -> object:
        match message:
            case Arm(session, overrides, draft):
                self._arm(session, overrides, draft.value)
            case Follow(session, overrides, request, draft):
                self._arm(session, overrides, draft.value)
                return self._follow(session, request.value, draft.value)
            case Replied(request, draft):
                self._memory.note_reply(request.value, draft.value)
            case Reconsider():
                self._rearm()
            case Report(session, readings):
                self._note(session, readings)
                self._announce(Notice("reading", session.name, tenant=session.tenant))
            case Monitor(session, watched):
                self._choose(session, watched)
                self._rearm()
            case Forget(tenant):
                self._forget(tenant)
            case ListSessions(most, also):
                chosen = map(SessionKey.from_stored, self._ledger.rows("monitor"))
                known = chain(reversed(list(self._readings)), chosen)
                return [self._state_of(session) for session in dict.fromkeys([*islice(known, most), *also])]
        return None

    def _arm(self, session: SessionKey, overrides: Patch, draft: Draft) -> None:
        self._readings.pop(session, None)  # They were of an earlier reply.
        self._note(session, {})
        draft.guard = self._settings_of(session, overrides)
        self._armed[draft] = (session, overrides)

    def _follow(self, session: SessionKey, request: ModelRequest, draft: Draft) -> StepsSoFar:
        if not draft.guard.enabled:
            return StepsSoFar()
        trail = self._memory.follow(session, request, draft)
        if not (loop := finding_in(trail, request, draft.guard)):
            return StepsSoFar(trail.requested.things)
        return StepsSoFar(trail.requested.things, loop, times_found_before(trail, draft.guard))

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

    def _forget(self, tenant: str) -> None:
        self._memory.forget(tenant)
        for session in [session for session in self._readings if session.tenant == tenant]:
            del self._readings[session]
        for stored in list(self._ledger.rows("monitor")):
            if SessionKey.from_stored(stored).tenant == tenant:
                self._ledger.delete("monitor", stored)

    def _note(self, session: SessionKey, readings: dict[Stream, Reading]) -> None:
        self._readings[session] = self._readings.pop(session, {}) | readings  # Popped, to list it last.
