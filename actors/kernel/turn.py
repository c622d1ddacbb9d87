"""The turn: what owns all the work done for one command, and stops it all at once."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from turnward.actors.kernel.tasks import worst_leaf
from turnward.protocol.errors import Failure, Stop, TurnwardError

log = logging.getLogger("turnward")

COMPLETED = Stop("completed")
CANCELLED = Stop("cancelled")


def failure_from(raised: Exception) -> Failure:
    """What a caller is told of an exception. One that was not expected is logged."""
    error = worst_leaf(raised)
    if isinstance(error, TurnwardError):
        return error.failure
    log.error("turn crashed", exc_info=raised)
    return Failure("internal", f"The turn crashed: {type(error).__name__}.")


class Turn:
    """A cancel scope, the calls and child turns outstanding in it, and a write-once outcome."""

    def __init__(self, parent: "Turn | None" = None, owner: str | None = None) -> None:
        self.owner = owner
        """Whose share of the actors it uses, if it is held to one."""
        self.stopped: Stop | None = None
        self.stopped_at = 0.0
        self.parent = parent
        self._scopes: set[trio.CancelScope] = set()
        self._children: set[Turn] = set()

    def stop(self, reason: Stop) -> None:
        """Cancel everything the turn owns, before returning. The first reason wins."""
        if self.stopped:
            return
        self.stopped = reason
        self.stopped_at = trio.current_time()
        for scope in self._scopes:
            scope.cancel()
        for child in self._children:
            child.stop(reason)

    @contextmanager
    def linked(self, scope: trio.CancelScope) -> Iterator[None]:
        """While this is open, stopping the turn cancels `scope`, whichever task runs in it."""
        if self.stopped:
            scope.cancel()
        self._scopes.add(scope)
        try:
            yield
        finally:
            self._scopes.discard(scope)

    async def run(self, work: Callable[[], Awaitable[object]]) -> Stop:
        """Do `work` inside the turn and, once all of it has unwound, say how the turn ended."""
        if parent := self.parent:
            parent._children.add(self)
            if parent.stopped:
                self.stop(parent.stopped)
        try:
            with trio.CancelScope() as scope, self.linked(scope):
                await trio.lowlevel.checkpoint_if_cancelled()
                await work()
                self.stop(COMPLETED)
        except Exception as raised:
            self.stop(Stop.of(failure_from(raised)))
        finally:
            self.stop(CANCELLED)  # Only a cancel from outside gets here with no reason given.
            if parent:
                parent._children.discard(self)
        assert self.stopped
        return self.stopped
