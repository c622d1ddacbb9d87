"""A connection's hold on a detached turn that runs on another node."""

import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio

from turnward.protocol.commands import Addressed, Approval, Cancel, Step, ToolResult
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Ended, Error, TurnEvent
from turnward.protocol.results import Usage
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.cluster.directory import Directory
from turnward.runtime.cluster.leases import NO_SUCH_TURN, Notify, refusal
from turnward.runtime.cluster.mail import (
    PULL_SECONDS,
    RECONNECT_SECONDS,
    Deliver,
    Events,
    Pull,
    Release,
    post,
)
from turnward.runtime.state.health import StoreError

FIND_SECONDS = 1.5
"""A turn that has only just started, or a broker that has, may not be in the directory yet."""
LOST_SECONDS = 5.0
"""How long a node may be silent, while the broker is up, before it counts as dead."""
MAX_UNSENT = 256
_LOST = Failure("node_lost", "The node that ran this turn has gone. Its text and usage went with it.")


class RemoteLease:
    """A connection's hold on a detached turn that runs in another process. It pulls the events from there."""

    def __init__(self, cluster: Cluster, key: TurnKey, after: int, notify: Notify, grace: float) -> None:
        self.id = uuid.uuid4().hex
        self.finished = False
        self._cluster = cluster
        self._key = key
        self._after = after
        self._notify = notify
        self._grace = grace
        self._node: str | None = None
        self._unread: list[TurnEvent | Error] = []
        self._unsent: deque[Deliver] = deque()
        self._last = False
        self._scope = trio.CancelScope()
        self._heard_at = trio.current_time()
        self._news = trio.Event()

    def take(self) -> list[TurnEvent | Error]:
        events = self._unread
        self._unread = []
        self.finished = self._last
        self._news.set()
        return events

    def deliver(self, command: Addressed) -> None:
        assert isinstance(command, Cancel | Step | ToolResult | Approval)
        if len(self._unsent) >= MAX_UNSENT:
            raise TurnwardError("busy", f"{MAX_UNSENT} commands are waiting for the turn's node.")
        self._unsent.append(Deliver(self.id, self._key, command))
        self._news.set()

    def release(self) -> None:
        self._scope.cancel()

    def receive(self, mail: Events) -> None:
        self._heard_at = trio.current_time()
        if mail.after == self._after:  # Otherwise it answers a pull that was repeated.
            self._offer(mail.events, last=mail.finished)

    async def run(self, directory: Directory, cancel: Callable[[TurnKey], None]) -> None:
        with self._scope:
            try:
                await self._follow(await self._find(directory))
            except TurnwardError as error:
                self._offer([refusal(error, self._key)], last=True)
            except TimeoutError:
                with suppress(TurnwardError):  # Its tenant is over its allowance. The turn's grace ends it.
                    cancel(self._key)  # If the node was only slow, this makes our word true.
                session, turn = self._key
                usage = Usage(estimated=True)
                lost = Ended(
                    outcome="failed", text="", usage=usage, error=_LOST, turn=turn, session=session.name
                )
                lost.seq = self._after + 1
                self._offer([lost], last=True)
        if self._node:
            await post(self._cluster, self._node, Release(self.id))

    async def _find(self, directory: Directory) -> str:
        cause = NO_SUCH_TURN
        with trio.move_on_after(FIND_SECONDS):
            while True:
                try:
                    self._node = await directory.find(self._key)
                    cause = NO_SUCH_TURN
                except TurnwardError as error:
                    cause = f"{error} Try again."
                if self._node:
                    return self._node
                await trio.sleep(0.1)
        raise TurnwardError("cannot_resume", cause)

    async def _follow(self, node: str) -> None:
        reachable_at = trio.current_time()
        self._heard_at = reachable_at
        while not self._last:
            self._news = trio.Event()
            try:
                while self._unsent and await self._cluster.send(node, self._unsent[0]):
                    self._unsent.popleft()
                if self._unread:  # Our own client is behind, so the other node's silence means nothing.
                    await self._news.wait()
                    self._heard_at = trio.current_time()
                    continue
                pull = Pull(self.id, self._cluster.node, self._key, self._after)
                await self._cluster.send(node, pull)
            except StoreError as error:
                self._heard_at = trio.current_time()
                if self._heard_at > reachable_at + self._grace:
                    raise TurnwardError("cannot_resume", f"{error} Try again.") from None
                await trio.sleep(RECONNECT_SECONDS)
                continue
            reachable_at = trio.current_time()
            with trio.move_on_after(1.5 * PULL_SECONDS):
                await self._news.wait()
            if trio.current_time() > self._heard_at + LOST_SECONDS:
                raise TimeoutError

    def _offer(self, events: list[TurnEvent | Error], *, last: bool) -> None:
        if self._last:
            return
        self._unread += events
        self._last = last
        self._after = max([self._after, *(event.seq for event in events if not isinstance(event, Error))])
        self._news.set()
        if events:
            self._notify(self)
