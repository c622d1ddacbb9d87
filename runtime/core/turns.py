"""What a door may do with turns: launch them, reach them, and see them all to their end."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import trio

from turnward.actors.turn.sink import Outlet, Sink
from turnward.actors.upstream.pacer import Pacer
from turnward.protocol.commands import Addressed, Cancel, Opening
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import Grant, SessionKey, TurnKey
from turnward.runtime.cluster.cancels import Cancels
from turnward.runtime.cluster.leases import DetachedTurns
from turnward.runtime.core.admission import Admission
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.engine import SHUTDOWN, Engine
from turnward.runtime.core.plan import Planner
from turnward.runtime.flows.live import Caller, LiveTurn


@dataclass(frozen=True)
class Turns:
    """What a door may do with turns: launch them, reach them, and see them all to their end."""

    live: Mapping[TurnKey, LiveTurn]
    """Those of this process."""
    detached: DetachedTurns
    settings: Callable[[], Settings]
    _admission: Admission
    _planner: Planner
    _engine: Engine
    _cancels: Cancels
    _conversations: Conversations
    _pacer: Pacer

    @property
    def draining(self) -> bool:
        return self._admission.closed

    def launch(self, command: Opening, session: SessionKey, caller: Caller, sink: Sink) -> LiveTurn:
        """Start a turn, or refuse it by raising. It never waits, so no reader waits on a turn."""
        earlier = self._admission.admit(command, session, caller.grant)
        live, flow = self._planner.plan(command, session, caller, sink)
        self._engine.start(live, flow, earlier.make_way())  # Only now: a refused command changes nothing.
        return live

    def require_room(self) -> None:
        """A gateway that is behind refuses newcomers before it reads them, so that its turns stay alive."""
        lag = self._pacer.lag
        if lag > self.settings().limits.lag_ms / 1000:
            message = f"The gateway is {lag:.1f} s behind its streams (limits.lag_ms). Try again soon."
            raise TurnwardError.of(Failure("busy", message, retry_after=math.ceil(2 * lag)))

    def outlet_for(self, command: Opening, session: SessionKey) -> Outlet:
        """The sink of an owner who reads events."""
        named = session.name if command.detach else command.session
        return Outlet(command.turn, named, self.settings().limits)

    def deliver(self, session: SessionKey, command: Addressed) -> None:
        """Give a command to a turn of this process. A cancel's `keep` also reaches one that has ended."""
        key = TurnKey(session, command.turn)
        if live := self.live.get(key):
            live.deliver(command)
        if isinstance(command, Cancel) and command.keep is not None:
            self._conversations.cut(key, command.keep)

    def cancel(self, key: TurnKey, keep: int | None, grant: Grant) -> None:
        """Stop a turn, wherever it runs."""
        self._cancels.cancel(key, keep, grant)

    def stop_all(self, reason: Stop) -> None:
        for live in self.live.values():
            live.stop(reason)

    async def drain(self, grace: float) -> None:
        """Take no more turns, give the running ones `grace` seconds, then end them."""
        self._admission.closed = True
        with trio.move_on_after(grace):
            await self._quiet()
        self.stop_all(SHUTDOWN)
        await self._quiet()

    async def _quiet(self) -> None:
        while self.live:
            oldest = next(iter(self.live.values()))
            await oldest.life.wait_for_the_end()
