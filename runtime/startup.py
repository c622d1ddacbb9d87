"""Starts an engine with the store that its settings name, and stops it in reverse."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.upstream.client import Transport
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.engine import Engine
from turnward.runtime.store.sqlite import Sqlite
from turnward.runtime.store.sync import Backend, Store


@asynccontextmanager
async def open_engine(settings: Settings, transport: Transport | None = None) -> AsyncIterator[Engine]:
    async with background() as nursery:
        engine = Engine(settings, nursery, transport)
        await nursery.start(engine.supervise)
        if backend := _backend(settings):
            engine.store = Store(engine.ledger, backend, engine.adopted)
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


def _backend(settings: Settings) -> Backend | None:
    return Sqlite(Path(settings.home).expanduser()) if settings.home else None
