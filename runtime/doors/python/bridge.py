"""The same API from asyncio."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

import trio

from turnward.protocol.commands import Addressed, Cancel, Opening
from turnward.protocol.events import Ended, TurnEvent
from turnward.protocol.records import Notice
from turnward.runtime.doors.python.dialling import DEFAULT_URL, TokenSource
from turnward.runtime.doors.python.embedded import Runtime, open_runtime
from turnward.runtime.doors.python.interface import Api, TurnHandle
from turnward.runtime.doors.python.options import RuntimeOptions, SettingOptions
from turnward.runtime.doors.python.portal import Portal, beside_asyncio, on_loop
from turnward.runtime.doors.python.remote import RECONNECT_FOR, Client, connect
from turnward.runtime.flows.live import Caller

T = TypeVar("T")


P = ParamSpec("P")


def _in_trio(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The same call, made in Trio's thread and awaited in the caller's."""

    @functools.wraps(method, updated=())
    async def call(self: "Bridge", /, *args: P.args, **kwargs: P.kwargs) -> T:
        inner = partial(getattr(self._inner, method.__name__), *args, **kwargs)
        result: T = await self._wait(self._portal.start(inner))
        return result

    return call


class Bridge(Api):
    """The calls of an `Api` that lives in Trio's thread. `async` tools run on the caller's own loop."""

    def __init__(self, portal: Portal, inner: Api) -> None:
        self._portal = portal
        self._inner = inner

    async def _wait(self, future: Future[T]) -> T:
        """Being cancelled here leaves the future alone, so that no event is lost."""
        return await asyncio.shield(asyncio.wrap_future(future))

    def _tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return on_loop(function)

    messages = _in_trio(Api.messages)
    replace_messages = _in_trio(Api.replace_messages)
    delete_messages = _in_trio(Api.delete_messages)

    def _open(self, command: Opening, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        caller = caller.with_functions(self._tool)
        return self._hold(command, lambda: self._inner._open(command, caller))

    @asynccontextmanager
    async def _hold(
        self, command: Addressed, opening: Callable[[], AbstractAsyncContextManager[TurnHandle]]
    ) -> AsyncIterator[TurnHandle]:
        """A task in Trio's thread holds the real turn open for as long as this block runs."""
        opened = Future[TurnHandle]()
        released = trio.Event()
        sent: deque[Future[None]] = deque()

        async def hold() -> Ended | None:
            try:
                async with opening() as inner:
                    opened.set_result(inner)
                    await released.wait()
            except Exception as error:
                opened.set_exception(error)
                return None
            return inner.ended

        async def receive() -> TurnEvent:
            while sent:  # A command that was refused raises here.
                await self._wait(sent.popleft())
            return await anext(events)

        def send(told: Addressed) -> None:
            sent.append(self._portal.call(partial(inner._send, told)))

        holder = self._portal.start(hold)
        events = ThreadIterator[TurnEvent](self, lambda: anext(inner))
        handle = None
        try:
            inner = await self._wait(opened)
            handle = TurnHandle(command, receive, send)
            yield handle
        finally:
            self._portal.call(released.set)
            events.close()
            ended = await self._wait(holder)
            if handle:
                handle.ended = ended


class ThreadIterator(Generic[T]):
    """Items from the Trio side, one at a time. A wait that is cancelled loses none."""

    def __init__(self, bridge: Bridge, receive: Callable[[], Awaitable[T]]) -> None:
        self._bridge = bridge
        self._receive = receive
        self._pending: Future[T] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._pending = self._pending or self._bridge._portal.start(self._receive)
        try:
            item = await self._bridge._wait(self._pending)
        except Exception:
            self._pending = None
            raise
        self._pending = None
        return item

    def close(self) -> None:
        if self._pending:
            self._pending.cancel()


class AsyncioRuntime(Bridge):
    """The calls of `Runtime`, for asyncio. It is made by `open_asyncio_runtime`."""

    _inner: Runtime

    hits = _in_trio(Runtime.hits)
    acknowledge = _in_trio(Runtime.acknowledge)

    def configure(self, **patch: Unpack[SettingOptions]) -> None:
        """Change settings for the turns to come. It waits briefly for Trio's thread to take the change."""
        self._portal.call(partial(self._inner.configure, **patch)).result()

    @contextmanager
    def observe(self) -> Iterator[AsyncIterator[Notice]]:
        """Notices about all turns. An observer that falls behind gets a `lagged` error."""
        stack = ExitStack()
        subscribed = self._portal.call(lambda: stack.enter_context(self._inner.observe()))
        notices = ThreadIterator[Notice](self, lambda: anext(subscribed.result()))
        try:
            yield notices
        finally:
            notices.close()
            self._portal.call(stack.close)


class AsyncioClient(Bridge):
    """The calls of `Client`, for asyncio. It is made by `connect_asyncio`."""

    _inner: Client

    def resume(self, turn: str, session: str, after: int = -1) -> AbstractAsyncContextManager[TurnHandle]:
        """Take up a turn that was started with `detach=True`, from the event after `seq` `after`."""
        return self._hold(
            Cancel(turn=turn, session=session), partial(self._inner.resume, turn, session, after)
        )


@asynccontextmanager
async def connect_asyncio(
    url: str = DEFAULT_URL, *, token: TokenSource = None, reconnect_s: float = RECONNECT_FOR
) -> AsyncIterator[AsyncioClient]:
    """`connect` for asyncio."""
    source = on_loop(token) if callable(token) else token
    async with beside_asyncio(connect(url, token=source, reconnect_s=reconnect_s)) as (portal, client):
        yield AsyncioClient(portal, client)


@asynccontextmanager
async def open_asyncio_runtime(**options: Unpack[RuntimeOptions]) -> AsyncIterator[AsyncioRuntime]:
    """`open_runtime` for asyncio. Cancelling a task that is using a turn stops the turn."""
    providers = options.get("providers") or {}
    options["providers"] = {name: on_loop(provider) for name, provider in providers.items()}
    async with beside_asyncio(open_runtime(**options)) as (portal, runtime):
        yield AsyncioRuntime(portal, runtime)
