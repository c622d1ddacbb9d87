"""What each tenant is running and has spent, shared by all who share the vault.

A turn's usage is kept here until the vault has it. A write whose fate is unknown can be made again, because
each bill has a number, and an account notes the last that it has taken from each process.
"""

import logging
import math
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import asdict

from turnward.actors.turn.budget import NOTHING, Amount, Budget
from turnward.protocol import codec
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import Quota
from turnward.protocol.tenancy import TenantUsage, Totals
from turnward.runtime.state import StoreError, StoreHealth
from turnward.runtime.state.quota_budget import QuotaBudget, TenantTally, quota_exceeded
from turnward.runtime.state.vault import ListedVault, update

RENEW_SECONDS = 5.0
"""How often a running turn's place in its quota is renewed."""
SLOT_SECONDS = 20.0
"""A dead node's turns stop counting when their slot runs out."""
KEEP_SECONDS = 400 * 86_400
RETRY_SECONDS = 0.5
OVERDUE_SECONDS = 1.0
FLUSH_SECONDS = 6.0
MAX_WRITERS = 256
NO_TENANT = ""
"""The account of an embedded runtime's turns that name no tenant."""

log = logging.getLogger("turnward")


class _UnderWay(Struct):
    """What the running turns of one process have claimed."""

    tokens: float
    cost: float
    ends: float
    """It stops counting then, as their slots do, unless the process renews it."""


class Account(Struct):
    """One tenant's value in the vault."""

    period_ends: float = 0
    period: Totals = msgspec.field(default_factory=Totals)
    total: Totals = msgspec.field(default_factory=Totals)
    running: dict[str, float] = {}
    """When each turn's slot in the quota runs out."""
    billed: dict[str, int] = {}
    """By process, the number of its last bill. The one that wrote longest ago comes first."""
    under_way: dict[str, _UnderWay] = {}
    """By process."""


class _Bill(NamedTuple):
    number: int
    quota: Quota
    spend: Spend
    made_at: float


class Accounts:
    """Holds tenants to their quotas, and bills their turns."""

    def __init__(self, nursery: trio.Nursery, vault: ListedVault, health: StoreHealth) -> None:
        self._nursery = nursery
        self._vault = vault
        self._health = health
        self._name = uuid.uuid4().hex[:12]
        self._numbers = count(1)
        self._running: dict[str, dict[str, QuotaBudget]] = {}
        """By tenant and slot."""
        self._tallies: WeakValueDictionary[str, TenantTally] = WeakValueDictionary()
        """Each is held by the budgets of its tenant's turns."""
        self._bills: dict[str, list[_Bill]] = {}
        """Bounded by the turns that were running, since no turn starts while its account is unwritable."""
        self._next_write: dict[str, trio.Event] = {}
        self._being_written: set[str] = set()

    @property
    def problem(self) -> str | None:
        oldest = min((bills[0].made_at for bills in self._bills.values()), default=math.inf)
        if trio.current_time() < oldest + OVERDUE_SECONDS:
            return None
        return f"The usage of {sum(map(len, self._bills.values()))} turns is waiting to be written."

    async def enter(
        self, tenant: str, turn: str, quota: Quota, stop: Callable[[Stop], None], *, spends: bool
    ) -> Budget:
        """Count a turn as running, or raise if the tenant is at its quota. Call `leave` either way.

        Returns the budget that its requests are to claim from.
        """
        slot = f"{self._name}:{turn}"
        tally = self._tallies.setdefault(tenant, TenantTally())
        budget = QuotaBudget(quota, tally, partial(self._record, tenant), stop)

        def admit(account: Account) -> None:
            account.running.pop(slot, None)  # It is there if another process made us try again.
            if spends:
                _begin_period(account, quota)
            tally.period_ends = account.period_ends
            budget.require_some_left()
            if len(account.running) >= (quota.turns or math.inf):
                why = f"has {len(account.running)} turns running (quota.turns)"
                raise TurnwardError.of(quota_exceeded(why, 1))
            account.running[slot] = time.time() + SLOT_SECONDS
            self._running.setdefault(tenant, {})[slot] = budget

        await self._write(tenant, admit)
        return budget

    def leave(self, tenant: str, turn: str, quota: Quota, spend: Spend | None) -> trio.Event | None:
        """Bill a turn, unless `spend` is None. It does not wait: the event is set when the vault has it."""
        slot = f"{self._name}:{turn}"
        if slot not in self._running.get(tenant, ()):
            return None
        budget = self._running[tenant].pop(slot)
        if not self._running[tenant]:
            del self._running[tenant]
        tally = self._tallies[tenant]
        tally.here -= budget.used
        if spend:
            tally.settled += Amount.of(spend)
            bill = _Bill(next(self._numbers), quota, spend, trio.current_time())
            self._bills.setdefault(tenant, []).append(bill)
        return self._write_soon(tenant)

    async def usage(self, tenant: str | None = None) -> dict[str, TenantUsage]:
        """One tenant's, or everyone's, with what we have yet to write."""
        with self._health.watching():
            values = {tenant: await self._vault.get(tenant)} if tenant else await self._vault.values()
            accounts = {name: self._with_ours(name, value) for name, value in values.items()}
        return {
            name: TenantUsage(account.period_ends, account.period, account.total, len(account.running))
            for name, account in accounts.items()
        }

    async def settled(self, tenant: str) -> None:
        """Until the vault has our bills for a tenant."""
        if tenant not in self._being_written:
            return
        with trio.move_on_after(FLUSH_SECONDS):
            await self._write_soon(tenant).wait()
            return
        raise StoreError("The tenant's account cannot be written.")

    async def erase(self, tenant: str) -> None:
        with self._health.watching():
            await update(self._vault, tenant, lambda old: None, KEEP_SECONDS)

    async def keep_renewing(self) -> None:
        while True:
            await trio.sleep(RENEW_SECONDS)
            for tenant in self._running:
                self._write_soon(tenant)

    async def flush(self) -> None:
        """Write what is left, at shutdown.

        What cannot be written goes to the log, so it is not lost unseen.
        """
        with trio.move_on_after(FLUSH_SECONDS):
            for tenant in {*self._bills, *self._being_written}:
                with suppress(StoreError):
                    await self._write(tenant)
        for tenant, bills in self._bills.items():
            lost = Totals()
            for bill in bills:
                _add(lost, bill.spend)
            log.error("usage could not be stored", extra={"tenant": tenant, **asdict(lost)})

    def _write_soon(self, tenant: str) -> trio.Event:
        if tenant not in self._being_written:
            self._being_written.add(tenant)
            self._nursery.start_soon(self._keep_writing, tenant)
        return self._next_write.setdefault(tenant, trio.Event())

    async def _keep_writing(self, tenant: str) -> None:
        """Turns that end together share one write."""
        while tenant in self._next_write:
            written = self._next_write.pop(tenant)
            while not written.is_set():
                try:
                    await self._write(tenant)
                    written.set()
                except StoreError:
                    await trio.sleep(RETRY_SECONDS)
        self._being_written.remove(tenant)

    async def _record(self, tenant: str, more: Callable[[], Amount]) -> None:
        await self._write(tenant, about_to_claim=more)

    async def _write(
        self,
        tenant: str,
        change: Callable[[Account], None] = lambda account: None,
        about_to_claim: Callable[[], Amount] = lambda: NOTHING,
    ) -> None:
        """Every write takes along our slots, our bills and our claims, and brings the tally up to date."""
        tally = self._tallies.setdefault(tenant, TenantTally())
        last_bill = 0
        recorded = NOTHING

        def changed(value: bytes | None) -> bytes:
            nonlocal last_bill, recorded
            account = self._with_ours(tenant, value)
            last_bill = account.billed.get(self._name, 0)
            account.under_way.pop(self._name, None)
            _bring_up_to_date(tally, account)
            change(account)
            more = about_to_claim()
            recorded = tally.unrecorded + more
            if tenant in self._running and (claimed := tally.here + more).tokens:
                ends = time.time() + SLOT_SECONDS
                account.under_way[self._name] = _UnderWay(claimed.tokens, claimed.cost, ends)
            return msgspec.json.encode(account)

        with self._health.watching():
            await update(self._vault, tenant, changed, KEEP_SECONDS)
        tally.unrecorded -= recorded
        if unwritten := [bill for bill in self._bills.pop(tenant, ()) if bill.number > last_bill]:
            self._bills[tenant] = unwritten

    def _with_ours(self, tenant: str, value: bytes | None) -> Account:
        account = _current(value)
        theirs = {slot: ends for slot, ends in account.running.items() if not slot.startswith(self._name)}
        account.running = theirs | dict.fromkeys(self._running.get(tenant, ()), time.time() + SLOT_SECONDS)
        for bill in self._bills.get(tenant, ()):
            if bill.number > account.billed.get(self._name, 0):
                _begin_period(account, bill.quota)
                _add(account.period, bill.spend)
                _add(account.total, bill.spend)
                account.billed.pop(self._name, None)
                account.billed[self._name] = bill.number
        if len(account.billed) > MAX_WRITERS:
            del account.billed[next(iter(account.billed))]
        return account


def _current(value: bytes | None) -> Account:
    try:
        account: Account = codec.decode(value or b"{}", Account)
    except TurnwardError:
        raise StoreError("A tenant's account is damaged.", damaged=True) from None
    now = time.time()
    account.running = {slot: ends for slot, ends in account.running.items() if ends > now}
    account.under_way = {name: claimed for name, claimed in account.under_way.items() if claimed.ends > now}
    if account.period_ends <= now:
        account.period = Totals()
    return account


def _begin_period(account: Account, quota: Quota) -> None:
    if account.period_ends <= time.time():
        account.period_ends = time.time() + quota.period_s


def _bring_up_to_date(tally: TenantTally, account: Account) -> None:
    tally.period_ends = account.period_ends
    tally.settled = Amount(0, account.period.tokens, account.period.cost)
    tally.elsewhere = sum((Amount(0, one.tokens, one.cost) for one in account.under_way.values()), NOTHING)


def _add(totals: Totals, spend: Spend) -> None:
    totals.turns += 1
    totals.tokens += spend.input_tokens + spend.output_tokens
    totals.cost += spend.cost or 0
