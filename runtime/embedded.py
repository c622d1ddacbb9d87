"""The runtime, inside a Trio program."""

import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any

from turnward.actors.kernel.bus import Subscription
from turnward.actors.upstream.client import Transport
from turnward.protocol.calls import Acknowledge, ListHits
from turnward.protocol.codec import validated
from turnward.protocol.commands import Opening, Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import HitRecord, Notice
from turnward.runtime import config
from turnward.runtime.api import Api, TurnHandle
from turnward.runtime.engine import Engine
from turnward.runtime.job import Extras, Provider
from turnward.runtime.owner import owned
from turnward.runtime.startup import open_engine


class Runtime(Api):
    """Made by `open_runtime`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._session = uuid.uuid4().hex[:12]

    async def hits(self) -> list[HitRecord]:
        """The guard's hits, oldest first."""
        return await self._engine.crew.alarm.ask(ListHits(), None)

    async def acknowledge(self, ids: Sequence[str] | None = None) -> int:
        """Mark hits as seen, by default all. Returns how many were not yet."""
        return await self._engine.crew.alarm.ask(Acknowledge(None if ids is None else list(ids)), None)

    def configure(self, **patch: Any) -> None:
        """Change settings for the turns to come, as the gateway's `/api/config` does."""
        self._engine.configure(validated(patch, dict[str, Any], "bad_setting"))

    def observe(self) -> AbstractContextManager[Subscription[Notice]]:
        """Notices about all turns. An observer that falls behind gets a `lagged` error."""
        return self._engine.bus.subscribe()

    @asynccontextmanager
    async def _open(self, command: Opening, extras: Extras) -> AsyncIterator[TurnHandle]:
        if command.detach:
            raise TurnwardError(
                "bad_message", "`detach` is for the gateway: an embedded turn ends with its block."
            )
        if isinstance(command, Start) and command.message is not None and not command.session:
            raise TurnwardError(
                "bad_message", "`message` needs a `session`, or all callers would share a history."
            )
        async with owned(self._engine.launch(command, command.session or self._session, extras)) as handle:
            yield handle


@asynccontextmanager
async def open_runtime(
    *, transport: Transport | None = None, providers: Mapping[str, Provider] | None = None, **settings: Any
) -> AsyncIterator[Runtime]:
    """Start the actors. Keyword arguments are settings, and win over the environment and files.

    `providers` are sub-agent providers, by name.
    `transport` replaces the network, for tests: see `turnward.testing`.
    """
    if transport:
        settings = {"base_url": "http://scripted.invalid/v1", "model": "scripted", **settings}
    async with open_engine(config.load(settings).settings, transport) as engine:
        engine.providers = dict(providers or {})
        yield Runtime(engine)
