"""What a door may do for the operator: change settings, manage tenants, and see how the runtime is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnward.actors.upstream.client import Upstream
from turnward.protocol.records import Notice, RouteHealth, TurnSummary
from turnward.protocol.settings import Patch, Settings
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.cluster.revocations import Revocations
from turnward.runtime.core.observers import Observers
from turnward.runtime.core.storage import Storage
from turnward.runtime.flows.live import LiveTurn
from turnward.runtime.settings.overrides import Overrides
from turnward.runtime.state.accounts import Account


@dataclass(frozen=True)
class Admin:
    """What a door may do for the operator: change settings, manage tenants, and see how the runtime is."""

    observers: Observers
    revocations: Revocations
    cluster: Cluster
    _overrides: Overrides
    _storage: Storage
    _upstream: Upstream
    _live: Mapping[TurnKey, LiveTurn]

    def settings(self) -> Settings:
        return self._overrides.settings()

    def changed_settings(self) -> Mapping[str, Any]:
        """The settings that were changed at run time, by dotted key."""
        return self._overrides.changes()

    def configure(self, patch: Patch) -> None:
        """Change settings for every turn from now on. If any part is invalid, nothing changes."""
        self._overrides.change(patch)
        self.observers.announce(Notice("changed"))

    async def usage(self, tenant: str | None) -> dict[str, Account]:
        return await self._storage.accounts.read(tenant)

    async def flush(self) -> None:
        await self._storage.flush()

    def count_running(self) -> int:
        return len(self._live)

    def running(self) -> list[TurnSummary]:
        return [live.summary() for live in self._live.values()]

    def routes(self) -> list[RouteHealth]:
        return [RouteHealth(server.name, server.failure) for server in self._upstream.health()]

    def lag(self) -> float:
        return self._upstream.pacer.lag

    def store_status(self) -> dict[str, str]:
        return self._storage.status()

    def problems(self) -> list[str]:
        problems = [*self._storage.problems(), self.cluster.problem, self._overrides.problem]
        if self.lag() > self.settings().limits.lag_ms / 4000:
            problems.append(f"Streams are {self.lag():.1f} s behind. Add workers.")
        return [problem for problem in problems if problem]
