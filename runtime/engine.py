"""Admits turns, runs each to its one `ended`, and keeps track of those that are live."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

import trio
from msgspec.structs import replace

from turnward.actors.kernel.bus import Bus
from turnward.actors.kernel.supervisor import TooManyCrashes, supervise
from turnward.actors.kernel.tasks import background
from turnward.actors.ledger import Ledger, Table
from turnward.actors.meter import Meter
from turnward.actors.model_turn import ModelTurn
from turnward.actors.outlet import Outlet
from turnward.actors.upstream.client import Transport, Upstream
from turnward.protocol.commands import Opening, Start
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Ended, Started
from turnward.protocol.records import Notice
from turnward.protocol.settings import Patch, Settings
from turnward.runtime import overrides
from turnward.runtime.agent.history import Histories
from turnward.runtime.crew import Crew
from turnward.runtime.job import Extras, Job, Provider
from turnward.runtime.options import settings_for
from turnward.runtime.peers import Peers
from turnward.runtime.plan import Work, plan
from turnward.runtime.store.sync import Store

log = logging.getLogger("turnward")

REPLACED = Stop("cancelled", Failure("replaced", "A newer turn replaced this one."))
SHUTDOWN = Stop("cancelled", Failure("shutdown", "The runtime is shutting down."))


class Engine:
    def __init__(self, settings: Settings, nursery: trio.Nursery, transport: Transport | None) -> None:
        self.settings = self._base = settings
        self.store: Store | None = None
        self.taps: list[Callable[[Notice, Job | None], None]] = []
        self.bus = Bus(Notice)
        self.ledger = Ledger()
        self.upstream = Upstream(nursery, settings.limits, transport)
        self.crew = Crew(lambda: self.settings, self.upstream, self.ledger, self.announce)
        self.live: dict[tuple[str, str], Job] = {}
        self.ledger.on_change = self._changed
        self.peers = Peers(self)
        self._bad_override: str | None = None
        self.histories = Histories(settings.limits)
        self.providers: Mapping[str, Provider] = {}
        self.draining = False
        self._speaking: dict[str, Job] = {}
        """By session, the turn that will add to its history."""
        self._nursery = nursery

    def announce(self, notice: Notice, job: Job | None = None) -> None:
        self.bus.publish(notice)
        for tap in self.taps:
            tap(notice, job)
        if notice.kind in ("ended", "hit", "restarted"):
            error = job and job.ended and job.ended.error
            facts = {"session": notice.session, "turn": notice.turn, "detail": notice.detail}
            log.info(notice.kind, extra=facts | ({"error": error.code} if error else {}))

    def configure(self, patch: Patch) -> None:
        """Change settings for every turn from now on. If any part is invalid, nothing changes."""
        current = self.ledger.rows("config")
        for key, value in overrides.checked(self._base, current, patch).items():
            if value is not None:
                self.ledger.put("config", key, value)
            elif key in current:
                self.ledger.delete("config", key)
        self.adopted("config")

    def adopted(self, table: Table) -> None:
        """A table of the ledger has been replaced."""
        if table == "cancels":
            self.peers.obey_cancels()
        elif table == "config":
            try:
                self.settings, self._bad_override = overrides.apply(self._base, self.ledger.rows(table)), None
            except TurnwardError as error:
                self._bad_override = f"The stored settings are not in force: {error}"
                log.error("the stored settings are invalid", extra={"cause": str(error)})
        self.announce(Notice("changed"))

    def problems(self) -> list[str]:
        stored = (self.store.problem, self.store.backend.notice) if self.store else ()
        return [*filter(None, (*stored, self._bad_override))]

    async def flush(self) -> None:
        if self.store:
            await self.store.flush()

    def _changed(self, table: Table, key: str) -> None:
        if self.store:
            self.store.changed(table, key)
        self.announce(Notice("changed"))

    def launch(self, command: Opening, session: str, extras: Extras) -> Job:
        """Start a turn, or refuse it by raising. It never waits, so no reader waits on a turn."""
        limits = self.settings.limits
        if self.draining:
            raise TurnwardError("shutdown", "The runtime is shutting down, and takes no new turns.")
        replaced = self.live.get((session, command.replaces or ""))
        speaks = isinstance(command, Start) and command.message is not None
        speaker = self._speaking.get(session) if speaks else None
        if speaker and speaker is not replaced and not speaker.turn.stopped:
            raise TurnwardError(
                "session_busy", "Another turn is adding to this session's history. Use `replaces`."
            )
        if self.live.get((session, command.turn), replaced) is not replaced:
            raise TurnwardError("duplicate_turn", "This session already has a running turn of that name.")
        if len(self.live) >= limits.turns and not replaced:
            raise TurnwardError("busy", f"{limits.turns} turns are running (limits.turns). Try again later.")
        outlet = Outlet(command.turn, session if command.detach else command.session, limits)
        turn = ModelTurn(session, command.turn, outlet, Meter(command.max_calls, command.max_tokens))
        extras = dataclasses.replace(extras, providers=self.providers)
        job = Job(self.crew, command, extras, settings_for(self.settings, command, extras.route), turn)
        work = plan(job, self.histories)
        if replaced:  # Only now: a refused command changes nothing.
            replaced.turn.stop(REPLACED)
        if speaks:
            self._speaking[session] = job
        self.live[session, command.turn] = job
        self._nursery.start_soon(self._run, job, work, [*filter(None, (replaced, speaker))])
        return job

    def forget(self, session: str) -> None:
        """Drop a session's history, with what a turn that is still unwinding will add to it."""

        async def after(job: Job) -> None:
            await job.finished.wait()
            self.histories.forget(session)

        self.histories.forget(session)
        if (speaker := self._speaking.get(session)) and speaker.turn.stopped:
            self._nursery.start_soon(after, speaker)

    async def drain(self, grace: float) -> None:
        """Take no more turns, give the running ones `grace` seconds, then end them."""
        self.draining = True
        with trio.move_on_after(grace):
            await self._quiet()
        for job in self.live.values():
            job.turn.stop(SHUTDOWN)
        await self._quiet()

    async def supervise(self, task_status: trio.TaskStatus[None]) -> None:
        def restarted(actor: str) -> None:
            self.announce(Notice("restarted", detail=actor))

        try:
            await supervise(self.crew.children, restarted, task_status=task_status)
        except TooManyCrashes as error:
            for job in self.live.values():
                job.turn.stop(Stop("failed", Failure("actor_stopped", f"Too many crashes. {error}.")))
            raise

    async def _quiet(self) -> None:
        while self.live:
            await next(iter(self.live.values())).finished.wait()

    async def _run(self, job: Job, work: Work, earlier: list[Job]) -> None:
        turn = job.turn
        while earlier:  # They have been stopped, so this is short.
            with trio.CancelScope(shield=True):
                await earlier.pop().finished.wait()
        turn.outlet.put(Started(session=turn.session))
        self.announce(Notice("started", turn.session, turn.name))
        try:
            if job.command.deadline_ms is None:
                await turn.run(work)
            else:
                async with background() as nursery:
                    nursery.start_soon(_deadline, turn, job.command.deadline_ms)
                    await turn.run(work)
        finally:
            self._end(job)

    def _end(self, job: Job) -> None:
        turn = job.turn
        turn.stop(SHUTDOWN)  # Only if it never ran.
        assert turn.stopped
        error, hit = turn.stopped.error, turn.hit
        job.ended = Ended(
            outcome=turn.stopped.outcome,
            text=turn.text,
            usage=turn.meter.usage,
            error=error and error.brief(),
            hit=hit and replace(hit, turn="", seq=-1, session=None),
            loop_start=hit.start if hit and hit.stream == "answer" else None,
            **job.result,
        )
        if self.live.get((turn.session, turn.name)) is job:
            del self.live[turn.session, turn.name]
        if self._speaking.get(turn.session) is job:
            del self._speaking[turn.session]
        turn.outlet.put(job.ended)
        job.finished.set()
        self.announce(Notice("ended", turn.session, turn.name, job.ended.outcome), job)


async def _deadline(turn: ModelTurn, millis: int) -> None:
    await trio.sleep(millis / 1000)
    turn.stop(Stop("timed_out", Failure("deadline", f"The turn passed deadline_ms ({millis}).")))
