"""Tells metrics, logs, traces and subscribers what has happened. None of them can delay or fail a turn."""

import logging
from collections.abc import Callable

from turnward.actors.kernel.bus import Bus
from turnward.protocol.records import Notice, Span, TurnSummary
from turnward.runtime.flows.live import LiveTurn

log = logging.getLogger("turnward")

Observer = Callable[[Notice, TurnSummary | None], None]
"""It must not wait. A summary comes with each `ended`."""


class Observers:
    """Those who are told of each notice: functions in this process, and the subscribers of `bus`."""

    def __init__(self) -> None:
        self.bus = Bus(Notice)
        self._observers: list[Observer] = [_log]
        self.tracer: Callable[[LiveTurn, Span], str | None] = lambda live, span: None

    def add(self, observer: Observer) -> None:
        self._observers.append(observer)

    def traceparent_of(self, live: LiveTurn, span: Span) -> str | None:
        """The `traceparent` of a span of a running turn, if turns are traced."""
        try:
            return self.tracer(live, span)
        except Exception:
            log.exception("an observer failed")
            return None

    def announce(self, notice: Notice, summary: TurnSummary | None = None) -> None:
        self.bus.publish(notice)
        for observer in self._observers:
            try:
                observer(notice, summary)
            except Exception:
                log.exception("an observer failed")


def _log(notice: Notice, summary: TurnSummary | None) -> None:
    if notice.kind in ("ended", "hit", "restarted"):
        facts = {"session": notice.session, "turn": notice.turn, "detail": notice.detail}
        if notice.tenant:
            facts["tenant"] = notice.tenant
        if summary and summary.error and summary.error != summary.outcome:
            facts["error"] = summary.error
        log.info(notice.kind, extra=facts)
