"""Where a process keeps things, and so how it reaches the others: memory, SQLite, the hub or the broker."""

import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from turnward.actors.ledger import Ledger
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Limits, Settings
from turnward.runtime.cluster.cluster import Cluster, Link, StoreChanged
from turnward.runtime.cluster.hub import HubClient
from turnward.runtime.cluster.local import Neighbours
from turnward.runtime.settings.sources import default_home
from turnward.runtime.state import StoreError, StoreHealth
from turnward.runtime.state.accounts import Accounts
from turnward.runtime.state.aliases import MOST_IN_MEMORY, Aliases
from turnward.runtime.state.history import Histories
from turnward.runtime.state.journal import SqliteJournal, TurnJournal
from turnward.runtime.state.sqlite import SqliteBackend, SqliteVault
from turnward.runtime.state.store import Backend, Store
from turnward.runtime.state.vault import HistoryVault, ListedVault, MemoryVault, Vault

SWEEP_SECONDS = 5.0
RETRY_SECONDS = 0.5
QUIET_SECONDS = 0.9
"""A sweep cannot see one damaged value, so the calls too must have stopped failing."""
TENANTS_IN_MEMORY = 100_000


def histories_in_memory(limits: Limits) -> MemoryVault:
    return MemoryVault(limits.sessions, limits.history_bytes)


class Places(NamedTuple):
    """Where this process keeps each thing."""

    backend: Backend | None
    histories: HistoryVault
    saves: Vault
    """The histories again, for running turns. If a file is locked, nothing else waits behind these."""
    accounts: ListedVault
    aliases: Vault
    journal: TurnJournal | None
    directory: Vault | None
    """Of detached turns, if other processes can resume ours."""
    link: Link | None
    """To the processes beyond our hub that share these."""


def places_for(settings: Settings, node: str, hub: HubClient | None) -> Places:
    if settings.broker_url:
        places = _in_the_broker(settings.broker_url, settings.broker_prefix, node)
    else:
        places = _on_this_machine(settings, node, hub)
    if settings.history == "stored":
        return places
    return places._replace(histories=hub.vault("history") if hub else histories_in_memory(settings.limits))


def _on_this_machine(settings: Settings, node: str, hub: HubClient | None) -> Places:
    home = settings.home
    home_of_histories = home or str(default_home())
    has_neighbours = settings.history == "stored" and sys.platform == "linux"
    return Places(
        backend=SqliteBackend(home) if home else None,
        histories=SqliteVault(home_of_histories, "history"),
        saves=SqliteVault(home_of_histories, "history", lock_seconds=1),
        accounts=SqliteVault(home, "tenants") if home else MemoryVault(TENANTS_IN_MEMORY, 2**31),
        aliases=SqliteVault(home, "responses") if home else MemoryVault(MOST_IN_MEMORY, 2**31),
        journal=SqliteJournal(home) if home else None,
        directory=hub.vault("turn") if hub else None,
        link=Neighbours(home_of_histories, node) if has_neighbours else None,
    )


def _in_the_broker(url: str, prefix: str, node: str) -> Places:
    try:
        from turnward.runtime.cluster.broker import Broker, BrokerBackend, BrokerVault
        from turnward.runtime.cluster.broker_histories import BrokerHistories
        from turnward.runtime.cluster.broker_journal import BrokerJournal
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"A broker needs the extra `cluster`: {error}.") from None
    broker = Broker(url, prefix, node)
    vault = partial(BrokerVault, broker)
    return Places(
        backend=BrokerBackend(broker),
        histories=BrokerHistories(broker),
        saves=vault("history"),
        accounts=vault("tenant"),
        aliases=vault("response"),
        journal=BrokerJournal(broker),
        directory=vault("turn"),
        link=broker,
    )


class Storage:
    """The ledger's store and the vaults, and the health of each."""

    def __init__(
        self, nursery: trio.Nursery, settings: Settings, places: Places, ledger: Ledger, cluster: Cluster
    ) -> None:
        self._nursery = nursery
        history_health = StoreHealth("history")
        tenants_health = StoreHealth("tenants")
        aliases_health = StoreHealth("responses")
        self._vaults: dict[StoreHealth, Vault | TurnJournal] = {
            history_health: places.histories,
            tenants_health: places.accounts,
            aliases_health: places.aliases,
        }
        self.journal_health = StoreHealth("turns")
        if places.journal:
            self._vaults[self.journal_health] = places.journal
        self.histories = Histories(places.histories, places.saves, history_health, settings)
        self.shares_histories = settings.history == "stored"
        self.accounts = Accounts(nursery, places.accounts, tenants_health)
        self.aliases = Aliases(places.aliases, aliases_health)
        self.store = None
        if places.backend:
            tell_the_family = partial(cluster.tell_others, StoreChanged(), family_only=True)
            store = Store(ledger, places.backend, tell_the_family)
            self.store = store
            cluster.hear(StoreChanged, lambda changed: store.wake())

    async def start(self) -> None:
        if self.store:
            await self._nursery.start(self.store.run)
        for health, vault in self._vaults.items():
            self._nursery.start_soon(_keep_sweeping, vault, health)
        self._nursery.start_soon(self.accounts.keep_renewing)

    async def flush(self) -> None:
        if self.store:
            await self.store.flush()

    async def require_flushed(self) -> None:
        """Raise unless the store has every change to the ledger."""
        await self.flush()
        if self.store and self.store.health.error:
            raise StoreError(str(self.store.health.error))

    def problems(self) -> list[str]:
        notice = self.store.backend.notice if self.store else None
        problems = [*map(str, self._errors()), notice, self.accounts.problem]
        return [problem for problem in dict.fromkeys(problems) if problem]

    def status(self) -> dict[str, str]:
        """The state of the store in one word, for health, which anyone may read."""
        if not self.store:
            return {}
        name = self.store.backend.name
        errors = self._errors()
        if any(not error.damaged for error in errors) or self.accounts.problem:
            return {name: "down"}
        return {name: "damaged" if errors or self.store.backend.notice else "ok"}

    def _errors(self) -> list[StoreError]:
        healths = [self.store.health, *self._vaults] if self.store else self._vaults
        return [health.error for health in healths if health.error]


async def _keep_sweeping(vault: Vault | TurnJournal, health: StoreHealth) -> None:
    """Remove what has expired, now and then. This also finds trouble before a turn does, and its end."""
    while True:
        with suppress(StoreError):
            with health.watching():
                await vault.sweep()
            if trio.current_time() > health.failed_at + QUIET_SECONDS:
                health.recovered()
        due = trio.current_time() + SWEEP_SECONDS
        await trio.sleep(RETRY_SECONDS)
        while not health.error and trio.current_time() < due:
            await trio.sleep(RETRY_SECONDS)
