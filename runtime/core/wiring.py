"""Puts the parts of one process together, starts them in order, and stops them in reverse."""

import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from turnward.actors.kernel.supervisor import TooManyCrashes, supervise
from turnward.actors.kernel.tasks import background
from turnward.actors.ledger import Ledger, Table
from turnward.actors.upstream.completions import Upstream
from turnward.actors.upstream.pool import Transport
from turnward.protocol.calls import Clear, ListHits, Reconsider
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.records import Notice
from turnward.protocol.settings import Patch, Settings
from turnward.protocol.tenancy import MAX_TTL_SECONDS, Grant, bare, tenant_of
from turnward.runtime.agent.candidates import Provider, require_provider
from turnward.runtime.cluster.peers import Peers
from turnward.runtime.cluster.pipe import Changed
from turnward.runtime.cluster.siblings import Answerer, Siblings
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.crew import Crew
from turnward.runtime.core.engine import Engine
from turnward.runtime.core.making_way import MakingWay
from turnward.runtime.core.observers import Observers
from turnward.runtime.core.plan import Planner
from turnward.runtime.core.storage import Storage
from turnward.runtime.settings.overrides import Overrides
from turnward.runtime.state.accounts import Accounts
from turnward.runtime.state.history import Histories
from turnward.runtime.state.store import Store

REVOKED = Failure("unauthorized", "The token has been revoked.")


class Node:
    """The only thing that knows every part. A door takes from it those that it uses."""

    def __init__(
        self,
        nursery: trio.Nursery,
        settings: Settings,
        transport: Transport | None,
        providers: Mapping[str, Provider],
        siblings: Siblings | None,
    ) -> None:
        self.observers, self.ledger = Observers(), Ledger()
        self.overrides = Overrides(settings, self.ledger, partial(_check_provider, providers))
        self.upstream = Upstream(nursery, settings.limits, transport)
        self.crew = Crew(self.overrides.settings, self.upstream, self.ledger, self.observers.announce)
        name = siblings.node if siblings else uuid.uuid4().hex[:12]
        storage = self.storage = Storage.of(settings, name, siblings)
        self.conversations = Conversations(nursery, Histories(storage.histories, settings))
        self.accounts = Accounts(storage.accounts)
        planner = Planner(self.crew, self.conversations, providers)
        self.engine = Engine(
            nursery, self.overrides.settings, planner, self.conversations, self.accounts, self.observers
        )
        self.peers = Peers(name, self.engine.live, self.ledger, self.crew.guard, self.conversations.cut)
        self.store = Store(self.ledger, storage.backend, self._adopted) if storage.backend else None
        self.ledger.on_change = self._changed
        self._nursery, self.siblings = nursery, siblings
        if siblings and self.store:
            self.engine.preludes.append(MakingWay(siblings, self.engine, self.conversations).announce)
            self.store.on_written = partial(siblings.pipe.send, Changed())
            siblings.on_change, siblings.on_gone = self.store.wake, self.peers.forget

    @property
    def settings(self) -> Settings:
        return self.overrides.settings()

    def from_every_worker(self, topic: str, answer: Answerer) -> Callable[[bytes], Awaitable[list[bytes]]]:
        """Gives a function that asks this worker, and any others."""
        if self.siblings:
            self.siblings.answerers[topic] = answer

        async def ask(detail: bytes) -> list[bytes]:
            theirs = await self.siblings.poll(topic, detail) if self.siblings else []
            return [*filter(None, [await answer(detail)]), *theirs]

        return ask

    def configure(self, patch: Patch) -> None:
        """Change settings for every turn from now on. If any part is invalid, nothing changes."""
        self.overrides.change(patch)
        self._adopted("config")

    def revoke(self, tenant: str) -> None:
        """Every token that the tenant has now, and the turns that they started."""
        for name, at in list(self.ledger.rows("revoked").items()):
            if at < time.time() - MAX_TTL_SECONDS:  # Its tokens have all expired.
                self.ledger.delete("revoked", name)
        self.ledger.put("revoked", tenant, time.time())
        self._adopted("revoked")

    def is_revoked(self, grant: Grant) -> bool:
        return bool(grant.tenant and grant.issued <= self.ledger.rows("revoked").get(grant.tenant, 0))

    async def delete_session(self, session: str) -> None:
        """Its hits hold its text too."""
        await self.conversations.delete(session)
        await self.flush()
        own = (tenant_of(session), bare(session))
        hits = await self.crew.alarm.ask(ListHits(), None)
        await self.crew.alarm.ask(Clear([hit.id for hit in hits if (hit.tenant, hit.session) == own]), None)
        await self.flush()

    def require_room(self) -> None:
        """A gateway that is behind refuses newcomers, so that the turns that it has stay alive."""
        if (lag := self.upstream.pacer.lag) > self.settings.limits.lag_ms / 1000:
            message = f"The gateway is {lag:.1f} s behind its streams (limits.lag_ms). Try again soon."
            raise TurnwardError.of(Failure("busy", message, retry_after=math.ceil(2 * lag)))

    def problems(self) -> list[str]:
        lag = self.upstream.pacer.lag
        behind = (
            f"Streams are {lag:.1f} s behind. Add workers."
            if lag > self.settings.limits.lag_ms / 4000
            else None
        )
        stored = (self.store.problem, self.store.backend.notice) if self.store else ()
        return [*filter(None, (*stored, self.overrides.problem, behind))]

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
        if table == "revoked":
            for live in self.engine.live.values():
                if self.is_revoked(live.grant):
                    live.turn.stop(Stop.of(REVOKED))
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
    settings: Settings,
    transport: Transport | None = None,
    providers: Mapping[str, Provider] | None = None,
    siblings: Siblings | None = None,
) -> AsyncIterator[Node]:
    async with background() as nursery:
        node = Node(nursery, settings, transport, dict(providers or {}), siblings)
        await nursery.start(node.supervise)
        if node.store:
            await node.store.backend.start(nursery, node.store.wake)
            await nursery.start(node.store.run)
            nursery.start_soon(node.peers.keep_announcing)
        nursery.start_soon(node.storage.keep_sweeping)
        nursery.start_soon(node.accounts.keep_renewing)
        try:
            yield node
        finally:
            with trio.CancelScope(shield=True):
                await node.engine.drain(0)
                await node.conversations.flush()
                if node.store:
                    with suppress(TurnwardError):  # The actors are gone if we are being cancelled.
                        await node.peers.announce()
                    await node.flush()


def _check_provider(providers: Mapping[str, Provider], settings: Settings) -> None:
    require_provider(settings.verify.subagent_provider, providers)
