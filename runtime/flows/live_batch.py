"""A batch that is going on, as its turns see it: what stops them all, and what they share."""

import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.budget import Budget
from turnward.actors.turn.model_turn import CompletionJob
from turnward.actors.upstream.backoff import SharedBackOff, with_retries
from turnward.actors.upstream.client import Upstream
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.results import Spend, Usage
from turnward.protocol.runs import RunLimits
from turnward.protocol.settings import Target
from turnward.runtime.flows.run_budget import RunBudget


class LiveBatch:
    """Its turns descend from `work`, so stopping that stops them all. They get their completions from it."""

    is_dry_run = False

    def __init__(self, upstream: Upstream, max_cost: float | None) -> None:
        self.work = Turn()
        self.spent = Spend()
        """By the turns that have ended. In a dry run it is what they would spend."""
        self._has_no_price = False
        self.budget = RunBudget(RunLimits(cost=max_cost), self.work, lambda bill: None)
        self.budgets: list[Budget] = [self.budget] if max_cost else []
        self._upstream = upstream
        self._back_offs: defaultdict[tuple[str, str], SharedBackOff] = defaultdict(SharedBackOff)

    @property
    def is_partly_priced(self) -> bool:
        return self._has_no_price and self.spent.cost is not None

    def note(self, usage: Usage) -> None:
        """Add what a turn spent to the totals."""
        self.spent.add(usage)
        if any(part.cost is None and part.input_tokens for part in (usage.generator, usage.verifier)):
            self._has_no_price = True

    async def complete(self, targets: list[Target], job: CompletionJob) -> None:
        back_off = self._back_offs[targets[0].base_url, targets[0].model]
        ask_the_servers = partial(self._upstream.ask_each, targets, job)
        try:
            await with_retries(partial(back_off.ask, ask_the_servers, job), job)
        except TurnwardError as error:
            if _would_fail_every_row(error.failure):
                self.work.stop(Stop.of(error.failure.brief()))
            raise


def _would_fail_every_row(failure: Failure) -> bool:
    """A wrong key would, or an empty account. A 400 or a 403 may be for one row, unless it blames the key."""
    blames_the_key = re.search(r"api.?key|credential|authenticat", failure.message, re.IGNORECASE)
    is_a_wrong_key = failure.status == 401 or (failure.status in (400, 403) and blames_the_key)
    return bool(is_a_wrong_key) or failure.code == "out_of_credit"


class BatchRow(NamedTuple):
    """The row that a turn answers, as JSON, and its batch."""

    batch: LiveBatch
    data: bytes
