"""An actor's mailbox, and the reference through which callers reach it."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.turn import Turn
from turnward.protocol.codec import Ask, ByRef, packed
from turnward.protocol.errors import Failure, TurnwardError

R = TypeVar("R")
T = TypeVar("T", bound=Turn | None)
T_contra = TypeVar("T_contra", bound=Turn | None, contravariant=True)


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
class Envelope:
    """One call in a mailbox: its message, the scope that cancels its job, and the place for its reply."""

    payload: Parcel
    turn: Turn | None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    started: bool = False
    reply: Parcel | Failure | None = None
    so_far: Parcel | None = None
    """What the job had to show before it replied, was stopped or failed."""


current_envelope = ContextVar[Envelope]("envelope")
"""The envelope of the job that is running."""


def reply_so_far(reply: object) -> None:
    """Leave the caller a reply that reaches it even if this job is then stopped, or fails."""
    current_envelope.get().so_far = Parcel(reply, "bad_response")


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
                if keep and envelope.so_far:
                    keep(envelope.so_far.open(message.reply_type()))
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
