"""Runs a turn that has been admitted to its one `ended`, whatever raises and at whatever point."""

import logging
from collections.abc import Awaitable, Callable
from typing import Literal

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.kernel.turn import failure_from
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.conversation import Entry
from turnward.protocol.errors import Failure, Stop
from turnward.protocol.events import Ended, Started
from turnward.protocol.exchanges import as_heard
from turnward.protocol.records import Notice
from turnward.protocol.results import Graded
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.core.admission import Admission
from turnward.runtime.core.conversations import Addition, Conversations, adds_to_history
from turnward.runtime.core.observers import Observers
from turnward.runtime.flows import Conclusion, Flow
from turnward.runtime.flows.live import STOPPED_STORE_SECONDS, LiveTurn
from turnward.runtime.flows.states import TurnState
from turnward.runtime.state.accounts import OVERDUE_SECONDS
from turnward.runtime.state.history import NOT_KEPT

log = logging.getLogger("turnward")

SHUTDOWN = Stop.of(Failure("shutdown", "The runtime is shutting down."))
STORE_SECONDS = 10.0
"""How long the `ended` of a completed turn waits for its exchange to be stored."""


class Engine:
    """Takes each turn through the states of `flows/states.py`.

    While it is RUNNING, its flow does the work.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        live: dict[TurnKey, LiveTurn],
        admission: Admission,
        conversations: Conversations,
        observers: Observers,
    ) -> None:
        self._nursery = nursery
        self._live = live
        self._admission = admission
        self._conversations = conversations
        self._observers = observers

    def start(self, live: LiveTurn, flow: Flow, earlier: list[LiveTurn]) -> None:
        """Give the turn its place and its task. The turns in `earlier` have been stopped, and end first."""
        self._live[live.key] = live
        if adds_to_history(live.command):
            self._conversations.writers[live.key.session] = live
        self._nursery.start_soon(self._run, live, flow, earlier)

    async def _run(self, live: LiveTurn, flow: Flow, earlier: list[LiveTurn]) -> None:
        turn = live.turn
        conclusion = None

        async def work() -> None:
            nonlocal conclusion
            await self._admission.enter(live)
            live.life.move_to(TurnState.RUNNING)
            conclusion = await flow.run(turn)
            if isinstance(conclusion.result, Graded) and conclusion.result.over_budget:
                turn.stop(Stop("over_budget", conclusion.result.error))

        try:
            while earlier:
                await earlier.pop().stop_and_wait()
            live.life.move_to(TurnState.ENTERING)
            turn.sink.put(Started(session=live.key.session.name))
            self._observers.announce(_notice("started", live))
            await _run_within(live.command.deadline_ms, turn, work)
        except Exception as raised:
            turn.stop(Stop.of(failure_from(raised)))
        finally:
            turn.stop(SHUTDOWN)  # The first reason wins, so this counts only for a turn that never ran.
            live.life.move_to(TurnState.ENDING)
            ended = await self._conclude(live, flow, conclusion)
            live.life.move_to(TurnState.ENDED)
            self._send(live, ended)

    async def _conclude(self, live: LiveTurn, flow: Flow, conclusion: Conclusion | None) -> Ended:
        """Put its `ended` together, and store what it tells of. A fault here becomes the turn's outcome."""
        stop = live.turn.stopped or SHUTDOWN
        addition = None
        try:
            usage_written = self._admission.leave(live)
            conclusion = conclusion or flow.so_far(stop)
            conclusion.exchange = _exchange_of(live, conclusion)
            ended = live.conclude(stop, conclusion)
            if adds_to_history(live.command) and conclusion.exchange:
                addition = self._conversations.add(live, conclusion.exchange, conclusion.revision)
            if addition or usage_written is not None:
                await _wait_for_the_store(live, ended, addition, usage_written)
        except Exception as raised:
            text = conclusion.text if conclusion else ""
            ended = live.conclude(Stop.of(failure_from(raised)), Conclusion(text=text))
        if not addition:
            live.stored.set()
        return ended

    def _send(self, live: LiveTurn, ended: Ended) -> None:
        if self._live.get(live.key) is live:
            del self._live[live.key]
        if self._conversations.writers.get(live.key.session) is live:
            del self._conversations.writers[live.key.session]
        try:
            live.turn.sink.put(ended)
        except Exception:
            log.exception("a turn's end could not be sent")
        try:
            timeline = live.turn.timeline
            timeline.span.spend = live.billed
            timeline.close(None if ended.outcome == "completed" else Stop(ended.outcome, ended.error).code)
            self._observers.announce(_notice("ended", live, ended.outcome), live.summary())
        except Exception:
            log.exception("a turn's end could not be announced")


def _exchange_of(live: LiveTurn, conclusion: Conclusion) -> list[Entry]:
    if live.turn.upstream.is_dry_run or not conclusion.exchange:
        return []
    return conclusion.exchange if live.keep is None else as_heard(conclusion.exchange, live.keep)


async def _wait_for_the_store(
    live: LiveTurn, ended: Ended, addition: Addition | None, usage_written: trio.Event | None
) -> None:
    """Wait a bounded time until what `ended` tells of is stored, and add to `ended` what went wrong."""
    was_stopped = live.told_to_stop or ended.outcome != "completed"
    live.store_wait.deadline = trio.current_time() + (STOPPED_STORE_SECONDS if was_stopped else STORE_SECONDS)
    with live.store_wait:
        if usage_written is not None:
            with trio.move_on_after(OVERDUE_SECONDS):
                await usage_written.wait()
        if addition:
            await live.stored.wait()
    if not addition:
        return
    if not live.stored.is_set():
        ended.warnings.append("The store is slow, so the exchange may not reach the history.")
    elif failure := addition.failure:
        ended.outcome = "failed"
        ended.error = Failure(failure.code, f"The exchange is not in the history. {failure.message}")
    else:
        ended.warnings += addition.warnings
    if live.save and (addition.failure or NOT_KEPT in addition.warnings):
        ended.warnings.append("The history may have the calls that were saved while the turn ran.")


def _notice(kind: Literal["started", "ended"], live: LiveTurn, detail: str | None = None) -> Notice:
    session, turn = live.key
    return Notice(kind, session.name, turn, detail, session.tenant)


async def _run_within(deadline_ms: int | None, turn: ModelTurn, work: Callable[[], Awaitable[None]]) -> None:
    """A deadline is a stop like any other, and not a cancel scope around the turn."""
    if deadline_ms is None:
        await turn.run(work)
        return

    async def stop_at_the_deadline() -> None:
        await trio.sleep(deadline_ms / 1000)
        turn.stop(Stop.of(Failure("deadline", f"The turn passed deadline_ms ({deadline_ms}).")))

    async with background() as nursery:
        nursery.start_soon(stop_at_the_deadline)
        await turn.run(work)
