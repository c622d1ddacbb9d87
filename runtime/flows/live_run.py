"""A run that is going on, as its turns see it: what they are stopped with, and the budget that they share."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import trio
from cachetools import LRUCache

from turnward.actors.guard.steps.harnesses import agent_of, asks_for_a_summary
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
from turnward.protocol.conversation import Aside, ModelRequest
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.formats import is_paused
from turnward.protocol.formats.base import has_tools
from turnward.protocol.formats.messages.request import warms_the_cache
from turnward.protocol.records import TurnSummary
from turnward.protocol.results import Spend
from turnward.protocol.runs import RunLimits
from turnward.protocol.tenancy import SessionKey, TurnKey

NEARLY = 0.9
FINISH_NOW = (
    "The budget for this work is nearly used up, and you will be stopped when it is. Begin nothing new. "
    "Finish now: leave what you have changed in working order, and say what is done and what is left."
)
STOPPED_ON_THE_PAGE = Stop.of(Failure("cancelled", "It was stopped from the monitor."))
REMEMBERED = 4_096
SHOWN_SESSIONS = 50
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
        left = self.most[measure] - self.used[measure]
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


class _Sent(NamedTuple):
    agent: int | None
    has_tools: bool
    was_told: bool


class LiveRun:
    """Its turns are children of `work`, so stopping that stops them all before it returns."""

    def __init__(self, id: str, limits: RunLimits, on_bill: Callable[[Bill], None]) -> None:
        self.id = id
        self.whole = Turn()
        self.work = Turn(self.whole)
        """The command's part, which its checks follow."""
        self.budget = RunBudget(limits, self.work, on_bill)
        self.deadline = trio.current_time() + (limits.seconds or math.inf)
        self.is_stuck = False
        """The guard stopped its last reply."""
        self._nearly_out_of_time = trio.current_time() + NEARLY * (limits.seconds or math.inf)
        self._turns: LRUCache[TurnKey, _Sent] = LRUCache(REMEMBERED)
        self._sessions: LRUCache[SessionKey, None] = LRUCache(SHOWN_SESSIONS)
        self._told: LRUCache[int | None, None] = LRUCache(REMEMBERED)
        self._uses_tools = False
        self._was_stuck_with_tools = False

    @property
    def name_on_the_page(self) -> str:
        return f"run-{self.id}"

    @property
    def was_told_to_finish(self) -> bool:
        return bool(self._told)

    def has_taken_in(self, key: TurnKey) -> bool:
        return key in self._turns

    def standing_turns(self) -> list[TurnKey]:
        """It shows as running in each of its sessions, so that it can be stopped between two requests."""
        return [TurnKey(session, self.name_on_the_page) for session in self._sessions]

    def obey(self, cancelled: TurnKey) -> None:
        """A cancel of any of its turns ends it, even of one that has ended by the time that it comes."""
        if cancelled in self._turns or cancelled.name == self.name_on_the_page:
            self.whole.stop(STOPPED_ON_THE_PAGE)

    def require_running(self) -> None:
        if stop := self.work.stopped:
            raise TurnwardError("run_ended", f"The run has ended. {stop.error.message if stop.error else ''}")

    def take_in(self, key: TurnKey, request: ModelRequest) -> ModelRequest:
        """The request as it is to be sent. Near the limit, each agent is told once to finish."""
        acts = has_tools(request)
        self._uses_tools = self._uses_tools or acts
        agent = agent_of(request.original.headers) if request.original else None
        is_a_side_job = self._uses_tools and not acts
        is_due = self._is_near_its_limit() and agent not in self._told
        tell = is_due and not is_a_side_job and _can_be_told(request)
        self._turns[key] = _Sent(agent, acts, tell)
        self._sessions[key.session] = None
        if not tell:
            return request
        self._told[agent] = None
        return request.saying(Aside(FINISH_NOW))

    def note_ending(self, turn: TurnSummary) -> None:
        sent = self._turns.get(turn.key) or _Sent(None, False, False)
        if sent.was_told and turn.first_token_seconds is None:  # The model never took it in.
            self._told.pop(sent.agent, None)
        if turn.outcome == "guarded":
            self.is_stuck = True
            self._was_stuck_with_tools = sent.has_tools
        elif turn.outcome == "completed" and (sent.has_tools or not self._was_stuck_with_tools):
            self.is_stuck = False  # A side job, such as making a title, shows no recovery.

    def _is_near_its_limit(self) -> bool:
        return self.budget.is_nearly_used or trio.current_time() >= self._nearly_out_of_time


def _can_be_told(request: ModelRequest) -> bool:
    return not (asks_for_a_summary(request) or is_paused(request) or warms_the_cache(request))
