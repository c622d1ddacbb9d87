"""What each tenant is running and has spent, shared by all who share the vault."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import trio
from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import Quota
from turnward.runtime.state.vault import ListedVault, update

RENEW_SECONDS, LEASE_SECONDS = 5.0, 20.0
"""A dead node's turns stop counting when their lease runs out."""
KEEP_SECONDS = 400 * 86_400


class Tab(Struct):
    turns: int = 0
    tokens: int = 0
    cost: float = 0


class Account(Struct):
    period_ends: float = 0
    period: Tab = msgspec.field(default_factory=Tab)
    total: Tab = msgspec.field(default_factory=Tab)
    running: dict[str, float] = {}
    """When each turn's lease ends."""


class Accounts:
    def __init__(self, vault: ListedVault) -> None:
        self._vault = vault
        self._ours: dict[str, set[str]] = defaultdict(set)

    async def enter(self, tenant: str, lease: str, quota: Quota) -> None:
        """Raises if the tenant is at its quota. Call `leave` either way."""

        def admit(account: Account) -> None:
            _begin_period(account, quota)
            wait = account.period_ends - time.time()
            for what, spent, most in [
                ("tokens", account.period.tokens, quota.tokens),
                ("cost", account.period.cost, quota.cost),
            ]:
                if most is not None and spent >= most:
                    raise _refusal(f"has used its {what} for this period (quota.{what} is {most:g})", wait)
            if len(account.running) >= (quota.turns or math.inf):
                raise _refusal(f"has {len(account.running)} turns running (quota.turns)", 1)
            account.running[lease] = time.time() + LEASE_SECONDS

        with trio.CancelScope(shield=True):  # So that we know whether the lease was taken.
            await self._change(tenant, admit)
            self._ours[tenant].add(lease)

    async def leave(self, tenant: str, lease: str, quota: Quota, spend: Spend) -> None:
        def settle(account: Account) -> None:
            _begin_period(account, quota)
            account.running.pop(lease, None)
            for tab in (account.period, account.total):
                tab.turns += 1
                tab.tokens += spend.input_tokens + spend.output_tokens
                tab.cost += spend.cost or 0

        entered = lease in self._ours[tenant]
        self._ours[tenant].discard(lease)
        if not self._ours[tenant]:
            del self._ours[tenant]
        if entered or spend.calls:
            await self._change(tenant, settle)

    async def read(self, tenant: str | None = None) -> dict[str, Account]:
        """One tenant's, or everyone's."""
        if tenant:
            return {tenant: _current(await self._vault.get(tenant))}
        return {name: _current(value) for name, value in (await self._vault.values()).items()}

    async def keep_renewing(self) -> None:
        def renew(tenant: str, account: Account) -> None:
            account.running |= dict.fromkeys(self._ours.get(tenant, ()), time.time() + LEASE_SECONDS)

        while True:
            await trio.sleep(RENEW_SECONDS)
            for tenant in list(self._ours):
                with suppress(TurnwardError):  # The turns that enter and leave report it.
                    await self._change(tenant, partial(renew, tenant))

    async def _change(self, tenant: str, change: Callable[[Account], None]) -> None:
        def changed(value: bytes | None) -> bytes:
            change(account := _current(value))
            return msgspec.json.encode(account)

        await update(self._vault, tenant, changed, KEEP_SECONDS)


def _current(value: bytes | None) -> Account:
    account: Account = codec.decode(value or b"{}", Account)
    now = time.time()
    account.running = {lease: ends for lease, ends in account.running.items() if ends > now}
    if account.period_ends <= now:
        account.period = Tab()
    return account


def _begin_period(account: Account, quota: Quota) -> None:
    if account.period_ends <= time.time():
        account.period_ends = time.time() + quota.period_s


def _refusal(why: str, wait: float) -> TurnwardError:
    message = f"This tenant {why}. Try again in {math.ceil(wait)} s."
    return TurnwardError.of(Failure("quota_exceeded", message, retry_after=math.ceil(wait)))
