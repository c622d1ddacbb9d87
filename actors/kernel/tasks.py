"""Small additions to Trio: nurseries that raise plain exceptions, and limiters of our own."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from turnward.protocol.errors import TurnwardError


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def worst_leaf(error: BaseException) -> BaseException:
    """A crash comes before an expected failure, which must not hide it."""
    return min(leaves(error), key=lambda leaf: isinstance(leaf, TurnwardError))


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery that is cancelled when its block ends, and that unwraps a lone or an expected failure."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(leaves(group)) > 1 and not all(isinstance(leaf, TurnwardError) for leaf in leaves(group)):
            raise
        error = worst_leaf(group)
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
