"""The same API from asyncio or plain threads. Trio runs in a thread of its own, behind a portal."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import trio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from turnward.protocol.commands import Opening
from turnward.protocol.events import Ended, TurnEvent
from turnward.protocol.records import HitRecord
from turnward.runtime.api import Api, TurnHandle
from turnward.runtime.embedded import Runtime, open_runtime
from turnward.runtime.functions import is_async, no_exit
from turnward.runtime.job import Extras

P = ParamSpec("P")
T = TypeVar("T")


class AsyncioRuntime(Api):
    """Made by `open_asyncio_runtime`. Async tools run on the caller's own loop."""

    def __init__(self, portal: BlockingPortal, runtime: Runtime) -> None:
        self._portal, self._runtime = portal, runtime

    async def hits(self) -> list[HitRecord]:
        return await self._wait(self._portal.start_task_soon(self._runtime.hits))

    async def _wait(self, future: Future[T]) -> T:
        """Being cancelled here leaves the future alone, so that no event is lost."""
        return await asyncio.shield(asyncio.wrap_future(future))

    def _tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _on_loop(function)

    @asynccontextmanager
    async def _open(self, command: Opening, extras: Extras) -> AsyncIterator[TurnHandle]:
        opened, closed = Future[TurnHandle](), Future[Ended | None]()
        extras = replace(extras, tools=[self._tool(function) for function in extras.tools])

        async def hold() -> None:
            inner = None
            try:
                async with self._runtime._open(command, extras) as inner:
                    opened.set_result(inner)
                    await trio.sleep_forever()
            except Exception as error:
                opened.set_exception(error)
            finally:
                closed.set_result(inner.ended if inner else None)

        async def receive() -> TurnEvent:
            pending[:] = pending or [self._portal.start_task_soon(inner.__anext__)]
            event = await self._wait(pending[0])
            pending.clear()
            return event

        holder, handle = self._portal.start_task_soon(hold), None
        pending: list[Future[TurnEvent]] = []
        try:
            inner = await self._wait(opened)
            handle = TurnHandle(command, receive, functools.partial(self._portal.call, inner._send))
            yield handle
        finally:
            holder.cancel()
            for future in pending:
                future.cancel()
            ended = await self._wait(closed)
            if handle:
                handle.ended = ended


def _on_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Trio await an asyncio function. A stop cancels its task, and waits for it to unwind."""
    if not is_async(function):
        return function
    loop = asyncio.get_running_loop()

    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        tasks: list[asyncio.Task[Any]] = []

        async def contained() -> Any:
            with no_exit():  # asyncio would raise it out of the caller's loop.
                return await function(*args, **kwargs)

        def start() -> None:
            tasks.append(loop.create_task(contained()))
            tasks[0].add_done_callback(lambda task: token.run_sync_soon(done.set))

        loop.call_soon_threadsafe(start)
        try:
            await done.wait()
        finally:
            if not done.is_set():
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                with trio.CancelScope(shield=True):
                    await done.wait()
        if tasks[0].cancelled():
            raise RuntimeError("its task was cancelled")
        return tasks[0].result()

    return call


@contextmanager
def _in_thread(settings: dict[str, Any]) -> Iterator[tuple[BlockingPortal, Runtime]]:
    with start_blocking_portal("trio") as portal:
        opening = portal.wrap_async_context_manager(open_runtime(**settings))
        runtime = opening.__enter__()
        try:
            yield portal, runtime
        finally:
            opening.__exit__(None, None, None)  # The caller's exception is not Trio's to handle.


@asynccontextmanager
async def open_asyncio_runtime(**settings: Any) -> AsyncIterator[AsyncioRuntime]:
    """`open_runtime` for asyncio. Cancelling a task that is using a turn stops the turn."""
    settings["providers"] = {name: _on_loop(p) for name, p in settings.get("providers", {}).items()}
    stack = ExitStack()
    runtime = AsyncioRuntime(*stack.enter_context(_in_thread(settings)))
    try:
        yield runtime
    finally:
        await asyncio.to_thread(stack.close)  # In a thread, because tools need this loop to unwind.


class _Blocking(AsyncioRuntime):
    """Its coroutines block instead of suspending, so `_finish` can run them with no event loop."""

    async def _wait(self, future: Future[T]) -> T:
        return future.result()

    def _tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


def _finish(awaitable: Awaitable[T]) -> T:
    try:
        next(awaitable.__await__())
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("a blocking call suspended")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(self._inner, *args, **kwargs))

    return call


class SyncTurn:
    """`TurnHandle`, for `with` and `for`."""

    def __init__(self, opening: AbstractAsyncContextManager[TurnHandle]) -> None:
        self._opening = opening

    def __enter__(self) -> Self:
        self._inner = _finish(self._opening.__aenter__())
        return self

    def __exit__(self, *error: object) -> None:
        _finish(self._opening.__aexit__(None, None, None))

    def __iter__(self) -> Iterator[TurnEvent]:
        while not self.ended:
            yield _finish(anext(self._inner))

    @property
    def ended(self) -> Ended | None:
        return self._inner.ended

    def cancel(self) -> None:
        self._inner.cancel()

    result = _blocking(TurnHandle.result)
    step = _blocking(TurnHandle.step)
    finish = _blocking(TurnHandle.finish)


class SyncRuntime:
    """Made by `open_sync_runtime`. Any number of threads may share it."""

    def __init__(self, inner: _Blocking) -> None:
        self._inner = inner

    def turn(self, *prompt: Any, **options: Any) -> SyncTurn:
        return SyncTurn(self._inner.turn(*prompt, **options))

    def tracking(self, problem: str, **options: Any) -> SyncTurn:
        return SyncTurn(self._inner.tracking(problem, **options))

    verify = _blocking(Api.verify)
    select = _blocking(Api.select)
    compare = _blocking(Api.compare)
    track = _blocking(Api.track)
    criteria = _blocking(Api.criteria)
    hits = _blocking(AsyncioRuntime.hits)


@contextmanager
def open_sync_runtime(**settings: Any) -> Iterator[SyncRuntime]:
    """`open_runtime` for code with no event loop."""
    with _in_thread(settings) as (portal, runtime):
        yield SyncRuntime(_Blocking(portal, runtime))
