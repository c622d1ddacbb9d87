"""What each session remembers, for clients that send only their new message."""

import logging

from turnward.protocol.chat import Message
from turnward.protocol.settings import Limits

log = logging.getLogger("turnward")

Exchange = list[Message]
"""A user's message and all that answered it. Only whole ones are dropped, so no tool result is orphaned."""


class Histories:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sessions: dict[str, list[tuple[int, Exchange]]] = {}

    def read(self, session: str) -> list[Message]:
        return [message for _, exchange in self._sessions.get(session, ()) for message in exchange]

    def append(self, session: str, exchange: Exchange) -> None:
        most = self._limits.history_chars
        if _size(exchange) > most:  # Keep the question and the answer, if the steps between do not fit.
            exchange = [exchange[0], Message("assistant", exchange[-1].content)]
        if _size(exchange) > most:
            log.warning("an exchange over limits.history_chars was not kept", extra={"session": session})
            return
        kept = self._sessions[session] = [*self._sessions.pop(session, ()), (_size(exchange), exchange)]
        total = sum(size for size, _ in kept)
        while total > most:
            total -= kept.pop(0)[0]
        if len(self._sessions) > self._limits.sessions:
            self.forget(next(iter(self._sessions)))

    def forget(self, session: str) -> None:
        self._sessions.pop(session, None)


def _size(exchange: Exchange) -> int:
    return sum(len(repr(message)) for message in exchange)
