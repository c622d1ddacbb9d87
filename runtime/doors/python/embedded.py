"""The runtime inside a Trio program, and how any door in this process holds a turn."""

import dataclasses
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, Unpack

import trio

from turnward.protocol.codec import validated
from turnward.protocol.commands import Addressed, Opening, Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import TurnEvent
from turnward.protocol.message import Message
from turnward.protocol.records import HitRecord, Notice
from turnward.protocol.tenancy import OPERATOR, SessionKey, TenantUsage, TokenRequest, tenant_named
from turnward.runtime.core.node import Node
from turnward.runtime.core.services import Turns
from turnward.runtime.doors.python.api import Api, TurnHandle, warn_of
from turnward.runtime.doors.python.options import RuntimeOptions, SettingOptions
from turnward.runtime.flows.live import Caller
from turnward.runtime.observe.tracer import open_traced_node
from turnward.runtime.settings import sources
from turnward.runtime.state.accounts import NO_TENANT


@asynccontextmanager
async def owned(turns: Turns, command: Opening, name: str, caller: Caller) -> AsyncIterator[TurnHandle]:
    """Own a turn for the length of a block. When the block ends, all its work has stopped."""
    caller = caller.with_grant(caller.grant.acting_for(command.tenant))
    session = caller.grant.session_of(name)
    outlet = turns.outlet_for(command, session)
    readers = trio.lowlevel.ParkingLot()
    outlet.on_ready = readers.unpark_all

    async def receive() -> TurnEvent:
        await trio.lowlevel.checkpoint()
        while (event := outlet.take()) is None:
            await readers.park()
        return event

    def deliver(told: Addressed) -> None:
        """A later turn may have this one's name."""
        if turns.live.get(live.key, live) is live:
            turns.deliver(session, told)
        else:
            live.deliver(told)

    live = turns.launch(command, session, caller, outlet)
    handle = TurnHandle(command, receive, deliver)
    try:
        yield handle
    finally:
        await live.stop_and_wait()
        handle.ended = live.ended


_SCRIPTED = sources.Layer("transport", {"base_url": "http://scripted.invalid/v1", "model": "scripted"})


class Runtime(Api):
    """turnward inside a Trio program. It is made by `open_runtime`, and any number of tasks may share it."""

    def __init__(self, node: Node, account: str | None = None) -> None:
        """Its turns that name no tenant are under the quota of `account`, if there is one."""
        self._account = account
        self._turns = node.turns
        self._sessions = node.sessions
        self._admin = node.admin
        self._session = uuid.uuid4().hex[:12]

    async def hits(self) -> list[HitRecord]:
        """The guard's hits, oldest first."""
        return await self._sessions.hits()

    async def acknowledge(self, ids: Sequence[str] | None = None) -> int:
        """Mark hits as seen, by default all. Returns how many of them had not been marked before."""
        return await self._sessions.acknowledge(None if ids is None else list(ids))

    async def messages(self, session: str, *, tenant: str | None = None) -> list[Message]:
        """The messages in the session's history."""
        return await self._sessions.messages(_key_of(tenant, session))

    async def replace_messages(
        self, session: str, messages: Sequence[Message | Mapping[str, Any]], *, tenant: str | None = None
    ) -> None:
        """Make these the session's history. It is refused while a turn is adding to it."""
        grant = OPERATOR.acting_for(tenant)
        history = validated(messages, list[Message])
        await self._sessions.replace(grant.session_of(session), history, grant, self._admin.settings().quota)

    async def delete_messages(self, session: str, *, tenant: str | None = None) -> None:
        """Stop the session's turn, and remove its history and its hits."""
        await self._sessions.delete(_key_of(tenant, session))

    async def revoke(self, tenant: str) -> None:
        """Refuse all the tokens that a tenant has been given so far, and stop their turns."""
        await self._admin.tenants.revocations.revoke(tenant_named(tenant))
        await self._admin.flush()
        warn_of(self._admin.problems())

    async def erase(self, tenant: str) -> None:
        """Revoke a tenant, stop its turns, and remove all that is kept of it, on every node."""
        await self._admin.tenants.erase(tenant_named(tenant))

    async def _mint(self, asked: TokenRequest) -> str:
        token, _ = self._admin.tenants.tokens.mint(asked)
        return token

    async def _usage(self, tenant: str | None) -> dict[str, TenantUsage]:
        return await self._admin.tenants.usage(tenant)

    def configure(self, **patch: Unpack[SettingOptions]) -> None:
        """Change settings for the turns to come, as the gateway's `/api/config` does."""
        self._admin.configure(validated(patch, dict[str, Any], "bad_setting"))

    def observe(self) -> AbstractContextManager[AsyncIterator[Notice]]:
        """Notices about all turns. An observer that falls behind gets a `lagged` error."""
        return self._admin.observers.bus.subscribe()

    @asynccontextmanager
    async def _open(self, command: Opening, caller: Caller) -> AsyncIterator[TurnHandle]:
        if command.detach:
            raise TurnwardError(
                "bad_message", "`detach` is for the gateway: an embedded turn ends with its block."
            )
        if isinstance(command, Start) and command.message is not None and not command.session:
            raise TurnwardError(
                "bad_message", "`message` needs a `session`, or all callers would share a history."
            )
        caller = dataclasses.replace(caller, account=self._account)
        async with owned(self._turns, command, command.session or self._session, caller) as handle:
            yield handle


def _key_of(tenant: str | None, session: str) -> SessionKey:
    return OPERATOR.acting_for(tenant).session_of(session)


@asynccontextmanager
async def open_runtime(**options: Unpack[RuntimeOptions]) -> AsyncIterator[Runtime]:
    """Start turnward inside a Trio program.

    Keyword arguments are settings, and win over the environment and files.
    """
    transport = options.pop("transport", None)
    providers = options.pop("providers", None)
    settings = sources.load({**options}, defaults=_SCRIPTED if transport else None).settings
    async with open_traced_node(settings, transport, providers) as node:
        yield Runtime(node, NO_TENANT if settings.quota.limits_turns else None)
