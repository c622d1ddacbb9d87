"""Trio in a thread of its own, and the ways into it and back out."""

import asyncio
import contextvars
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import trio
from anyio.from_thread import start_blocking_portal

from turnward.runtime.agent.functions import is_async, no_exit

T = TypeVar("T")


class Portal:
    """Makes calls in Trio's thread, and never waits for it. AnyIO's own does, which would hold up a loop."""

    def __init__(self, token: trio.lowlevel.TrioToken) -> None:
        self._token = token

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Calls run in the order in which they were made."""
        future = Future[T]()

        def run() -> None:
            with _settling(future):
                future.set_result(function())

        self._token.run_sync_soon(run)
        return future

    def start(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """The task has the caller's context variables. Cancelling the future cancels it."""
        future = Future[T]()
        scope = trio.CancelScope()

        async def run() -> None:
            with _settling(future), scope:
                future.set_result(await function())

        def on_done(future: Future[T]) -> None:
            if future.cancelled():
                with suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(scope.cancel)

        context = contextvars.copy_context()
        self._token.run_sync_soon(lambda: trio.lowlevel.spawn_system_task(run, context=context))
        future.add_done_callback(on_done)
        return future


@contextmanager
def _settling(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            future.set_exception(error)
    finally:
        future.cancel()  # Only if Trio itself is ending.


@contextmanager
def in_thread(opening: AbstractAsyncContextManager[T]) -> Iterator[tuple[Portal, T]]:
    with start_blocking_portal("trio") as thread:
        entering = thread.wrap_async_context_manager(opening)
        opened = entering.__enter__()
        try:
            yield Portal(thread.call(trio.lowlevel.current_trio_token)), opened
        finally:
            entering.__exit__(None, None, None)  # The caller's exception is not Trio's to handle.


@asynccontextmanager
async def beside_asyncio(opening: AbstractAsyncContextManager[T]) -> AsyncIterator[tuple[Portal, T]]:
    stack = ExitStack()
    entering = asyncio.ensure_future(asyncio.to_thread(stack.enter_context, in_thread(opening)))
    try:
        yield await asyncio.shield(entering)
    finally:
        await asyncio.wait([entering])
        await asyncio.to_thread(stack.close)  # In a thread, because tools need this loop to unwind.


def on_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Trio await an asyncio function. A stop cancels its task, and waits for it to unwind."""
    if not is_async(function):
        return function
    loop = asyncio.get_running_loop()

    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        done = trio.Event()
        token = trio.lowlevel.current_trio_token()
        tasks: list[asyncio.Task[Any]] = []

        async def contained() -> Any:
            with no_exit():  # asyncio would raise it out of the caller's loop.
                return await function(*args, **kwargs)

        def start() -> None:
            tasks.append(loop.create_task(contained()))
            tasks[0].add_done_callback(lambda task: token.run_sync_soon(done.set))

        loop.call_soon_threadsafe(start)  # It has our context variables, which are those of the turn.
        try:
            await done.wait()
        except BaseException as stop:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            with trio.CancelScope(shield=True):
                await done.wait()
            has_a_result = not tasks[0].cancelled() and tasks[0].exception() is None
            if not (has_a_result and isinstance(stop, trio.Cancelled)):  # What it did must not be lost.
                raise
        if tasks[0].cancelled():
            raise RuntimeError("its task was cancelled")
        return tasks[0].result()

    return call
