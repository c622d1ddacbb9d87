"""What happens when the guard finds a loop."""

import logging
import time
import uuid

from turnward.actors.guard.rules.base import Finding
from turnward.actors.kernel.actor import Ref
from turnward.actors.model_turn import ModelTurn
from turnward.protocol.calls import Record
from turnward.protocol.chat import Stream
from turnward.protocol.errors import Stop
from turnward.protocol.events import Hit
from turnward.protocol.records import HitRecord
from turnward.protocol.settings import GuardSettings

log = logging.getLogger("turnward")


def raise_hit(
    turn: ModelTurn, alarm: Ref[None], guard: GuardSettings, stream: Stream, finding: Finding, *, retry: bool
) -> Hit:
    """Stop the turn (unless it reports or will retry), then tell its owner, then Alarm."""
    shared = {"stream": stream, "candidate": turn.candidate, "alarm": guard.alarm, **finding._asdict()}
    hit = Hit(cancelled=guard.action != "report", step=turn.step, **shared)
    if hit.cancelled and not retry:
        turn.hit = hit
        turn.stop(Stop("guarded"))
    turn.outlet.put(hit)
    record = HitRecord(
        id=uuid.uuid4().hex,
        time=time.time(),
        session=turn.session,
        turn=turn.name,
        cancelled=hit.cancelled,
        **shared,
    )
    if not alarm.tell(Record(record)):
        log.error("a hit was not recorded", extra={"turn": turn.name, "rule": hit.rule})
    return hit
