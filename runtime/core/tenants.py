"""What the operator may do with tenants: mint and revoke their tokens, read their usage, and erase them."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import trio

from turnward.actors.kernel.turn import failure_from
from turnward.protocol.codec import Ask
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.tenancy import TenantUsage, TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.cluster.leases import DetachedTurns
from turnward.runtime.cluster.session_stops import SessionStops
from turnward.runtime.cluster.stops import Cancels, Revocations
from turnward.runtime.core.activity import Activity
from turnward.runtime.core.actors import Actors
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.storage import Storage
from turnward.runtime.core.tokens import Tokens
from turnward.runtime.flows.live import LiveTurn

log = logging.getLogger("turnward")

ERASED = Stop.of(Failure("cancelled", "The turn's tenant was erased."))


class _StopTenant(Ask[None]):
    tenant: str


class _ForgetTenant(Ask[None]):
    tenant: str


@dataclass(frozen=True)
class Tenants:
    """The gateway's routes and Python's methods for tenants both come here."""

    tokens: Tokens
    revocations: Revocations
    _live: Mapping[TurnKey, LiveTurn]
    _detached: DetachedTurns
    _cancels: Cancels
    _stops: SessionStops
    _conversations: Conversations
    _actors: Actors
    _activity: Activity
    _storage: Storage
    _cluster: Cluster
    _nursery: trio.Nursery
    _erasing: set[trio.Event] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._cluster.answer(_StopTenant, lambda asked: self._stop(asked.tenant))
        self._cluster.answer(_ForgetTenant, lambda asked: self._forget(asked.tenant))

    async def finish_erasing(self) -> None:
        """Wait, at shutdown, for what callers who have gone had begun. Each step is bounded."""
        for done in list(self._erasing):
            await done.wait()

    async def usage(self, tenant: str | None) -> dict[str, TenantUsage]:
        return await self._storage.accounts.usage(tenant)

    async def erase(self, tenant: str) -> None:
        """Remove all that is kept of a tenant. It raises unless that is known to be done everywhere.

        It goes on if its caller is cancelled, as a tool is that erases the tenant of its own turn.
        """
        failures: list[Failure] = []
        done = trio.Event()

        async def every_step() -> None:
            try:
                for step in self._steps_of_erasing(tenant):
                    failures.extend(await _failures_of(step, tenant))
            except trio.Cancelled:
                failures.append(Failure("shutdown", "The runtime stopped before the tenant was erased."))
                log.error("a tenant was not wholly erased", extra={"tenant": tenant, "cause": "shutdown"})
                raise
            finally:
                self._erasing.remove(done)
                done.set()

        self._erasing.add(done)
        self._nursery.start_soon(every_step)
        await done.wait()
        if failures:
            raise TurnwardError.of(failures[0])

    def _steps_of_erasing(self, tenant: str) -> list[Callable[[], Awaitable[None]]]:
        """Every process first stops writing, then what they share is removed, and last their own copies."""
        return [
            partial(self.revocations.revoke, tenant),
            partial(self._everywhere, _StopTenant(tenant)),
            partial(self._storage.histories.erase_tenant, tenant),
            partial(self._storage.accounts.erase, tenant),
            partial(self._activity.erase, tenant),
            partial(self._everywhere, _ForgetTenant(tenant)),
            self._storage.require_flushed,
        ]

    async def _everywhere(self, step: Ask[None]) -> None:
        if not (await self._cluster.ask_all(step)).complete:
            message = "It is erased here, but a worker or node that may hold some did not answer. Try again."
            raise TurnwardError("busy", message)

    async def _stop(self, tenant: str) -> None:
        """When this returns, nothing of the tenant's is on its way from this process to a store."""
        self.revocations.hold_back(tenant)
        running = [live for live in self._live.values() if live.grant.tenant == tenant]
        for live in running:
            live.stop(ERASED)
        for live in running:
            await live.life.wait_for_the_end()
        await self._activity.forget(tenant)
        await self._conversations.settled_for(tenant)
        await self._storage.accounts.settled(tenant)

    async def _forget(self, tenant: str) -> None:
        try:
            self._detached.forget(lambda session: session.tenant == tenant)
            self._cancels.forget(tenant)
            self._stops.forget(tenant)
            await self._activity.forget(tenant)
            await self._storage.flush()  # A process that only shares the store may have recorded hits too.
            await self._actors.forget(tenant)
            await self._storage.flush()
            if not self._storage.shares_histories:
                await self._storage.histories.erase_tenant(tenant)
        finally:
            self.revocations.let_in(tenant)


async def _failures_of(step: Callable[[], Awaitable[None]], tenant: str) -> list[Failure]:
    """A step that fails does not keep the others from removing what they can."""
    try:
        await step()
    except Exception as raised:
        failure = failure_from(raised)
        log.error("a tenant was not wholly erased", extra={"tenant": tenant, "cause": failure.message})
        return [failure]
    return []
