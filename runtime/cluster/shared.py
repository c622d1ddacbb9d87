"""Detached turns that any node can resume: ours are lent out, and the others' are borrowed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Error, TurnEvent
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.borrowed import LOST_SECONDS, RemoteLease
from turnward.runtime.cluster.cluster import Cluster, Connected
from turnward.runtime.cluster.directory import Directory
from turnward.runtime.cluster.leases import (
    DetachedLease,
    DetachedTurns,
    Lease,
    Notify,
    refusal,
    without_values,
)
from turnward.runtime.cluster.mail import PULL_SECONDS, Deliver, Events, Pull, Release, post
from turnward.runtime.state.vault import Vault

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

    def resume(self, key: TurnKey, after: int, notify: Notify) -> Lease:
        if key in self.turns:
            return self.hold(key, after, notify)
        if len(self._borrowed) >= (most := self._limits.turns):
            raise TurnwardError("busy", f"{most} turns of other nodes are resumed here (limits.turns).")
        lease = RemoteLease(self._cluster, key, after, notify, self._limits.detach_ms / 1000)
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
                lease = self.hold(first.key, first.after, lambda lease: loan.news.set())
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
