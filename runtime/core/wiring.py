"""Puts the parts of one process together, starts them in order, and stops them in reverse."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from turnward.actors.kernel.supervisor import TooManyCrashes, supervise
from turnward.actors.kernel.tasks import background
from turnward.actors.ledger import Ledger, Table
from turnward.actors.upstream.completions import Upstream
from turnward.actors.upstream.pool import Transport
from turnward.protocol.calls import Reconsider
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.records import Notice
from turnward.protocol.settings import Patch, Settings
from turnward.runtime.agent.candidates import Provider, require_provider
from turnward.runtime.cluster.peers import Peers
from turnward.runtime.core.crew import Crew
from turnward.runtime.core.engine import Engine
from turnward.runtime.core.observers import Observers
from turnward.runtime.core.plan import Planner
from turnward.runtime.settings.overrides import Overrides
from turnward.runtime.state.history import Histories
from turnward.runtime.state.sqlite import Sqlite
from turnward.runtime.state.store import Backend, Store


class Node:
    """The only thing that knows every part. A door takes from it those that it uses."""

    def __init__(
        self,
        nursery: trio.Nursery,
        settings: Settings,
        transport: Transport | None,
        providers: Mapping[str, Provider],
    ) -> None:
        self.observers, self.ledger = Observers(), Ledger()
        self.overrides = Overrides(settings, self.ledger, partial(_check_provider, providers))
        self.upstream = Upstream(nursery, settings.limits, transport)
        self.crew = Crew(self.overrides.settings, self.upstream, self.ledger, self.observers.announce)
        histories = Histories(settings.limits)
        planner = Planner(self.crew, histories, providers)
        self.engine = Engine(nursery, self.overrides.settings, planner, histories, self.observers)
        self.peers = Peers(self.engine.live, self.ledger, self.crew.guard)
        self.store = None
        if backend := _backend(settings, self.peers.node):
            self.store = Store(self.ledger, backend, self._adopted)
        self.ledger.on_change = self._changed
        self._nursery = nursery

    @property
    def settings(self) -> Settings:
        return self.overrides.settings()

    def configure(self, patch: Patch) -> None:
        """Change settings for every turn from now on. If any part is invalid, nothing changes."""
        self.overrides.change(patch)
        self._adopted("config")

    def problems(self) -> list[str]:
        stored = (self.store.problem, self.store.backend.notice) if self.store else ()
        return [*filter(None, (*stored, self.overrides.problem))]

    async def flush(self) -> None:
        if self.store:
            await self.store.flush()

    async def supervise(self, task_status: trio.TaskStatus[None]) -> None:
        def restarted(actor: str) -> None:
            self.observers.announce(Notice("restarted", detail=actor))

        try:
            await supervise(self.crew.children, restarted, task_status=task_status)
        except TooManyCrashes as error:
            self.engine.stop_all(Stop.of(Failure("actor_stopped", f"Too many crashes. {error}.")))
            raise

    def _changed(self, table: Table, key: str) -> None:
        if self.store:
            self.store.changed(table, key)
        self.observers.announce(Notice("changed"))

    def _adopted(self, table: Table) -> None:
        """A table of the ledger has been replaced."""
        if table == "cancels":
            self.peers.obey_cancels()
        if table == "config":
            self.overrides.reload()
        if table in ("config", "monitor"):
            self._nursery.start_soon(self._tell_the_guard)
        self.observers.announce(Notice("changed"))

    async def _tell_the_guard(self) -> None:
        with suppress(TurnwardError):  # It crashed, which its supervisor has reported.
            await self.crew.guard.ask(Reconsider(), None)


@asynccontextmanager
async def open_node(
    settings: Settings, transport: Transport | None = None, providers: Mapping[str, Provider] | None = None
) -> AsyncIterator[Node]:
    async with background() as nursery:
        node = Node(nursery, settings, transport, dict(providers or {}))
        await nursery.start(node.supervise)
        if node.store:
            await node.store.backend.start(nursery, node.store.wake)
            await nursery.start(node.store.run)
            nursery.start_soon(node.peers.keep_announcing)
        try:
            yield node
        finally:
            with trio.CancelScope(shield=True):
                await node.engine.drain(0)
                if node.store:
                    with suppress(TurnwardError):  # The actors are gone if we are being cancelled.
                        await node.peers.announce()
                    await node.flush()


def _check_provider(providers: Mapping[str, Provider], settings: Settings) -> None:
    require_provider(settings.verify.subagent_provider, providers)


def _backend(settings: Settings, node: str) -> Backend | None:
    if not settings.broker_url:
        return Sqlite(settings.home) if settings.home else None
    try:
        from turnward.runtime.cluster.backend import BrokerBackend
        from turnward.runtime.cluster.broker import Broker
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"A broker needs the extra `cluster`: {error}.") from None
    return BrokerBackend(Broker(settings.broker_url, settings.broker_prefix, node))
