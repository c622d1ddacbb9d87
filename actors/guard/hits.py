"""What happens when the guard finds a loop."""

import logging
import time
import uuid

from turnward.actors.guard.rules.base import Finding
from turnward.actors.kernel.actor import Ref
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Record
from turnward.protocol.conversation import Stream
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.records import HitRecord
from turnward.protocol.settings import GuardSettings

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
    with turn.timeline.during("hit", hit.rule) as mark:
        mark.span.facts |= {"stream": stream, "offset": hit.offset, "cut": cancelled, "retry": retry}
    record = HitRecord(
        id=uuid.uuid4().hex,
        time=time.time(),
        tenant=context.session.tenant,
        session=context.session.name,
        turn=context.turn,
        **shared,
    )
    if not alarm.tell(Record(record)):
        log.error("a hit was not recorded", extra={"turn": context.turn, "rule": hit.rule})
    if cancelled and not retry:
        raise TurnwardError("guarded", f"The {stream} began to loop ({hit.rule}).")
