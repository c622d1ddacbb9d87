"""Starts an engine with the store that its settings name, and stops it in reverse."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.upstream.client import Transport
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.engine import Engine
from turnward.runtime.store.sqlite import Sqlite
from turnward.runtime.store.sync import Store


@asynccontextmanager
async def open_engine(settings: Settings, transport: Transport | None = None) -> AsyncIterator[Engine]:
    async with background() as nursery:
        engine = Engine(settings, nursery, transport)
        await nursery.start(engine.supervise)
        if settings.broker_url:
            engine.store = await _shared_store(engine, settings.broker_url, nursery)
        elif settings.home:
            engine.store = Store(engine.ledger, Sqlite(settings.home), engine.adopted)
        if engine.store:
            await nursery.start(engine.store.run)
            nursery.start_soon(engine.peers.keep_announcing)
        try:
            yield engine
        finally:
            with trio.CancelScope(shield=True):
                await engine.drain(0)
                if engine.store:
                    with suppress(TurnwardError):  # The actors are gone if we are being cancelled.
                        await engine.peers.announce()
                    await engine.flush()


async def _shared_store(engine: Engine, url: str, nursery: trio.Nursery) -> Store:
    try:
        from turnward.runtime.cluster.backend import BrokerBackend
        from turnward.runtime.cluster.broker import Broker
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"A broker needs the extra `cluster`: {error}.") from None
    broker = Broker(url, engine.settings.broker_prefix, engine.peers.node)
    store = Store(engine.ledger, BrokerBackend(broker), engine.adopted)
    broker.on_change = store.wake
    await nursery.start(broker.run)
    return store
