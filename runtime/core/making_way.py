"""Between workers, the rules that one process applies as it admits a turn."""

import msgspec
from msgspec import Struct

from turnward.protocol.commands import Forward
from turnward.protocol.errors import Failure, TurnwardError
from turnward.runtime.cluster.siblings import Siblings
from turnward.runtime.core.conversations import Conversations, speaks
from turnward.runtime.core.engine import REPLACED, Engine, require_no_clash
from turnward.runtime.flows.live import LiveTurn


class _Newcomer(Struct):
    session: str
    turn: str
    replaces: str | None
    speaks: bool
    began: float


class MakingWay:
    def __init__(self, siblings: Siblings, engine: Engine, conversations: Conversations) -> None:
        self._siblings, self._engine, self._conversations = siblings, engine, conversations
        siblings.answerers["newcomer"] = self._hear_of

    async def announce(self, live: LiveTurn) -> None:
        """Raises if the turn may not start. A proxied one has a name of its own, and no history."""
        command = live.command
        if isinstance(command, Forward) or not (command.session or live.grant.session):
            return
        newcomer = _Newcomer(*live.key, command.replaces, speaks(command), live.began)
        for refusal in await self._siblings.poll("newcomer", msgspec.msgpack.encode(newcomer)):
            raise TurnwardError.of(msgspec.msgpack.decode(refusal, type=Failure))

    async def _hear_of(self, detail: bytes) -> bytes | None:
        new = msgspec.msgpack.decode(detail, type=_Newcomer)

        def earlier(live: LiveTurn | None) -> LiveTurn | None:
            return live if live and live.began <= new.began else None

        replaced = earlier(self._engine.live.get((new.session, new.replaces or "")))
        speaker = earlier(self._conversations.speaking.get(new.session)) if new.speaks else None
        try:
            require_no_clash(earlier(self._engine.live.get((new.session, new.turn))), replaced, speaker)
        except TurnwardError as error:
            return msgspec.msgpack.encode(error.failure)
        if replaced:
            replaced.turn.stop(REPLACED)
        for live in filter(None, (replaced, speaker)):
            await live.finished.wait()
        await self._conversations.settled(new.session)
        return None
