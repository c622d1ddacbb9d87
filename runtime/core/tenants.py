"""What the operator may do with tenants: mint and revoke their tokens, read their usage, and erase them."""

from collections.abc import Mapping
from dataclasses import dataclass

from turnward.protocol.codec import Ask
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.tenancy import TenantUsage, TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.cluster.leases import DetachedTurns
from turnward.runtime.cluster.stops import Cancels, Revocations
from turnward.runtime.core.activity import Activity
from turnward.runtime.core.actors import Actors
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.storage import Storage
from turnward.runtime.core.tokens import Tokens
from turnward.runtime.flows.live import LiveTurn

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
    _conversations: Conversations
    _actors: Actors
    _activity: Activity
    _storage: Storage
    _cluster: Cluster

    def __post_init__(self) -> None:
        self._cluster.answer(_StopTenant, lambda asked: self._stop(asked.tenant))
        self._cluster.answer(_ForgetTenant, lambda asked: self._forget(asked.tenant))

    async def usage(self, tenant: str | None) -> dict[str, TenantUsage]:
        return await self._storage.accounts.usage(tenant)

    async def erase(self, tenant: str) -> None:
        """Remove all that is kept of a tenant. It raises unless that is known to be done everywhere.

        Every process first stops writing, then what they share is removed, and last their own copies of it.
        """
        await self.revocations.revoke(tenant)
        stopped = await self._cluster.ask_all(_StopTenant(tenant))
        await self._storage.histories.erase_tenant(tenant)
        await self._storage.accounts.erase(tenant)
        await self._activity.erase(tenant)
        forgotten = await self._cluster.ask_all(_ForgetTenant(tenant))
        await self._storage.require_flushed()
        if not (stopped.complete and forgotten.complete):
            message = "It is erased here, but a worker or node that may hold some did not answer. Try again."
            raise TurnwardError("busy", message)

    async def _stop(self, tenant: str) -> None:
        """When this returns, nothing of the tenant's is on its way from this process to a store."""
        running = [live for live in self._live.values() if live.grant.tenant == tenant]
        for live in running:
            live.stop(ERASED)
        for live in running:
            await live.life.wait_for_the_end()
        await self._conversations.settled_for(tenant)
        await self._storage.accounts.settled(tenant)
        await self._activity.forget(tenant)

    async def _forget(self, tenant: str) -> None:
        self._detached.forget(lambda session: session.tenant == tenant)
        self._cancels.forget(tenant)
        if not self._storage.shares_histories:
            await self._storage.histories.erase_tenant(tenant)
        await self._activity.forget(tenant)
        await self._storage.flush()  # A process that only shares the store may have recorded hits too.
        await self._actors.forget(tenant)
        await self._storage.flush()
