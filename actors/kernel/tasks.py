"""Small additions to Trio: nurseries that raise plain exceptions, and limiters of our own."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio


def first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _lone(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return len(error.exceptions) == 1 and _lone(error.exceptions[0])
    return True


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery that is cancelled when its block ends, and that raises a lone exception unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if not _lone(group):
            raise
        error = first_leaf(group)
        raise error from error.__cause__


def limiter_per_run(name: str, tokens: int) -> Callable[[], trio.CapacityLimiter]:
    """Like Trio's limiter of threads, there is one for each `trio.run`."""
    held = trio.lowlevel.RunVar[trio.CapacityLimiter](name)

    def limiter() -> trio.CapacityLimiter:
        try:
            return held.get()
        except LookupError:
            held.set(trio.CapacityLimiter(tokens))
            return held.get()

    return limiter
