"""Small additions to Trio: nurseries that raise plain exceptions, and things made once a run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from turnward.protocol.errors import TurnwardError

T = TypeVar("T")


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def worst_leaf(error: BaseException) -> BaseException:
    """The one exception to report of a group. An expected failure must not hide a crash."""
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


def one_per_run(name: str, make: Callable[[], T]) -> Callable[[], T]:
    """A getter of something that is made once for each `trio.run`, as Trio's limiter of threads is."""
    held = trio.lowlevel.RunVar[T](name)

    def get() -> T:
        try:
            return held.get()
        except LookupError:
            held.set(make())
            return held.get()

    return get
