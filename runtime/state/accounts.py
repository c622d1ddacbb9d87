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
from itertools import count
from typing import NamedTuple

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import asdict, replace

from turnward.actors.turn.budget import MEASURES, Amount, Budget, Measure
from turnward.protocol import codec
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import Quota
from turnward.runtime.state import StoreError, StoreHealth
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

log = logging.getLogger("turnward")


class Totals(Struct):
    """A sum of turns and what they spent."""

    turns: int = 0
    tokens: int = 0
    cost: float = 0

    def add(self, spend: Spend) -> None:
        self.turns += 1
        self.tokens += spend.input_tokens + spend.output_tokens
        self.cost += spend.cost or 0


class Account(Struct):
    """One tenant's value in the vault."""

    period_ends: float = 0
    period: Totals = msgspec.field(default_factory=Totals)
    total: Totals = msgspec.field(default_factory=Totals)
    running: dict[str, float] = {}
    """When each turn's slot in the quota runs out."""
    billed: dict[str, int] = {}
    """By process, the number of its last bill. The one that wrote longest ago comes first."""


class QuotaBudget(Budget):
    """A tenant's period. A request goes out while any of it is left, and a reply is never cut for it."""

    def __init__(self, quota: Quota, account: Account) -> None:
        used = Amount(0, account.period.tokens, account.period.cost)
        super().__init__(Amount.at_most(None, quota.tokens, quota.cost), used)
        self._period_ends = account.period_ends

    def passed_by(self, more: Amount) -> Measure | None:
        used_up = (measure for measure in MEASURES if self.used[measure] >= self.most[measure])
        return next(used_up, None) if more.calls else None

    def refusal(self, measure: Measure) -> Failure:
        why = f"has used its {measure} for this period (quota.{measure} is {self.most[measure]:g})"
        failure = _refusal(why, max(self._period_ends - time.time(), 1))
        # A turn that has begun to spend ends as at its own budget, with what it has paid for.
        return replace(failure, code="over_budget") if self.used.calls else failure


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
        self._running: dict[str, set[str]] = {}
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

    async def enter(self, tenant: str, turn: str, quota: Quota, *, spends: bool) -> Budget:
        """Count a turn as running, or raise if the tenant is at its quota. Call `leave` either way.

        Returns the tenant's budget, as it stands for this turn.
        """
        slot = f"{self._name}:{turn}"
        budget = QuotaBudget(quota, Account())

        def admit(account: Account) -> None:
            nonlocal budget
            account.running.pop(slot, None)  # It is there if another process made us try again.
            if spends:
                _begin_period(account, quota)
            budget = QuotaBudget(quota, account)
            budget.require_room(Amount(calls=1))
            if len(account.running) >= (quota.turns or math.inf):
                raise TurnwardError.of(_refusal(f"has {len(account.running)} turns running (quota.turns)", 1))
            account.running[slot] = time.time() + SLOT_SECONDS
            self._running.setdefault(tenant, set()).add(slot)

        await self._write(tenant, admit)
        return budget

    def leave(self, tenant: str, turn: str, quota: Quota, spend: Spend | None) -> trio.Event | None:
        """Bill a turn, unless `spend` is None. It does not wait: the event is set when the vault has it."""
        slot = f"{self._name}:{turn}"
        if slot not in self._running.get(tenant, ()):
            return None
        self._running[tenant].remove(slot)
        if not self._running[tenant]:
            del self._running[tenant]
        if spend:
            bill = _Bill(next(self._numbers), quota, spend, trio.current_time())
            self._bills.setdefault(tenant, []).append(bill)
        return self._write_soon(tenant)

    async def read(self, tenant: str | None = None) -> dict[str, Account]:
        """One tenant's account, or everyone's, with what we have yet to write."""
        with self._health.watching():
            values = {tenant: await self._vault.get(tenant)} if tenant else await self._vault.values()
            return {name: self._with_ours(name, value) for name, value in values.items()}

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
                lost.add(bill.spend)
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

    async def _write(self, tenant: str, change: Callable[[Account], None] = lambda account: None) -> None:
        """Every write takes along our slots and our bills."""
        last_bill = 0

        def changed(value: bytes | None) -> bytes:
            nonlocal last_bill
            account = self._with_ours(tenant, value)
            last_bill = account.billed.get(self._name, 0)
            change(account)
            return msgspec.json.encode(account)

        with self._health.watching():
            await update(self._vault, tenant, changed, KEEP_SECONDS)
        if unwritten := [bill for bill in self._bills.pop(tenant, ()) if bill.number > last_bill]:
            self._bills[tenant] = unwritten

    def _with_ours(self, tenant: str, value: bytes | None) -> Account:
        account = _current(value)
        theirs = {slot: ends for slot, ends in account.running.items() if not slot.startswith(self._name)}
        account.running = theirs | dict.fromkeys(self._running.get(tenant, ()), time.time() + SLOT_SECONDS)
        for bill in self._bills.get(tenant, ()):
            if bill.number > account.billed.get(self._name, 0):
                _begin_period(account, bill.quota)
                account.period.add(bill.spend)
                account.total.add(bill.spend)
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
    if account.period_ends <= now:
        account.period = Totals()
    return account


def _begin_period(account: Account, quota: Quota) -> None:
    if account.period_ends <= time.time():
        account.period_ends = time.time() + quota.period_s


def _refusal(why: str, wait: float) -> Failure:
    message = f"This tenant {why}. Try again in {math.ceil(wait)} s."
    return Failure("quota_exceeded", message, retry_after=math.ceil(wait))
