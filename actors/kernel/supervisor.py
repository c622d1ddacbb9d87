"""One-for-one supervision."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import trio

from turnward.actors.kernel.actor import Actor, Envelope, Parcel, Ref, T, current_envelope
from turnward.actors.kernel.tasks import background, worst_leaf
from turnward.protocol.errors import Failure, TurnwardError

log = logging.getLogger("turnward")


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
        current_envelope.set(envelope)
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
