"""Which tokens are no longer good. A revocation goes straight to the other processes, and is stored."""

import time
from collections.abc import Mapping

import trio

from turnward.actors.ledger import Ledger
from turnward.protocol.codec import Ask
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.tenancy import MAX_TTL_SECONDS, Grant, TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.state.store import EVERY_TENANT, Store

RETRY_SECONDS = 1.0
REVOKED = Failure("unauthorized", "The token has been revoked.")


class _Revoked(Ask[None]):
    times: dict[str, float]


class _ListRevoked(Ask[dict[str, float]]):
    pass


class Revocations:
    """For each tenant, the time before which its tokens are no longer good."""

    def __init__(
        self, cluster: Cluster, ledger: Ledger, store: Store | None, live: Mapping[TurnKey, LiveTurn]
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._store = store
        self._live = live
        cluster.hear(_Revoked, lambda told: self._add(told.times))
        cluster.hear(_ListRevoked, lambda asked: dict(ledger.rows("revoked")))
        ledger.when_adopted("revoked", self._stop_revoked_turns)

    async def revoke(self, tenant: str) -> None:
        """Refuse every token that the tenant has now, and stop the turns that they started."""
        for name, at in list(self._ledger.rows("revoked").items()):
            if at < time.time() - MAX_TTL_SECONDS:  # Its tokens have all expired.
                self._ledger.delete("revoked", name)
        times = {tenant: time.time()}
        self._add(times)
        await self._cluster.ask_others(_Revoked(times))

    async def catch_up(self, task_status: trio.TaskStatus[None]) -> None:
        """Ask the others for revocations that they could not store. Any that is silent is asked again."""
        complete = await self._ask_the_others()
        task_status.started()
        while not complete:
            await trio.sleep(RETRY_SECONDS)
            complete = await self._ask_the_others()

    async def _ask_the_others(self) -> bool:
        answers = await self._cluster.ask_others(_ListRevoked())
        for times in answers.values:
            self._add(times)
        return answers.complete

    def require_current(self, grant: Grant) -> None:
        """Refuse a token unless it is known to be good. Only a stop is let past this."""
        self.require_unrevoked(grant)
        grant.require_unexpired()
        if grant.tenant and self._store and not self._store.is_known:
            message = "The gateway cannot read its store, so it cannot tell whether this token was revoked."
            raise TurnwardError("store_failed", message)

    def require_unrevoked(self, grant: Grant) -> None:
        if self._is_revoked(grant):
            raise TurnwardError.of(REVOKED)

    def _is_revoked(self, grant: Grant) -> bool:
        if not grant.tenant:
            return False
        times = self._ledger.rows("revoked")
        return bool(grant.issued <= max(times.get(grant.tenant, 0), times.get(EVERY_TENANT, 0)))

    def _add(self, times: Mapping[str, float]) -> None:
        for tenant, at in times.items():
            if at > self._ledger.rows("revoked").get(tenant, 0):
                self._ledger.put("revoked", tenant, at)
        self._stop_revoked_turns()

    def _stop_revoked_turns(self) -> None:
        for live in self._live.values():
            if self._is_revoked(live.grant):
                live.stop(Stop.of(REVOKED))
