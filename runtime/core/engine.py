"""Admits turns, runs each to its one `ended`, and keeps track of those that are live."""

from collections.abc import Awaitable, Callable

import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.turn.meter import Meter
from turnward.actors.turn.model_turn import Context, ModelTurn
from turnward.actors.turn.outlet import Outlet
from turnward.actors.turn.sink import Sink
from turnward.actors.turn.timeline import Timeline
from turnward.protocol.commands import Addressed, Cancel, Opening, kind_of_command
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Started
from turnward.protocol.records import Notice
from turnward.protocol.results import Graded, Spend
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import bare
from turnward.runtime.core.conversations import Conversations, speaks
from turnward.runtime.core.observers import Observers
from turnward.runtime.core.plan import Planner
from turnward.runtime.flows.base import Conclusion, Flow
from turnward.runtime.flows.live import Caller, LiveTurn, TurnKey
from turnward.runtime.settings.per_turn import settings_for
from turnward.runtime.state.accounts import Accounts
from turnward.runtime.state.history import as_heard

REPLACED = Stop.of(Failure("replaced", "A newer turn replaced this one."))
SHUTDOWN = Stop.of(Failure("shutdown", "The runtime is shutting down."))


class Engine:
    def __init__(
        self,
        nursery: trio.Nursery,
        settings: Callable[[], Settings],
        planner: Planner,
        conversations: Conversations,
        accounts: Accounts,
        observers: Observers,
    ) -> None:
        self.live: dict[TurnKey, LiveTurn] = {}
        self.draining = False
        self.preludes: list[Callable[[LiveTurn], Awaitable[None]]] = []
        """Awaited inside each turn, before its flow. They may refuse it."""
        self._nursery, self._settings, self._planner = nursery, settings, planner
        self._conversations, self._accounts, self._observers = conversations, accounts, observers

    def launch(self, command: Opening, session: str, caller: Caller, sink: Sink) -> LiveTurn:
        """Start a turn, or refuse it by raising. It never waits, so no reader waits on a turn."""
        replaced = self.live.get((session, command.replaces or ""))
        speaker = self._conversations.speaking.get(session) if speaks(command) else None
        self._admit((session, command.turn), replaced, speaker)
        meter, timeline = (
            Meter(command.max_calls, command.max_tokens),
            Timeline.begin(kind_of_command(command)),
        )
        turn = ModelTurn(Context(session, command.turn), sink, meter, timeline)
        live = LiveTurn(command, settings_for(self._settings(), command, caller.route), turn, caller.grant)
        flow = self._planner.plan(live, caller)
        if replaced:  # Only now: a refused command changes nothing.
            replaced.turn.stop(REPLACED)
        if speaks(command):
            self._conversations.speaking[session] = live
        self.live[live.key] = live
        self._nursery.start_soon(self._run, live, flow, [*filter(None, (replaced, speaker))])
        return live

    def outlet_for(self, command: Opening, session: str) -> Outlet:
        """The sink of an owner who reads events."""
        return Outlet(
            command.turn, bare(session) if command.detach else command.session, self._settings().limits
        )

    def deliver(self, session: str, command: Addressed) -> None:
        """To a turn of this process. A cancel's `keep` also reaches one that has ended."""
        if live := self.live.get((session, command.turn)):
            live.deliver(command)
        if isinstance(command, Cancel) and command.keep is not None:
            self._conversations.cut((session, command.turn), command.keep)

    def stop_all(self, reason: Stop) -> None:
        for live in self.live.values():
            live.turn.stop(reason)

    async def drain(self, grace: float) -> None:
        """Take no more turns, give the running ones `grace` seconds, then end them."""
        self.draining = True
        with trio.move_on_after(grace):
            await self._quiet()
        self.stop_all(SHUTDOWN)
        await self._quiet()

    def _admit(self, key: TurnKey, replaced: LiveTurn | None, speaker: LiveTurn | None) -> None:
        if self.draining:
            raise TurnwardError("shutdown", "The runtime is shutting down, and takes no new turns.")
        require_no_clash(self.live.get(key), replaced, speaker)
        if len(self.live) >= (most := self._settings().limits.turns) and not replaced:
            raise TurnwardError("busy", f"{most} turns are running (limits.turns). Try again later.")

    async def _quiet(self) -> None:
        while self.live:
            await next(iter(self.live.values())).finished.wait()

    async def _run(self, live: LiveTurn, flow: Flow, earlier: list[LiveTurn]) -> None:
        turn, conclusion = live.turn, None

        async def work() -> None:
            nonlocal conclusion
            for prelude in self.preludes:
                await prelude(live)
            if tenant := live.grant.tenant:
                await self._accounts.enter(tenant, live.id, live.quota)
            conclusion = await flow.run(turn)
            if isinstance(conclusion.result, Graded) and conclusion.result.over_budget:
                turn.stop(Stop("over_budget", conclusion.result.error))

        while earlier:  # They have been stopped, so this is short.
            await earlier.pop().stop_and_wait()
        turn.sink.put(Started(session=bare(turn.context.session)))
        self._observers.announce(Notice("started", *live.key), live)
        try:
            if live.command.deadline_ms is None:
                await turn.run(work)
            else:
                async with background() as nursery:
                    nursery.start_soon(_deadline, turn, live.command.deadline_ms)
                    await turn.run(work)
        finally:
            turn.stop(SHUTDOWN)  # Only if it never ran.
            assert turn.stopped
            conclusion = conclusion or flow.so_far(turn.stopped)
            with trio.CancelScope(shield=True):
                stop = await self._store(live, turn.stopped, conclusion)
            self._end(live, stop, conclusion)

    async def _store(self, live: LiveTurn, stop: Stop, conclusion: Conclusion) -> Stop:
        """What is stored is stored before `ended` says so."""
        if conclusion.exchange and live.keep is not None:
            conclusion.exchange = as_heard(conclusion.exchange, live.keep)
        try:
            if tenant := live.grant.tenant:
                spend = Spend() if live.command.dry_run else live.turn.meter.usage
                await self._accounts.leave(tenant, live.id, live.quota, spend)
        except TurnwardError as error:
            live.turn.meter.warnings[f"Its usage was not recorded. {error}"] = None
        try:
            if speaks(live.command) and conclusion.exchange:
                await self._conversations.add(live, conclusion.exchange)
        except TurnwardError as error:
            return Stop.of(Failure(error.code, f"The exchange is not in the history. {error}"))
        return stop

    def _end(self, live: LiveTurn, stop: Stop, conclusion: Conclusion) -> None:
        if self.live.get(live.key) is live:
            del self.live[live.key]
        if self._conversations.speaking.get(live.key[0]) is live:
            del self._conversations.speaking[live.key[0]]
        live.turn.sink.put(live.end(stop, conclusion))
        live.finished.set()
        self._observers.announce(Notice("ended", *live.key, stop.outcome), live)


def require_no_clash(namesake: LiveTurn | None, replaced: LiveTurn | None, speaker: LiveTurn | None) -> None:
    if speaker and speaker is not replaced and not speaker.turn.stopped:
        raise TurnwardError(
            "session_busy", "Another turn is adding to this session's history. Use `replaces`."
        )
    if namesake and namesake is not replaced:
        raise TurnwardError("duplicate_turn", "This session already has a running turn of that name.")


async def _deadline(turn: ModelTurn, millis: int) -> None:
    await trio.sleep(millis / 1000)
    turn.stop(Stop.of(Failure("deadline", f"The turn passed deadline_ms ({millis}).")))
