"""A run that is going on, as its turns see it: what they are stopped with, and what they count against."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import trio
from cachetools import LRUCache

from turnward.actors.guard.steps.harnesses import agent_of, asks_for_a_summary
from turnward.actors.kernel.turn import Turn
from turnward.actors.turn.budget import (
    Bill,
    Budget,
)
from turnward.protocol.conversation import Aside, Completion, ModelRequest
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.formats import is_paused
from turnward.protocol.formats.base import has_tools
from turnward.protocol.formats.messages.request import warms_the_cache
from turnward.protocol.records import TurnSummary
from turnward.protocol.runs import RunLimits
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.flows.run_budget import NEARLY, RunBudget

FINISH_NOW = (
    "The budget for this work is nearly used up, and you will be stopped when it is. Begin nothing new. "
    "Finish now: leave what you have changed in working order, and say what is done and what is left."
)
STOPPED_ON_THE_PAGE = Stop.of(Failure("cancelled", "It was stopped from the monitor."))
REMEMBERED = 4_096
SHOWN_SESSIONS = 50


class _Standing(NamedTuple):
    part: "RunPart"
    since: float


def name_on_the_page(run_id: str) -> str:
    """A cancel of a turn of this name, in any session, ends the run."""
    return f"run-{run_id}"


class LiveRun:
    """Its turns descend from `work`, so stopping that stops them all before it returns."""

    def __init__(self, id: str, limits: RunLimits, on_bill: Callable[[Bill], None]) -> None:
        self.id = id
        self.began = time.time()
        self.whole = Turn()
        self.work = Turn(self.whole)
        """All that asks a model. A single command's checks follow it, and so does applying a winner."""
        self.budget = RunBudget(limits, self.work, on_bill)
        self.deadline = trio.current_time() + (limits.seconds or math.inf)
        self.parts: list[RunPart] = []
        self.own_part = RunPart(self, self.work)
        self._nearly_out_of_time = trio.current_time() + NEARLY * (limits.seconds or math.inf)
        self._sessions: LRUCache[SessionKey, _Standing] = LRUCache(SHOWN_SESSIONS)

    @property
    def name_on_the_page(self) -> str:
        return name_on_the_page(self.id)

    @property
    def is_near_its_limit(self) -> bool:
        return self.budget.is_nearly_used or trio.current_time() >= self._nearly_out_of_time

    def part_that_sent(self, key: TurnKey) -> "RunPart | None":
        return next((part for part in self.parts if part.has_taken_in(key)), None)

    def stand_in(self, session: SessionKey, part: "RunPart") -> None:
        earlier = self._sessions.get(session)
        if not (earlier and earlier.part is part):
            self._sessions[session] = _Standing(part, time.time())

    def has_used(self, session: SessionKey) -> bool:
        """Whether the session is among those that it shows, or sent one of the turns that it remembers."""
        return session in self._sessions or any(part.has_used(session) for part in self.parts)

    def standing_turns(self) -> dict[TurnKey, float]:
        """It shows as running in each of its sessions, so that it can be stopped between two requests.

        Each is given with when it began. An attempt's sessions go when its command has ended.
        """
        return {
            TurnKey(session, self.name_on_the_page): since
            for session, (part, since) in self._sessions.items()
            if part is self.own_part or not part.work.stopped
        }

    def obey(self, cancelled: TurnKey) -> None:
        """A cancel of any of its turns ends it, even of one that has ended by the time that it comes."""
        if self.part_that_sent(cancelled) or cancelled.name == self.name_on_the_page:
            self.whole.stop(STOPPED_ON_THE_PAGE)


class _Sent(NamedTuple):
    agent: int | None
    has_tools: bool
    was_told: bool = False


class RunPart:
    """What sends requests in a run: its one command, or an attempt. Its turns are children of its `work`."""

    def __init__(self, run: LiveRun, work: Turn) -> None:
        self.run = run
        self.work = work
        self.budgets: list[Budget] = [run.budget]
        self.is_stuck = False
        """The guard stopped its last reply."""
        self._turns: LRUCache[TurnKey, _Sent] = LRUCache(REMEMBERED)
        self._told: LRUCache[int | None, None] = LRUCache(REMEMBERED)
        self._uses_tools = False
        self._was_stuck_with_tools = False
        run.parts.append(self)

    @property
    def was_told_to_finish(self) -> bool:
        return bool(self._told)

    def has_taken_in(self, key: TurnKey) -> bool:
        return key in self._turns

    def has_used(self, session: SessionKey) -> bool:
        return any(key.session == session for key in self._turns)

    def session_for(self, named: SessionKey) -> SessionKey:
        """The session of a request that names this one."""
        return named

    def require_running(self) -> None:
        if stop := self.work.stopped:
            raise TurnwardError("run_ended", f"The run has ended. {stop.error.message if stop.error else ''}")

    def take_in(self, key: TurnKey, request: ModelRequest) -> ModelRequest:
        """The request as it is to be sent. Near the limit, each agent is told once to finish."""
        acts = has_tools(request)
        self._uses_tools = self._uses_tools or acts
        agent = agent_of(request.original.headers) if request.original else None
        is_due = self.run.is_near_its_limit and agent not in self._told
        self._turns[key] = _Sent(agent, acts)
        self.run.stand_in(key.session, self)
        if not is_due or self.is_a_side_job(key) or not is_a_step(request):
            return request
        self._turns[key] = _Sent(agent, acts, was_told=True)
        self._told[agent] = None
        return request.saying(Aside(FINISH_NOW))

    def is_a_side_job(self, key: TurnKey) -> bool:
        """Such as making a title. It has no tools, though the agent does."""
        sent = self._turns.get(key)
        return bool(sent and self._uses_tools and not sent.has_tools)

    def note_reply(self, key: TurnKey, reply: Completion) -> None:
        """A whole reply is about to go to the command. Only an attempt that is judged needs it."""

    def note_ending(self, turn: TurnSummary) -> None:
        sent = self._turns[turn.key]
        if sent.was_told and turn.first_token_seconds is None:  # The model never took it in.
            self._told.pop(sent.agent, None)
        if turn.outcome == "guarded":
            self.is_stuck = True
            self._was_stuck_with_tools = sent.has_tools
        elif turn.outcome == "completed" and (sent.has_tools or not self._was_stuck_with_tools):
            self.is_stuck = False  # A side job shows no recovery.


def is_a_step(request: ModelRequest) -> bool:
    """Whether the model is to go on with its work, and so can be told something."""
    return not (asks_for_a_summary(request) or is_paused(request) or warms_the_cache(request))
