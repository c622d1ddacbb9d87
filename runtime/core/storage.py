"""Where a node keeps things: in memory, in SQLite under its home, or in the broker."""

import logging
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Limits, Settings
from turnward.runtime.cluster.mail import Reach
from turnward.runtime.cluster.siblings import HubVault, Siblings
from turnward.runtime.state.sqlite import Sqlite
from turnward.runtime.state.sqlite_vault import SqliteVault
from turnward.runtime.state.store import Backend
from turnward.runtime.state.vault import ListedVault, MemoryVault, Vault

log = logging.getLogger("turnward")

SWEEP_SECONDS = 60
TENANTS_IN_MEMORY = 100_000


def default_home() -> Path:
    return platformdirs.user_state_path("turnward")


def histories_in_memory(limits: Limits) -> MemoryVault:
    return MemoryVault(limits.sessions, limits.history_bytes)


@dataclass
class Storage:
    backend: Backend | None
    histories: Vault
    accounts: ListedVault
    reach: Reach | None = None

    @classmethod
    def of(cls, settings: Settings, node: str, siblings: Siblings | None) -> "Storage":
        home = settings.home
        if settings.broker_url:
            storage = _in_the_broker(settings.broker_url, settings.broker_prefix, node)
        else:
            storage = cls(
                Sqlite(home) if home else None,
                SqliteVault(home or str(default_home()), "history"),
                SqliteVault(home, "tenants") if home else MemoryVault(TENANTS_IN_MEMORY, 2**31),
            )
        if settings.history == "memory":
            storage.histories = (
                HubVault(siblings, "history") if siblings else histories_in_memory(settings.limits)
            )
        if siblings and not storage.reach:
            storage.reach = Reach(siblings, HubVault(siblings, "turn"))
        return storage

    async def keep_sweeping(self) -> None:
        while True:
            try:
                await self.histories.sweep()
                await self.accounts.sweep()
            except TurnwardError as error:
                log.error("what has expired could not be removed", extra={"cause": str(error)})
            await trio.sleep(SWEEP_SECONDS)


def _in_the_broker(url: str, prefix: str, node: str) -> Storage:
    try:
        from turnward.runtime.cluster.backend import BrokerBackend
        from turnward.runtime.cluster.broker import Broker
        from turnward.runtime.cluster.broker_vault import BrokerVault
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"A broker needs the extra `cluster`: {error}.") from None
    broker = Broker(url, prefix, node)
    reach = Reach(broker, BrokerVault(broker, "turn"))
    return Storage(
        BrokerBackend(broker), BrokerVault(broker, "history"), BrokerVault(broker, "tenant"), reach
    )
