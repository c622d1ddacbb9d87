"""How a proxied reply ends."""

from turnward.protocol.conversation import Completion
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.formats.base import Closing, present
from turnward.runtime.flows.live import LiveTurn


def closing_of(live: LiveTurn, last_hit: Hit | None) -> Closing:
    """A hit or a budget only shortens the reply. Any other stop that left no answer is raised."""
    ended, stop = live.ended, live.turn.stopped
    assert ended and stop
    if ended.outcome not in ("completed", "guarded", "over_budget") and not ended.verdict:
        raise TurnwardError.of(stop.error or Failure("cancelled", "The turn was stopped."))
    report = present(
        turn=live.command.turn,
        session=live.command.session,
        outcome=ended.outcome,
        usage=ended.usage,
        error=ended.error,
        loop_start=ended.loop_start,
        verdict=ended.verdict,
        hit=ended.hit or last_hit,
    )
    return Closing(live.reply or Completion(), ended.usage, report)
