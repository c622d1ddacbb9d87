"""Detached turns that any node can resume: ours are lent out, and the others' are borrowed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Error, TurnEvent
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import bare
from turnward.runtime.cluster.borrowed import LOST_SECONDS, Borrowed
from turnward.runtime.cluster.directory import Directory
from turnward.runtime.cluster.leases import Detached, Lease, Resumable, Ring
from turnward.runtime.cluster.mail import PULL_SECONDS, Deliver, Events, Mail, Pull, Reach, Release, post
from turnward.runtime.flows.live import TurnKey

log = logging.getLogger("turnward")

MAX_UNSENT_ERRORS = 256


@dataclass
class _Loan:
    pull: Pull | None
    """The one that awaits its answer."""
    news: trio.Event = field(default_factory=trio.Event)
    errors: list[Error] = field(default_factory=list)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Shared(Detached):
    def __init__(
        self, nursery: trio.Nursery, limits: Limits, reach: Reach, cancel: Callable[[str, str], None]
    ) -> None:
        super().__init__(nursery, limits)
        broker = self._broker = reach.post
        self._cancel = cancel
        self._directory = Directory(reach, lambda: self.turns)
        self._borrowed: dict[str, Borrowed] = {}
        self._loans: dict[str, _Loan] = {}
        self.on_change = self._directory.changed
        broker.on_mail, broker.on_connect = self._read, lambda: self._directory.changed(*self.turns)
        nursery.start_soon(self._directory.run)

    def resume(self, key: TurnKey, after: int, ring: Ring) -> Lease:
        if key in self.turns:
            return self.hold(key, after, ring)
        if len(self._borrowed) >= (most := self._limits.turns):
            raise TurnwardError("busy", f"{most} turns of other nodes are resumed here (limits.turns).")
        lease = Borrowed(self._broker, key, after, ring, self._limits.detach_ms / 1000)
        self._borrowed[lease.id] = lease
        self._nursery.start_soon(self._borrow, lease)
        return lease

    async def _borrow(self, lease: Borrowed) -> None:
        await lease.run(self._directory, self._cancel)
        del self._borrowed[lease.id]

    def _read(self, raw: bytes) -> None:
        try:
            mail: Mail = codec.decode(raw, Mail, binary=True)
        except TurnwardError:
            return log.error("mail from another node is unreadable")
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
                        loan.errors.append(Error(error.code, str(error), key[1], bare(key[0])))
            case Release() if loan:
                loan.scope.cancel()

    async def _lend(self, first: Pull, loan: _Loan) -> None:
        """Until it is released, or the pulls stop. Then the turn's grace period begins."""
        lease = None
        try:
            with loan.scope:
                lease = self.hold(first.key, first.after, lambda lease: loan.news.set())
                while True:
                    loan.scope.deadline = trio.current_time() + 2 * LOST_SECONDS
                    await self._answer(loan, lease)
        except TurnwardError as error:
            refusal = Error(error.code, str(error), first.key[1], bare(first.key[0]))
            await post(self._broker, first.node, Events(first.lease, first.after, [refusal], True))
        finally:
            del self._loans[first.lease]
            if lease:
                lease.release()

    async def _answer(self, loan: _Loan, lease: Resumable) -> None:
        while not loan.pull:
            loan.news = trio.Event()
            await loan.news.wait()
        events: list[TurnEvent | Error] = []
        with trio.move_on_after(PULL_SECONDS):
            while True:
                lease.after, loan.news = loan.pull.after, trio.Event()
                if events := [*loan.errors, *lease.take()]:
                    break
                await loan.news.wait()
        pull, loan.pull, loan.errors = loan.pull, None, []
        await post(self._broker, pull.node, Events(pull.lease, pull.after, events, lease.finished))
