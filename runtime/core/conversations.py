"""Who may change a session's history, and in what order."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from turnward.protocol.commands import Opening, Start
from turnward.protocol.conversation import Entry
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.chat.history import entry_of
from turnward.protocol.message import Message
from turnward.runtime.flows.live import LiveTurn, TurnKey
from turnward.runtime.state.history import Histories, Remembered

log = logging.getLogger("turnward")

MAX_PENDING = 4_096


def speaks(command: Opening) -> bool:
    return isinstance(command, Start) and command.message is not None


class Conversations:
    def __init__(self, nursery: trio.Nursery, histories: Histories) -> None:
        self.speaking: dict[str, LiveTurn] = {}
        """By session, the turn that will add to its history."""
        self._nursery, self._histories = nursery, histories
        self._last_change: dict[str, trio.Event] = {}
        self._pending = 0

    async def entries(self, session: str) -> list[Entry]:
        await self.settled(session)
        return await self._histories.read(session)

    async def replace(self, session: str, messages: Sequence[Message]) -> None:
        _require_results(messages)
        if (speaker := self.speaking.get(session)) and not speaker.turn.stopped:
            raise TurnwardError(
                "session_busy", "A turn is adding to this session's history. Cancel it first."
            )
        if speaker:
            await speaker.finished.wait()
        await self.settled(session)
        await self._histories.replace(session, [entry_of(message) for message in messages])

    async def delete(self, session: str) -> None:
        """A running turn would bring the text back, so it is stopped."""
        while speaker := self.speaking.get(session):
            await speaker.stop_and_wait()
        await self.replace(session, [])

    def forget(self, session: str) -> None:
        self._later(session, partial(self._histories.replace, session, []))

    def cut(self, key: TurnKey, keep: int, asked_at: float | None = None) -> None:
        """It does not wait, but whoever reads the history next does."""
        self._later(key[0], partial(self._histories.cut, *key, keep, asked_at or time.time()))

    async def add(self, live: LiveTurn, exchange: list[Entry]) -> None:
        session, turn = live.key
        if not await self._histories.append(session, Remembered(exchange, turn, live.began)):
            live.turn.meter.warnings["The exchange is over limits.history_chars, and was not kept."] = None

    async def flush(self) -> None:
        while self._last_change:
            await self.settled(next(iter(self._last_change)))

    async def settled(self, session: str) -> None:
        if session in self._last_change:
            await self._last_change[session].wait()

    def _later(self, session: str, change: Callable[[], Awaitable[None]]) -> None:
        """After the changes before it, and after the ending of a turn that has been stopped."""
        if self._pending >= MAX_PENDING:
            raise TurnwardError("busy", f"{MAX_PENDING} changes to histories are waiting.")
        speaker, done = self.speaking.get(session), trio.Event()
        before = [
            self._last_change.get(session),
            speaker.finished if speaker and speaker.turn.stopped else None,
        ]
        self._last_change[session] = done
        self._pending += 1

        async def run() -> None:
            try:
                for event in before:
                    if event is not None:
                        await event.wait()
                await change()
            except TurnwardError as error:
                log.error("a history could not be changed", extra={"session": session, "cause": str(error)})
            finally:
                self._pending -= 1
                done.set()
                if self._last_change.get(session) is done:
                    del self._last_change[session]

        self._nursery.start_soon(run)


def _require_results(messages: Sequence[Message]) -> None:
    """Servers refuse a history in which a call and its result are apart."""
    awaited: set[str | None] = set()
    for place, message in enumerate([*messages, Message("user")]):
        if message.role == "tool" and message.tool_call_id not in awaited:
            raise TurnwardError("bad_message", f"Message {place} is the result of no call before it.")
        if message.role == "tool":
            awaited.remove(message.tool_call_id)
        elif awaited:
            raise TurnwardError("bad_message", f"A call before message {place} has no result.")
        else:
            awaited = {call.id for call in message.tool_calls or ()}
