"""What each session remembers, for clients that send only their new message."""

import logging
from collections import deque

import msgspec
from cachetools import LRUCache

from turnward.protocol.conversation import Entry
from turnward.protocol.settings import Limits

log = logging.getLogger("turnward")


class Histories:
    """Only whole exchanges are dropped, so no tool's output is orphaned."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sessions: LRUCache[str, deque[tuple[int, list[Entry]]]] = LRUCache(limits.sessions)

    async def read(self, session: str) -> list[Entry]:
        return [entry for _, exchange in self._sessions.get(session, ()) for entry in exchange]

    def append(self, session: str, exchange: list[Entry]) -> None:
        most = self._limits.history_chars
        if _size(exchange) > most:  # Keep the question and the answer, if the steps between do not fit.
            exchange = [exchange[0], Entry.of("assistant", exchange[-1].text)]
        if _size(exchange) > most:
            log.warning("an exchange over limits.history_chars was not kept", extra={"session": session})
            return
        kept = self._sessions.setdefault(session, deque())
        kept.append((_size(exchange), exchange))
        total = sum(size for size, _ in kept)
        while total > most:
            total -= kept.popleft()[0]

    def forget(self, session: str) -> None:
        self._sessions.pop(session, None)


def _size(exchange: list[Entry]) -> int:
    return len(msgspec.json.encode(exchange).decode())
