"""Actors: the mailbox, the reference through which callers reach one, and one-for-one supervision."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import background, worst_leaf
from turnward.actors.kernel.turn import Turn
from turnward.protocol.codec import Ask, ByRef, packed
from turnward.protocol.errors import Failure, TurnwardError

R = TypeVar("R")
T = TypeVar("T", bound=Turn | None)
T_contra = TypeVar("T_contra", bound=Turn | None, contravariant=True)
log = logging.getLogger("turnward")


class Actor(Protocol[T_contra]):
    """Private state, and one method that answers its messages."""

    async def handle(self, message: Any, turn: T_contra, /) -> object:
        """Answer one message. Each runs as a job of its own, so state is safe only between awaits."""


class Parcel:
    """A message as MessagePack, and beside it what goes by reference."""

    __slots__ = ("_beside", "_encoded")

    def __init__(self, message: object, code: str = "bad_message") -> None:
        self._beside: list[ByRef[object]] = []
        self._encoded = packed(message, partial(msgspec.msgpack.encode, enc_hook=self._set_aside), code)

    def open(self, kind: Any) -> Any:
        try:
            return msgspec.msgpack.decode(
                self._encoded, type=kind, dec_hook=lambda _, place: self._beside[place]
            )
        except (msgspec.ValidationError, RecursionError) as error:
            raise TurnwardError("bad_message", str(error)) from None

    def _set_aside(self, value: object) -> int:
        if not isinstance(value, ByRef):
            raise TypeError(f"{type(value).__name__} cannot be encoded")
        self._beside.append(value)
        return len(self._beside) - 1


@dataclass(eq=False, slots=True)
class _SoFar:
    """What a job had to show before it replied, was stopped or failed."""

    reply: Parcel | None = None


@dataclass(eq=False, slots=True)
class Envelope:
    """One call in a mailbox: its message, the scope that cancels its job, and the place for its reply."""

    payload: Parcel
    turn: Turn | None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    started: bool = False
    reply: Parcel | Failure | None = None
    so_far: _SoFar = field(default_factory=_SoFar)


_so_far = ContextVar[_SoFar]("so_far")
"""The running job's. It is not the whole envelope, which any task that the job starts would keep alive."""


def reply_so_far(reply: object) -> None:
    """Leave the caller a reply that reaches it even if this job is then stopped, or fails."""
    _so_far.get().reply = Parcel(reply, "bad_response")


class Ref(Generic[T]):
    """What callers hold of an actor. It and its mailbox outlive the actor's restarts."""

    def __init__(self, name: str, capacity: int, gate: FairLimiter | None = None) -> None:
        """A turn that has an owner waits at the `gate`, since a mailbox serves whoever came first."""
        self.name = name
        self._gate = gate
        self._send, self.mailbox = trio.open_memory_channel[Envelope](capacity)

    @property
    def stopped(self) -> Failure:
        return Failure("actor_stopped", f"The {self.name} has stopped.")

    async def ask(self, message: Ask[R], turn: T, keep: Callable[[R], None] | None = None) -> R:
        """Wait for the reply. However this returns, the job is no longer running and never will be.

        `keep` is given the job's `reply_so_far`, if it left one, even when this raises.
        """
        if self._gate and isinstance(turn, Turn) and turn.owner:
            async with self._gate.place_for(turn.owner):
                return await self._ask(message, turn, keep)
        return await self._ask(message, turn, keep)

    async def _ask(self, message: Ask[R], turn: T, keep: Callable[[R], None] | None) -> R:
        envelope = Envelope(Parcel(message), turn)
        with envelope.turn.linked(envelope.scope) if envelope.turn else nullcontext():
            try:
                await self._send.send(envelope)
                await envelope.done.wait()
            except trio.BrokenResourceError:
                raise TurnwardError.of(self.stopped) from None
            finally:
                envelope.scope.cancel()
                if envelope.started and not envelope.done.is_set():
                    with trio.CancelScope(shield=True):
                        await envelope.done.wait()
                if keep and envelope.so_far.reply:
                    keep(envelope.so_far.reply.open(message.reply_type()))
        # A reply that raced with a stop must not carry the caller on to its next step.
        await trio.lowlevel.checkpoint_if_cancelled()
        if not isinstance(envelope.reply, Parcel):
            raise TurnwardError.of(envelope.reply or self.stopped)
        reply: R = envelope.reply.open(message.reply_type())
        return reply

    def tell(self, message: Ask[None]) -> bool:
        """Post without waiting, outside any turn. False if the mailbox is full or closed."""
        try:
            self._send.send_nowait(Envelope(Parcel(message), None))
        except (trio.WouldBlock, trio.BrokenResourceError):
            return False
        return True

    def close(self) -> None:
        """Fail the calls that are queued, and all later ones."""
        while True:
            try:
                self.mailbox.receive_nowait().done.set()
            except trio.WouldBlock:
                return self.mailbox.close()


class TooManyCrashes(RuntimeError):
    """An actor crashed more often than its policy allows, so the supervisor gave up."""


@dataclass(frozen=True)
class Child(Generic[T]):
    """One actor, as the supervisor is told of it."""

    ref: Ref[T]
    accepts: Any
    """The union of its messages."""
    build: Callable[[], Actor[T]]
    jobs: int
    """How many it handles at once. The rest wait in its mailbox, and past that in their callers."""


@dataclass(frozen=True)
class Restarts:
    """How many crashes are borne in a window of seconds, and how long the pause after one is."""

    max_crashes: int = 10
    window: float = 10.0
    backoff: float = 0.01
    max_backoff: float = 0.5


async def supervise(
    children: Sequence[Child[Any]],
    on_restart: Callable[[str], None],
    policy: Restarts = Restarts(),
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve the children's mailboxes until cancelled, or until one crashes too often."""
    async with background() as nursery:
        for child in children:
            nursery.start_soon(_Keeper(child, policy, on_restart).run, name=child.ref.name)
        task_status.started()
        await trio.sleep_forever()


class _Keeper:
    """Runs one child. The jobs belong to the keeper, not the actor, so they outlive a restart."""

    def __init__(self, child: Child[Any], policy: Restarts, on_restart: Callable[[str], None]) -> None:
        self._child = child
        self._policy = policy
        self._on_restart = on_restart
        self._places = trio.Semaphore(child.jobs)
        self._actor = child.build()
        self._crashes: deque[float] = deque()
        self._resume_at = float("-inf")

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as jobs:
                while True:
                    await self._take_a_place()
                    # Not a variable: it would keep the last turn and its text alive.
                    jobs.start_soon(self._job, await self._next())
        finally:
            self._child.ref.close()

    async def _next(self) -> Envelope:
        """The next envelope. Those that wait all start in one pass, or a busy loop could not keep up."""
        try:
            return self._child.ref.mailbox.receive_nowait()
        except trio.WouldBlock:
            return await self._child.ref.mailbox.receive()

    async def _take_a_place(self) -> None:
        try:
            self._places.acquire_nowait()  # Saves a pass of the scheduler for each message.
        except trio.WouldBlock:
            await self._places.acquire()

    async def _job(self, envelope: Envelope) -> None:
        envelope.started = True
        _so_far.set(envelope.so_far)
        actor = None
        try:
            with envelope.scope:
                while trio.current_time() < self._resume_at:
                    await trio.sleep_until(self._resume_at)
                await trio.lowlevel.checkpoint_if_cancelled()
                actor = self._actor
                reply = await actor.handle(envelope.payload.open(self._child.accepts), envelope.turn)
                envelope.reply = Parcel(reply, "bad_response")
        except Exception as raised:
            error = worst_leaf(raised)
            if isinstance(error, TurnwardError):
                envelope.reply = error.failure
            else:
                self._crashed(actor, envelope, error)
        finally:
            self._places.release()
            envelope.done.set()

    def _crashed(self, actor: Actor[Any] | None, envelope: Envelope, error: BaseException) -> None:
        """Fail the one call, and rebuild the actor unless another job's crash has done so already."""
        name = self._child.ref.name
        log.exception("actor crashed", extra={"actor": name})
        envelope.reply = Failure("actor_crashed", f"The {name} crashed: {type(error).__name__}.")
        if actor is not self._actor:
            return
        if envelope.turn is None:  # A turn's job reads what others sent, so anyone could repeat its crash.
            self._spend_a_restart(error)
        self._actor = self._child.build()
        self._on_restart(name)

    def _spend_a_restart(self, cause: BaseException) -> None:
        """Back off, or give up if there have been too many crashes."""
        now = trio.current_time()
        policy = self._policy
        name = self._child.ref.name
        self._crashes.append(now)
        while self._crashes[0] <= now - policy.window:
            self._crashes.popleft()
        if len(self._crashes) > policy.max_crashes:
            raise TooManyCrashes(f"{name}: {len(self._crashes)} crashes in {policy.window:g} s") from cause
        self._resume_at = now + min(policy.backoff * 2 ** (len(self._crashes) - 1), policy.max_backoff)
