"""Nurseries for code whose callers expect plain exceptions."""

from collections.abc import AsyncIterator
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
