"""Whether a turn may start. Every door's turns pass here: limits, clashes, the token's grant, and quotas."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import trio
from msgspec import field

from turnward.protocol.codec import Ask, packed, require_shallow
from turnward.protocol.commands import Assessing, Forward, Opening, Start
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.message import Message
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import Grant, SessionKey, TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.cluster.stops import Revocations
from turnward.runtime.core.conversations import Conversations, adds_to_history
from turnward.runtime.flows.live import HOST, LiveTurn
from turnward.runtime.state.accounts import Accounts

WHICHEVER_IS_WRITING = "*"
REPLACED = Stop.of(Failure("replaced", "A newer turn replaced this one."))


class Earlier(NamedTuple):
    """The turns of this process that must end before a new one starts."""

    replaced: LiveTurn | None
    writer: LiveTurn | None

    def make_way(self) -> list[LiveTurn]:
        if self.replaced:
            self.replaced.is_replaced = True
            self.replaced.stop(REPLACED)
        return [live for live in self if live]


class _Newcomer(Ask[None]):
    """A turn that is starting in another process."""

    key: TurnKey
    replaces: str | None
    began: float
    host: str
    adds_to_history: bool = field(name="speaks")
    """It keeps its first name on the wire, so that nodes can be upgraded one at a time."""


class Admission:
    """Decides in two steps: `admit` at once, in this process, and `enter` with the others and the store."""

    def __init__(
        self,
        live: Mapping[TurnKey, LiveTurn],
        limits: Limits,
        conversations: Conversations,
        revocations: Revocations,
        accounts: Accounts,
        cluster: Cluster,
    ) -> None:
        self.closed = False
        self._live = live
        self._limits = limits
        self._conversations = conversations
        self._revocations = revocations
        self._accounts = accounts
        self._cluster = cluster
        cluster.answer(_Newcomer, self._make_way_for)

    def admit(self, command: Opening, session: SessionKey, grant: Grant) -> Earlier:
        """Refuse what this process can refuse at once. It changes nothing."""
        if self.closed:
            raise TurnwardError("shutdown", "The runtime is shutting down, and takes no new turns.")
        self._revocations.require_current(grant)
        grant.require_command(command)
        if grant.is_delegated and adds_to_history(command) and not command.session:
            raise TurnwardError("bad_message", "With `tenant`, `message` needs a `session`.")
        if isinstance(command, Start):
            grant.require_params(command.params)
            _require_storable(command.message)
        if isinstance(command, Forward) and command.original:
            grant.require_request(command.original)
        earlier = Earlier(
            self.replaced_by(session, command.replaces),
            self._conversations.writers.get(session) if adds_to_history(command) else None,
        )
        _require_no_clash(self._live.get(TurnKey(session, command.turn)), earlier)
        inherits_a_place = earlier.replaced and not earlier.replaced.is_replaced
        if len(self._live) >= self._limits.turns and not inherits_a_place:
            message = f"{self._limits.turns} turns are running (limits.turns). Try again later."
            raise TurnwardError("busy", message)
        return earlier

    def replaced_by(self, session: SessionKey, replaces: str | None) -> LiveTurn | None:
        """The turn of this process that a command's `replaces` means."""
        named = self._live.get(TurnKey(session, replaces or ""))
        if replaces == WHICHEVER_IS_WRITING and not named:
            return self._conversations.writers.get(session)
        return named

    async def enter(self, live: LiveTurn) -> None:
        """Ask the other processes to make way, and take a place in the quota. It may fail the turn."""
        command = live.command
        # A proxied turn has a name of its own and no history, and an unnamed session is one connection's.
        if not isinstance(command, Forward) and (command.session or live.grant.session):
            await self._cluster.ask_others(
                _Newcomer(live.key, command.replaces, live.began, HOST, adds_to_history(command))
            )
        if live.account is None:
            return
        spends = not live.turn.upstream.is_dry_run
        budget = await self._accounts.enter(live.account, live.id, live.quota, live.turn.stop, spends=spends)
        if spends and budget.is_limited:
            if isinstance(command, Assessing) and command.engine == "official":
                raise TurnwardError("unsupported", "`engine: official` cannot be held to a quota.")
            live.turn.meter.budgets.append(budget)

    def leave(self, live: LiveTurn) -> trio.Event | None:
        """Give up the turn's place in its quota. The event is set when its usage has been stored."""
        if live.account is None:
            return None
        counts = live.life.was_admitted and not live.turn.upstream.is_dry_run
        return self._accounts.leave(live.account, live.id, live.quota, live.billed if counts else None)

    async def _make_way_for(self, new: _Newcomer) -> None:
        """Of two that start together each hears of the other, and the one that began later gives way."""

        def if_earlier(live: LiveTurn | None) -> LiveTurn | None:
            if not live:
                return None
            if live.life.was_admitted:  # It can no longer give way, so the clocks need not agree exactly.
                return live if live.began_by(new.began, new.host) else None
            return live if live.began <= new.began else None

        session = new.key.session
        earlier = Earlier(
            if_earlier(self.replaced_by(session, new.replaces)),
            if_earlier(self._conversations.writers.get(session)) if new.adds_to_history else None,
        )
        _require_no_clash(if_earlier(self._live.get(new.key)), earlier)
        for live in earlier.make_way():
            await live.life.wait_for_the_end()
        if new.adds_to_history:
            await self._conversations.settled(session)


def _require_no_clash(namesake: LiveTurn | None, earlier: Earlier) -> None:
    writer = earlier.writer
    if writer and writer is not earlier.replaced and not writer.turn.stopped:
        message = f"The turn {writer.key.name!r} is adding to this session's history. Use `replaces`."
        raise TurnwardError("session_busy", message)
    if namesake and namesake is not earlier.replaced:
        raise TurnwardError("duplicate_turn", "This session already has a running turn of that name.")


def _require_storable(message: str | Message | None) -> None:
    """Refuse a message that a history could not hold: that is JSON, and MessagePack can say more."""
    if isinstance(message, Message):
        require_shallow([message.content, message.reasoning_details], "message")
        packed(message, msgspec.json.encode)
