"""The runtime inside a Trio program, and how any door in this process holds a turn."""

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
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.core.node import Node
from turnward.runtime.core.services import Turns
from turnward.runtime.doors.python.api import Api, TurnHandle
from turnward.runtime.doors.python.options import RuntimeOptions, SettingOptions
from turnward.runtime.flows.live import Caller
from turnward.runtime.observe.tracer import open_traced_node
from turnward.runtime.settings import sources


@asynccontextmanager
async def owned(turns: Turns, command: Opening, name: str, caller: Caller) -> AsyncIterator[TurnHandle]:
    """Own a turn for the length of a block. When the block ends, all its work has stopped."""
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

    def __init__(self, node: Node) -> None:
        self._turns = node.turns
        self._sessions = node.sessions
        self._admin = node.admin
        self._session = uuid.uuid4().hex[:12]

    async def hits(self) -> list[HitRecord]:
        """The guard's hits, oldest first."""
        return await self._sessions.hits()

    async def acknowledge(self, ids: Sequence[str] | None = None) -> int:
        """Mark hits as seen, by default all. Returns how many were not yet."""
        return await self._sessions.acknowledge(None if ids is None else list(ids))

    async def messages(self, session: str) -> list[Message]:
        """What the session remembers."""
        return await self._sessions.messages(SessionKey(None, session))

    async def replace_messages(self, session: str, messages: Sequence[Message | Mapping[str, Any]]) -> None:
        """Make these the session's history. It is refused while a turn is adding to it."""
        await self._sessions.replace(SessionKey(None, session), validated(messages, list[Message]))

    async def delete_messages(self, session: str) -> None:
        """Stop the session's turn, and remove its history and its hits."""
        await self._sessions.delete(SessionKey(None, session))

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
        async with owned(self._turns, command, command.session or self._session, caller) as handle:
            yield handle


@asynccontextmanager
async def open_runtime(**options: Unpack[RuntimeOptions]) -> AsyncIterator[Runtime]:
    """Start turnward inside a Trio program.

    Keyword arguments are settings, and win over the environment and files.
    """
    transport = options.pop("transport", None)
    providers = options.pop("providers", None)
    settings = sources.load({**options}, defaults=_SCRIPTED if transport else None).settings
    async with open_traced_node(settings, transport, providers) as node:
        yield Runtime(node)
