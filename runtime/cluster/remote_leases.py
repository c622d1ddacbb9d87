"""Resuming a detached turn from another process than the one that runs it.

The client's process finds the other in a directory, and pulls the events from it. A pull names the last event
that it has, so it can be repeated when mail is lost, and a client that stops reading stops the pulls.
"""

import hashlib
import uuid
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import trio

from turnward.protocol.codec import Ask
from turnward.protocol.commands import Addressed, ToARunningTurn
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Ended, Error, TurnEvent
from turnward.protocol.results import Usage
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import OPERATOR, Grant, TurnKey
from turnward.runtime.cluster.cluster import Cluster, Connected
from turnward.runtime.cluster.leases import (
    NO_SUCH_TURN,
    DetachedLease,
    DetachedTurns,
    Lease,
    Notify,
    refusal,
    without_values,
)
from turnward.runtime.state import StoreError
from turnward.runtime.state.vault import Vault

RECONNECT_SECONDS = 0.3
PULL_SECONDS = 1.0
"""A pull is answered within this, with nothing if need be."""


class _Mail(Ask[None]):
    """What two processes say about a detached turn: one runs it, and the other has its client."""

    lease: str


class Pull(_Mail):
    """Asks for the events after `after`.

    It can be repeated if mail is lost, and a slow client sends fewer.
    """

    node: str
    key: TurnKey
    after: int
    grant: Grant = OPERATOR
    """The client's."""


class Events(_Mail):
    """Answers a pull."""

    after: int
    events: list[TurnEvent | Error]
    finished: bool


class Deliver(_Mail):
    """Passes on a client's command."""

    key: TurnKey
    command: ToARunningTurn
    grant: Grant = OPERATOR


class Release(_Mail):
    """Says that the client has gone."""


async def post(cluster: Cluster, node: str, mail: _Mail) -> None:
    """Send mail whose loss a later pull, or a deadline, makes good."""
    with suppress(StoreError):
        await cluster.send(node, mail)


KEEP_SECONDS = 3_600
"""How long after a node's death a resume still learns of it."""


class Directory:
    """Says which process runs each detached turn, under keys that expire."""

    def __init__(self, vault: Vault, node: str, ours: Callable[[], Collection[TurnKey]]) -> None:
        self._vault = vault
        self._node = node.encode()
        self._ours = ours
        self._unwritten: set[TurnKey] = set()
        self._wake = trio.Event()

    def changed(self, *keys: TurnKey) -> None:
        self._unwritten.update(keys)
        self._wake.set()

    async def find(self, key: TurnKey) -> str | None:
        node = await self._vault.get(_name(key))
        return node.decode() if node else None

    async def run(self) -> None:
        while True:
            with trio.move_on_after(KEEP_SECONDS / 2):
                while True:
                    await self._wake.wait()
                    await self._write()
            self.changed(*self._ours())

    async def _write(self) -> None:
        keys = self._unwritten
        self._unwritten = set()
        self._wake = trio.Event()
        try:
            for key in keys:
                if key not in self._ours():
                    await self._vault.swap(_name(key), self._node, None, 0)
                elif not await self._vault.swap(_name(key), None, self._node, KEEP_SECONDS):
                    held = await self._vault.get(_name(key))
                    await self._vault.swap(_name(key), held, self._node, KEEP_SECONDS)
        except TurnwardError:  # Ours are all written again on reconnecting, and the others expire.
            await trio.sleep(RECONNECT_SECONDS)


def _name(key: TurnKey) -> str:
    return hashlib.sha256(msgspec.json.encode([key.session.stored, key.name])).hexdigest()


FIND_SECONDS = 1.5
"""A turn that has only just started, or a broker that has, may not be in the directory yet."""
LOST_SECONDS = 5.0
"""How long a node may be silent, while the broker is up, before it counts as dead."""
MAX_UNSENT = 256
_LOST = Failure("node_lost", "The node that ran this turn has gone. Its text and usage went with it.")


class RemoteLease:
    """A connection's hold on a detached turn that runs in another process. It pulls the events from there."""

    def __init__(
        self, cluster: Cluster, key: TurnKey, after: int, grant: Grant, notify: Notify, grace: float
    ) -> None:
        self.id = uuid.uuid4().hex
        self.finished = False
        self._cluster = cluster
        self._key = key
        self._after = after
        self._notify = notify
        self._grant = grant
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
        assert isinstance(command, ToARunningTurn)
        if len(self._unsent) >= MAX_UNSENT:
            raise TurnwardError("busy", f"{MAX_UNSENT} commands are waiting for the turn's node.")
        self._unsent.append(Deliver(self.id, self._key, command, self._grant))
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
                pull = Pull(self.id, self._cluster.node, self._key, self._after, self._grant)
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


MAX_UNSENT_ERRORS = 256


@dataclass
class _Loan:
    """One of our detached turns, while another process has its client."""

    pull: Pull | None
    """The pull that awaits its answer."""
    news: trio.Event = field(default_factory=trio.Event)
    errors: list[Error] = field(default_factory=list)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class ClusterTurns(DetachedTurns):
    """Detached turns that any process can resume: ours are lent out, and the others' are borrowed."""

    def __init__(
        self,
        nursery: trio.Nursery,
        limits: Limits,
        cluster: Cluster,
        directory: Vault,
        cancel: Callable[[TurnKey], None],
    ) -> None:
        super().__init__(nursery, limits)
        self._cluster = cluster
        self._cancel = cancel
        self._directory = Directory(directory, cluster.node, lambda: self.turns)
        self._borrowed: dict[str, RemoteLease] = {}
        self._loans: dict[str, _Loan] = {}
        cluster.hear(Pull, self._read)
        cluster.hear(Events, self._read)
        cluster.hear(Deliver, self._read)
        cluster.hear(Release, self._read)
        cluster.hear(Connected, lambda connected: self._directory.changed(*self.turns))
        nursery.start_soon(self._directory.run)

    def resume(self, key: TurnKey, after: int, grant: Grant, notify: Notify) -> Lease:
        if key in self.turns:
            return self.hold(key, after, grant, notify)
        if len(self._borrowed) >= (most := self._limits.turns):
            raise TurnwardError("busy", f"{most} turns of other nodes are resumed here (limits.turns).")
        lease = RemoteLease(self._cluster, key, after, grant, notify, self._limits.detach_ms / 1000)
        self._borrowed[lease.id] = lease
        self._nursery.start_soon(self._borrow, lease)
        return lease

    async def _borrow(self, lease: RemoteLease) -> None:
        await lease.run(self._directory, self._cancel)
        del self._borrowed[lease.id]

    def _changed(self, key: TurnKey) -> None:
        self._directory.changed(key)

    def _read(self, mail: Pull | Events | Deliver | Release) -> None:
        loan = self._loans.get(mail.lease)
        match mail:
            case Events() if mail.lease in self._borrowed:
                self._borrowed[mail.lease].receive(mail)
            case Pull() if loan:
                loan.pull = mail
                loan.news.set()
            case Pull():
                self._loans[mail.lease] = _Loan(mail)
                self._nursery.start_soon(self._lend, mail, self._loans[mail.lease])
            case Deliver(key=key) if key in self.turns:
                try:
                    mail.grant.require_turn_of(self.turns[key].live.grant)
                    self.turns[key].live.deliver(mail.command)
                except TurnwardError as error:
                    if loan and len(loan.errors) < MAX_UNSENT_ERRORS:
                        loan.errors.append(refusal(error, key))
            case Release() if loan:
                loan.scope.cancel()

    async def _lend(self, first: Pull, loan: _Loan) -> None:
        """Answer pulls until the turn is released or they stop. Then its grace period begins."""
        lease = None
        try:
            with loan.scope:
                lease = self.hold(first.key, first.after, first.grant, lambda lease: loan.news.set())
                while True:
                    loan.scope.deadline = trio.current_time() + 2 * LOST_SECONDS
                    await self._answer(loan, lease)
        except TurnwardError as error:
            refused = Events(first.lease, first.after, [refusal(error, first.key)], finished=True)
            await post(self._cluster, first.node, refused)
        finally:
            del self._loans[first.lease]
            if lease:
                lease.release()

    async def _answer(self, loan: _Loan, lease: DetachedLease) -> None:
        while not loan.pull:
            loan.news = trio.Event()
            await loan.news.wait()
        events: list[TurnEvent | Error] = []
        with trio.move_on_after(PULL_SECONDS):
            while True:
                lease.after = loan.pull.after
                loan.news = trio.Event()
                if events := [*loan.errors, *lease.take()]:
                    break
                await loan.news.wait()
        pull = loan.pull
        loan.pull = None
        loan.errors = []
        mail = Events(pull.lease, pull.after, events, lease.finished)
        try:
            await post(self._cluster, pull.node, mail)
        except TurnwardError:
            mail.events = [without_values(event) for event in events]
            await post(self._cluster, pull.node, mail)
