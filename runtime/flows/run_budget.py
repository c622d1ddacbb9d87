"""The budget that all the requests of a run share."""

import math
from collections import deque
from collections.abc import Callable

from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.budget import (
    MEASURES,
    MOST_AWAITING_A_PRICE,
    NOTHING,
    Amount,
    Bill,
    Budget,
    CostReport,
    Measure,
    no_price,
    weight_of,
)
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.runs import RunLimits

NEARLY = 0.9
_FLAGS: dict[Measure, str] = {"calls": "--max-requests", "tokens": "--max-tokens", "cost": "--max-cost"}


class RunBudget(Budget):
    """The `--max-*` limits. Whatever does not fit ends the whole run."""

    def __init__(self, limits: RunLimits, work: Turn, on_bill: Callable[[Bill], None]) -> None:
        super().__init__(Amount.at_most(limits.requests, limits.tokens, limits.cost))
        self._work = work
        self._on_bill = on_bill
        self._last_two = deque([NOTHING, NOTHING], maxlen=2)
        self._awaiting_a_price: list[Bill] = []

    def refusal(self, measure: Measure) -> Failure:
        message = f"The run reached {_FLAGS[measure]} ({self.most[measure]:.12g})."
        left = self.left(measure)
        if left > self.most[measure] / 100:
            message += f" Only {round(left, 6):.12g} was left, and the next request needed more."
        return Failure("over_budget", message)

    def refuse(self, failure: Failure) -> TurnwardError:
        self._work.stop(Stop("over_budget", failure))
        return super().refuse(failure)

    def settle(self, claimed: Amount, bill: Bill) -> None:
        super().settle(claimed, bill)
        self._on_bill(bill)
        self._last_two.append(Amount.of(bill.spend))
        if bill.source:
            self._price_earlier_bills(bill)
        elif bill.price_may_come and len(self._awaiting_a_price) < MOST_AWAITING_A_PRICE:
            self._awaiting_a_price.append(bill)
        elif bill.lacks_a_price and self.most.cost < math.inf:
            self.refuse(no_price(bill.model))
        if measure := self.passed_by(NOTHING):
            self.refuse(self.refusal(measure))

    @property
    def is_nearly_used(self) -> bool:
        """Nine tenths are gone, or the next request may be the last that fits.

        One dear request, such as the first with a long prompt that is then cached, says little of the next.
        """
        tokens = min(bill.tokens for bill in self._last_two)
        cost = min(bill.cost for bill in self._last_two)
        nine_tenths = any(self.used[measure] >= NEARLY * self.most[measure] for measure in MEASURES)
        return nine_tenths or bool(self.passed_by(Amount(2, 2 * tokens, 2 * cost)))

    def left_unpriced(self) -> Failure | None:
        """Why the limit on cost may not have been kept, if a price that was awaited never came."""
        is_in_doubt = self._awaiting_a_price and self.most.cost < math.inf
        return no_price(self._awaiting_a_price[0].model) if is_in_doubt else None

    def _price_earlier_bills(self, priced: Bill) -> None:
        earlier = [bill for bill in self._awaiting_a_price if bill.model == priced.model]
        if not (earlier and priced.spend.cost is not None and weight_of(priced.spend)):
            return
        self._awaiting_a_price = [bill for bill in self._awaiting_a_price if bill.model != priced.model]
        report = CostReport.of(priced.spend.cost, weight_of(priced.spend))
        for bill in earlier:
            cost = report.estimate(weight_of(bill.spend))
            self.used += Amount(cost=cost)
            self._on_bill(priced._replace(purpose=bill.purpose, spend=Spend(cost=cost, estimated=True)))
