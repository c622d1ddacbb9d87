"""What a door may do with sessions: their histories, their hits, and whether they are watched."""

from collections.abc import Awaitable, Callable, Sequence

from turnward.protocol.actor_messages import Acknowledge, Clear, ListHits, Monitor
from turnward.protocol.codec import Ask
from turnward.protocol.conversation import Message
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.chat.history import messages_of
from turnward.protocol.records import HitRecord, SessionState
from turnward.protocol.tenancy import OPERATOR, Grant, SessionKey
from turnward.runtime.cluster.cluster import Answers, Cluster
from turnward.runtime.cluster.leases import DetachedTurns
from turnward.runtime.cluster.presence import SHOWN_SESSIONS, PeerSessions
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.crew import Actors


class _RequireQuiet(Ask[None]):
    session: SessionKey


class _Erase(Ask[None]):
    session: SessionKey


class Sessions:
    """What a door may do with sessions: their histories, their hits, and whether they are watched."""

    def __init__(
        self,
        conversations: Conversations,
        detached: DetachedTurns,
        actors: Actors,
        peers: PeerSessions,
        cluster: Cluster,
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        """`flush` brings the ledger and the store into step."""
        self._conversations = conversations
        self._detached = detached
        self._alarm = actors.alarm
        self._guard = actors.guard
        self._peers = peers
        self._cluster = cluster
        self._flush = flush
        cluster.answer(_RequireQuiet, lambda asked: conversations.require_quiet(asked.session))
        cluster.answer(_Erase, lambda asked: self._erase(asked.session))

    async def messages(self, session: SessionKey) -> list[Message]:
        return messages_of(await self._conversations.entries(session))

    async def replace(self, session: SessionKey, messages: Sequence[Message]) -> None:
        """Replace a history. It is refused while a turn is adding to it, in any process."""
        theirs = await self._cluster.ask_others(_RequireQuiet(session))
        await self._conversations.replace(session, messages)
        if not messages:  # Nothing is left to show a silent process's turn that it has been overtaken.
            _require_gone_everywhere(theirs)

    async def delete(self, session: SessionKey) -> None:
        """Every process stops the turn that would write the text back, and erases what it holds of it."""
        theirs = await self._cluster.ask_all(_Erase(session))
        await self._flush()  # A process that only shares the store may have recorded hits too.
        await self._clear_hits_of(session)
        await self._flush()
        _require_gone_everywhere(theirs)

    def forget(self, session: SessionKey) -> None:
        """Drop the history of a connection's own session. It does not wait."""
        self._conversations.forget(session)

    async def states(self, most: int = SHOWN_SESSIONS, also: Sequence[SessionKey] = ()) -> list[SessionState]:
        return await self._peers.sessions(most, also)

    async def watch(self, session: SessionKey, watched: bool) -> None:
        await self._guard.ask(Monitor(session, watched), None)

    async def hits(self, grant: Grant = OPERATOR) -> list[HitRecord]:
        return await self._alarm.ask(ListHits(grant), None)

    async def acknowledge(self, ids: list[str] | None, grant: Grant = OPERATOR) -> int:
        return await self._alarm.ask(Acknowledge(ids, grant), None)

    async def clear(self, ids: list[str] | None, grant: Grant = OPERATOR) -> int:
        return await self._alarm.ask(Clear(ids, grant), None)

    async def _erase(self, session: SessionKey) -> None:
        await self._conversations.silence(session)
        self._detached.forget(session)
        await self._clear_hits_of(session)
        await self._conversations.erase(session)

    async def _clear_hits_of(self, session: SessionKey) -> None:
        await self.clear([hit.id for hit in await self.hits() if (hit.tenant, hit.session) == session])


def _require_gone_everywhere(theirs: Answers[None]) -> None:
    if not theirs.complete:
        message = "It is deleted here, but a worker or node that may hold it did not answer. Try again."
        raise TurnwardError("busy", message)
