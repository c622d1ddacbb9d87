"""A tenant's quota as a budget. Its turns in one process share one tally, and the processes an account.

A process writes what its running turns have claimed to the account, and reads the others', each time that
they have claimed one more stride. So no process is more than a stride ahead of what the others can know.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from turnward.actors.turn.budget import NOTHING, Amount, Bill, Budget, Measure, PriceProspect
from turnward.protocol.errors import Failure, Stop
from turnward.protocol.settings import Quota
from turnward.runtime.state import StoreError

MARGIN_TOKENS = 32
"""By how much all of a tenant's requests together may pass its quota, so that its last tokens can be used."""
STRIDE_SHARE = 1 / 16
"""Of what is left, so that strides get shorter towards the end."""
SHORTEST_STRIDE = 16
LONGEST_STRIDE = 1_000
STORE_SECONDS = 1.0
"""How long a request waits for the account. Then it goes on by what was last known."""
STORE_REST_SECONDS = 5.0
"""How long the account is then left alone."""
_OF_A_QUOTA: tuple[Measure, ...] = ("tokens", "cost")


@dataclass(eq=False)
class TenantTally:
    """What one tenant has used of its period, as this process knows it."""

    period_ends: float = 0
    settled: Amount = NOTHING
    """By its turns that have ended."""
    elsewhere: Amount = NOTHING
    """By those that are running in other processes."""
    here: Amount = NOTHING
    unrecorded: Amount = NOTHING
    """The part of `here` that the account does not have yet."""
    recording: trio.Lock = field(default_factory=trio.Lock)
    rests_until: float = -math.inf

    def used(self, measure: Measure) -> float:
        return self.settled[measure] + self.elsewhere[measure] + self.here[measure]


Record = Callable[[Callable[[], Amount]], Awaitable[None]]
"""Brings the tally and the account into step. Once the tally is current, it asks what more to record."""


class QuotaBudget(Budget):
    """One turn under its tenant's quota. `used` is only that turn's part of the tally."""

    def __init__(
        self, quota: Quota, tally: TenantTally, record: Record, stop: Callable[[Stop], None]
    ) -> None:
        super().__init__(Amount.at_most(None, quota.tokens, quota.cost))
        self._tally = tally
        self._record = record
        self._stop = stop

    def require_some_left(self) -> None:
        """Refuse a new turn if those that have ended have used it all."""
        for measure in _OF_A_QUOTA:
            if self._tally.settled[measure] >= self.most[measure]:
                raise self.refuse(self.refusal(measure))

    def left(self, measure: Measure) -> float:
        return self.most[measure] - self._tally.used(measure)

    def add(self, more: Amount) -> None:
        super().add(more)
        self._tally.here += more
        self._tally.unrecorded += more

    def passed_by(self, more: Amount) -> Measure | None:
        for measure in _OF_A_QUOTA:
            margin = MARGIN_TOKENS * more[measure] / max(more.tokens, 1)
            is_one_too_many = more.calls and self.left(measure) <= 0
            if is_one_too_many or (more[measure] and more[measure] > self.left(measure) + margin):
                return measure
        return None

    def refusal(self, measure: Measure) -> Failure:
        limit = f"(quota.{measure} is {self.most[measure]:.12g})"
        why = f"has used its {measure} for this period {limit}"
        if self.left(measure) > 0:
            why = f"has only {self.left(measure):.6g} left for this period {limit}, and a request needs more"
        failure = quota_exceeded(why, max(self._tally.period_ends - time.time(), 1))
        # A turn that has begun to spend ends as at its own budget, with what it has paid for.
        return replace(failure, code="over_budget") if self.used.calls else failure

    async def prepare_for(self, more: Amount) -> None:
        if not self._needs_the_account(more):
            return
        tally = self._tally
        try:
            with trio.fail_after(STORE_SECONDS):
                async with tally.recording:
                    if self._needs_the_account(more):  # Another request may just have caught up.
                        await self._record(lambda: NOTHING if self.passed_by(more) else more)
        except (StoreError, trio.TooSlowError):  # Good work is not cut for an outage, which health reports.
            tally.rests_until = trio.current_time() + STORE_REST_SECONDS

    def require_a_price(self, model: str, prospect: PriceProspect) -> None:
        if prospect in ("unlikely", "none") and self.most.cost < math.inf:
            raise self.refuse(_no_price(model))

    def settle(self, claimed: Amount, bill: Bill) -> None:
        super().settle(claimed, bill)
        if bill.lacks_a_price and not bill.price_may_come and self.most.cost < math.inf:
            self._stop(Stop.of(_no_price(bill.model)))

    def _needs_the_account(self, more: Amount) -> bool:
        """It is also read before a refusal, since a claim elsewhere may have been given back."""
        if trio.current_time() < self._tally.rests_until:
            return False
        ahead = self._tally.unrecorded + more
        is_much = any(ahead[measure] > STRIDE_SHARE * self.left(measure) for measure in _OF_A_QUOTA)
        is_a_stride = ahead.tokens > (SHORTEST_STRIDE if is_much else LONGEST_STRIDE)
        return is_a_stride or self.passed_by(more) is not None


def quota_exceeded(why: str, wait: float) -> Failure:
    message = f"This tenant {why}. Try again in {math.ceil(wait)} s."
    return Failure("quota_exceeded", message, retry_after=math.ceil(wait))


def _no_price(model: str) -> Failure:
    message = (
        f"The model {model[:200]} has no price, so `quota.cost` cannot be kept. The operator can give it "
        "`prices` in the settings, of 0 if it is free."
    )
    return Failure("no_price", message)
