"""Who may change a session's history, and in what order."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from turnward.actors.kernel.shares import FairLimiter, count_down
from turnward.actors.kernel.turn import failure_from
from turnward.protocol.commands import Opening, Start
from turnward.protocol.conversation import Entry
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.exchanges import Revision
from turnward.protocol.formats.chat.history import entry_of
from turnward.protocol.message import Message
from turnward.protocol.settings import Quota
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.flows.live import LiveTurn, SaveSoFar
from turnward.runtime.state.history import Histories, NewExchange, StoredExchange

log = logging.getLogger("turnward")

MAX_PENDING = 4_096
"""For each tenant."""
CHANGES_AT_ONCE = 4
"""So that one tenant's queue of them does not stand before another's exchange in the vault."""
WRITE_SECONDS = 30.0


def adds_to_history(command: Opening) -> bool:
    """Whether a command adds to its session's history."""
    return isinstance(command, Start) and command.message is not None


@dataclass
class Addition:
    """What came of adding an exchange, once its turn is `stored`."""

    failure: Failure | None = None
    warnings: Sequence[str] = ()


class Conversations:
    """Puts the changes to each session's history in order. One turn at a time may add to it."""

    def __init__(self, nursery: trio.Nursery, histories: Histories) -> None:
        self.writers: dict[SessionKey, LiveTurn] = {}
        """By session, the turn that will add to its history."""
        self._nursery = nursery
        self._histories = histories
        self._unwritten: dict[SessionKey, list[trio.Event]] = {}
        self._pending: Counter[str | None] = Counter()
        self._changing = FairLimiter(CHANGES_AT_ONCE)

    async def entries(self, session: SessionKey) -> list[Entry]:
        await self.settled(session)
        writer = self.writers.get(session)
        exchanges, end = await self._histories.read(session)
        if writer and not writer.ended and end == (writer.key.name, writer.began):
            exchanges.pop()  # It was only saved so far.
        return [entry for exchange in exchanges for entry in exchange]

    async def exchanges_before(self, live: LiveTurn) -> list[list[Entry]]:
        """The history that a turn follows. Its exchange is added only if nothing newer has come since."""
        await self.settled(live.key.session)
        exchanges, live.follows = await self._histories.read(live.key.session)
        return exchanges

    async def require_quiet(self, session: SessionKey) -> None:
        """Return when no turn of this process will write to the session, or refuse."""
        if writer := self.writers.get(session):
            if not writer.turn.stopped:
                message = "A turn is adding to this session's history. Cancel it first."
                raise TurnwardError("session_busy", message)
            await writer.life.wait_for_the_end()
        await self.settled(session)

    async def replace(self, session: SessionKey, messages: Sequence[Message], quota: Quota) -> None:
        """Call `require_quiet` first."""
        _require_results(messages)
        done = trio.Event()
        self._unwritten.setdefault(session, []).append(done)
        try:
            await self._histories.replace(session, [entry_of(message) for message in messages], quota)
        finally:
            self._end_a_change(session, done)

    async def silence(self, session: SessionKey) -> None:
        """Stop the turn that would add to the session."""
        while writer := self.writers.get(session):
            await writer.stop_and_wait()

    async def erase(self, session: SessionKey) -> None:
        await self.settled(session)
        await self._histories.erase(session)

    async def settled_for(self, tenant: str) -> None:
        for session in [session for session in self._unwritten if session.tenant == tenant]:
            await self.settled(session)

    def forget(self, session: SessionKey) -> None:
        self._after_the_rest(session, partial(self._histories.erase, session))

    def cut(self, key: TurnKey, keep: int, asked_at: float | None = None) -> None:
        """Shorten what a turn said in the history.

        It does not wait, but whoever reads the history next does.
        """
        if self._pending[key.session.tenant] >= MAX_PENDING:
            raise TurnwardError("busy", f"{MAX_PENDING} changes to histories are waiting.")
        self._after_the_rest(key.session, partial(self._histories.cut, *key, keep, asked_at or time.time()))

    def save_so_far(self, live: LiveTurn, exchange: list[Entry]) -> trio.Event:
        """Store a running turn's exchange, so that its calls are known of even if this process is killed."""
        if live.save and live.save.is_waiting:  # It takes this exchange in place of its own.
            live.save.exchange = exchange
            return live.save.done
        save = SaveSoFar(exchange)
        if not (adds_to_history(live.command) and live.settings.history == "stored"):
            save.done.set()
            return save.done

        async def write() -> None:
            save.has_begun = True
            stored = StoredExchange(save.exchange, live.key.name, live.began)
            await self._histories.save_so_far(live.key.session, stored, live.follows)

        self._start(live.key.session, write, _last_save_of(live), save.done)
        live.save = save
        return save.done

    def add(self, live: LiveTurn, exchange: list[Entry], revision: Revision) -> Addition:
        """Add a turn's exchange. It does not wait, and the write goes on even if the turn ends first."""
        addition = Addition()

        async def append() -> None:
            try:
                stored = StoredExchange(exchange, live.key.name, live.began)
                new = NewExchange(stored, live.follows, revision)
                addition.warnings = await self._histories.append(live.key.session, new, live.quota)
            except Exception as raised:
                addition.failure = failure_from(raised)
                raise

        self._start(live.key.session, append, _last_save_of(live), live.stored)
        return addition

    async def flush(self) -> None:
        for session in list(self._unwritten):
            await self.settled(session)

    async def settled(self, session: SessionKey) -> None:
        for written in list(self._unwritten.get(session, ())):
            await written.wait()

    def _after_the_rest(self, session: SessionKey, change: Callable[[], Awaitable[None]]) -> None:
        """Make a change after the one before it, and after the exchange of a turn that has been stopped."""
        before = self._unwritten.get(session, [])[-1:]
        if (writer := self.writers.get(session)) and writer.turn.stopped:
            before.append(writer.stored)

        async def in_turn() -> None:
            async with self._changing.place_for(session.tenant):
                await change()

        self._start(session, in_turn, before, trio.Event())

    def _start(
        self,
        session: SessionKey,
        change: Callable[[], Awaitable[None]],
        before: list[trio.Event],
        done: trio.Event,
    ) -> None:
        self._unwritten.setdefault(session, []).append(done)
        self._pending[session.tenant] += 1

        async def run() -> None:
            try:
                with trio.fail_after(WRITE_SECONDS, shield=True):  # So that a shutdown does not lose it.
                    for event in before:
                        await event.wait()
                    await change()
            except Exception as error:
                cause = str(error) if isinstance(error, TurnwardError) else type(error).__name__
                facts = {"tenant": session.tenant, "session": session.name, "cause": cause}
                log.error("a history could not be changed", extra=facts)
            finally:
                count_down(self._pending, session.tenant)
                self._end_a_change(session, done)

        self._nursery.start_soon(run)

    def _end_a_change(self, session: SessionKey, done: trio.Event) -> None:
        done.set()
        self._unwritten[session].remove(done)
        if not self._unwritten[session]:
            del self._unwritten[session]


def _last_save_of(live: LiveTurn) -> list[trio.Event]:
    return [live.save.done] if live.save else []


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
