"""Those who watch from outside."""

import logging
from collections.abc import Callable

from turnward.actors.kernel.bus import Bus
from turnward.protocol.records import Notice
from turnward.runtime.flows.live import LiveTurn

log = logging.getLogger("turnward")

Observer = Callable[[Notice, LiveTurn | None], None]
"""It must not wait. The turn comes with its `started` and its `ended`."""


class Observers:
    def __init__(self) -> None:
        self.bus = Bus(Notice)
        self._observers: list[Observer] = [_log]

    def add(self, observer: Observer) -> None:
        self._observers.append(observer)

    def announce(self, notice: Notice, live: LiveTurn | None = None) -> None:
        self.bus.publish(notice)
        for observer in self._observers:
            try:
                observer(notice, live)
            except Exception:
                log.exception("an observer failed")


def _log(notice: Notice, live: LiveTurn | None) -> None:
    if notice.kind in ("ended", "hit", "restarted"):
        facts = {"session": notice.session, "turn": notice.turn, "detail": notice.detail}
        if live and live.ended and live.ended.error:
            facts["error"] = live.ended.error.code
        log.info(notice.kind, extra=facts)
