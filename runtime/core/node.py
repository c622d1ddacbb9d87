"""Puts the parts of one process together, starts them in order, and stops them in reverse."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import trio

from turnward.actors.kernel.actor import TooManyCrashes, supervise
from turnward.actors.kernel.tasks import background
from turnward.actors.ledger import ROW_TYPES, Ledger
from turnward.actors.upstream.client import Upstream
from turnward.actors.upstream.pool import Transport
from turnward.protocol.actor_messages import Reconsider
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.records import Notice
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.agent.subagents import Provider, require_provider
from turnward.runtime.cluster.cluster import Cluster, new_node
from turnward.runtime.cluster.hub import HubClient
from turnward.runtime.cluster.leases import DetachedTurns
from turnward.runtime.cluster.presence import PeerSessions
from turnward.runtime.cluster.remote_leases import ClusterTurns
from turnward.runtime.cluster.session_stops import SessionStops
from turnward.runtime.cluster.stops import Cancels, Revocations
from turnward.runtime.core.activity import Activity
from turnward.runtime.core.actors import Actors
from turnward.runtime.core.admission import Admission
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.engine import Engine
from turnward.runtime.core.notifier import Notifier
from turnward.runtime.core.observers import Observers
from turnward.runtime.core.plan import Planner
from turnward.runtime.core.services import Admin, Sessions, Turns
from turnward.runtime.core.storage import Storage, places_for
from turnward.runtime.core.tenants import Tenants
from turnward.runtime.core.tokens import Tokens
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.flows.live_run import LiveRun
from turnward.runtime.flows.math_processes import MathVerify
from turnward.runtime.settings.overrides import Overrides
from turnward.runtime.settings.secrets import KnownSecrets
from turnward.runtime.state.aliases import Aliases


@dataclass(frozen=True)
class Node:
    """A running process. Whoever opens it hands each door the parts that it needs."""

    turns: Turns
    sessions: Sessions
    admin: Admin
    upstream: Upstream
    """For requests that are no turn's, such as for the list of models."""
    aliases: Aliases
    math: MathVerify
    """For answers that are no turn's, such as those that `eval` marks."""

    @property
    def settings(self) -> Settings:
        return self.admin.settings()


class _Wiring:
    """The only thing that knows every part."""

    def __init__(
        self,
        nursery: trio.Nursery,
        settings: Settings,
        transport: Transport | None,
        providers: Mapping[str, Provider],
        hub: HubClient | None,
    ) -> None:
        self._nursery = nursery
        limits = settings.limits
        live: dict[TurnKey, LiveTurn] = {}
        runs: set[LiveRun] = set()
        ledger = Ledger()
        observers = Observers()
        overrides = Overrides(settings, ledger, partial(_check_provider, providers), self._tell_the_guard)
        upstream = Upstream(nursery, settings, transport)
        secrets = KnownSecrets(settings)
        notifier = Notifier(nursery, settings)
        actors = Actors(
            overrides.settings,
            upstream.shares,
            ledger,
            observers.announce,
            notifier.tell_of_a_stop,
            secrets.redacted_hit,
        )
        self._actors = actors

        name = hub.node if hub else new_node()
        places = places_for(settings, name, hub)
        cluster = Cluster(nursery, name, hub, places.link)
        storage = Storage(nursery, settings, places, ledger, cluster)
        self._storage = storage
        conversations = Conversations(nursery, storage.histories)
        self._conversations = conversations
        peers = PeerSessions(cluster, live, runs, ledger, actors.guard, overrides.settings)
        self._peers = peers
        cancels = Cancels(cluster, ledger, live, runs, conversations.cut)
        stops = SessionStops(cluster, ledger, live, runs)
        revocations = Revocations(cluster, ledger, storage.store, live)
        if places.directory:
            detached: DetachedTurns = ClusterTurns(nursery, limits, cluster, places.directory, cancels.cancel)
        else:
            detached = DetachedTurns(nursery, limits)

        ttl = settings.records_ttl_s
        activity = Activity(cluster, places.journal, storage.journal_health, ttl, live, upstream.health)
        observers.add(activity.note)
        observers.add(actors.note_recoveries)

        admission = Admission(live, limits, conversations, revocations, storage.accounts, cluster)
        math = MathVerify(nursery)
        planner = Planner(overrides.settings, actors, upstream, conversations, providers, math, observers)
        engine = Engine(nursery, live, admission, conversations, observers)
        tokens = Tokens(settings)
        tenants = Tenants(
            tokens,
            revocations,
            live,
            detached,
            cancels,
            stops,
            conversations,
            actors,
            activity,
            storage,
            cluster,
            nursery,
        )
        self.node = Node(
            Turns(
                live,
                detached,
                overrides.settings,
                runs,
                stops,
                admission,
                planner,
                engine,
                cancels,
                conversations,
                upstream.pacer,
                cluster,
            ),
            Sessions(conversations, detached, actors, peers, cluster, revocations, storage.flush),
            Admin(
                observers,
                tenants,
                cluster,
                activity,
                notifier,
                secrets,
                overrides,
                storage,
                upstream,
                live,
            ),
            upstream,
            storage.aliases,
            math,
        )

        announce_a_change = partial(observers.announce, Notice("changed"))
        ledger.when_changed(lambda table, key: announce_a_change())
        for table in ROW_TYPES:
            ledger.when_adopted(table, announce_a_change)
        ledger.when_adopted("monitor", self._tell_the_guard)

    async def start(self) -> None:
        await self._nursery.start(self._supervise)
        await self.node.admin.cluster.start()
        await self._storage.start()
        await self._nursery.start(self.node.admin.tenants.revocations.catch_up)
        if self._storage.store:
            self._nursery.start_soon(self._peers.keep_announcing)
        self._nursery.start_soon(self.node.admin.activity.keep_writing)

    async def stop(self) -> None:
        """End every turn, and write what is unwritten. Each of these waits is bounded."""
        await self.node.turns.drain(0)
        await self.node.admin.tenants.finish_erasing()
        await self._conversations.flush()
        await self._storage.accounts.flush()
        if self._storage.store:
            with suppress(TurnwardError):  # The actors are gone if we are being cancelled.
                await self._peers.announce()
            await self._storage.store.close()
        await self.node.admin.activity.flush()
        await self.node.admin.notifier.finish()

    async def _supervise(self, task_status: trio.TaskStatus[None]) -> None:
        def restarted(actor: str) -> None:
            self.node.admin.observers.announce(Notice("restarted", detail=actor))

        try:
            await supervise(self._actors.children, restarted, task_status=task_status)
        except TooManyCrashes as error:
            self.node.turns.stop_all(Stop.of(Failure("actor_stopped", f"Too many crashes. {error}.")))
            raise

    def _tell_the_guard(self) -> None:
        async def tell() -> None:
            with suppress(TurnwardError):  # It crashed, which its supervisor has reported.
                await self._actors.guard.ask(Reconsider(), None)

        self._nursery.start_soon(tell)


@asynccontextmanager
async def open_node(
    settings: Settings,
    transport: Transport | None = None,
    providers: Mapping[str, Provider] | None = None,
    hub: HubClient | None = None,
) -> AsyncIterator[Node]:
    async with background() as nursery:
        wiring = _Wiring(nursery, settings, transport, dict(providers or {}), hub)
        await wiring.start()
        try:
            yield wiring.node
        finally:
            with trio.CancelScope(shield=True):
                await wiring.stop()


def _check_provider(providers: Mapping[str, Provider], settings: Settings) -> None:
    require_provider(settings.verify.subagent_provider, providers)
