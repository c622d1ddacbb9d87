"""The same API from asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Generic, Self, TypeVar, Unpack

import trio

from turnward.protocol.commands import Addressed, Cancel, Opening
from turnward.protocol.events import Ended, TurnEvent
from turnward.protocol.message import Message
from turnward.protocol.records import HitRecord, Notice
from turnward.runtime.doors.python.dialling import DEFAULT_URL, TokenSource
from turnward.runtime.doors.python.embedded import Runtime, open_runtime
from turnward.runtime.doors.python.interface import Api, TurnHandle
from turnward.runtime.doors.python.options import RuntimeOptions, SettingOptions
from turnward.runtime.doors.python.portal import Portal, beside_asyncio, on_loop
from turnward.runtime.doors.python.remote import RECONNECT_FOR, Client, connect
from turnward.runtime.flows.live import Caller

T = TypeVar("T")


class Bridge(Api):
    """Async tools run on the caller's own loop."""

    def __init__(self, portal: Portal, inner: Api) -> None:
        self._portal, self._inner = portal, inner

    async def _wait(self, future: Future[T]) -> T:
        """Being cancelled here leaves the future alone, so that no event is lost."""
        return await asyncio.shield(asyncio.wrap_future(future))

    def _tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return on_loop(function)

    async def messages(self, session: str) -> list[Message]:
        return await self._wait(self._portal.start(partial(self._inner.messages, session)))

    async def replace_messages(self, session: str, messages: Sequence[Message | Mapping[str, Any]]) -> None:
        await self._wait(self._portal.start(partial(self._inner.replace_messages, session, messages)))

    async def delete_messages(self, session: str) -> None:
        await self._wait(self._portal.start(partial(self._inner.delete_messages, session)))

    def _open(self, command: Opening, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        caller = caller.with_functions(self._tool)
        return self._hold(command, lambda: self._inner._open(command, caller))

    @asynccontextmanager
    async def _hold(
        self, command: Addressed, opening: Callable[[], AbstractAsyncContextManager[TurnHandle]]
    ) -> AsyncIterator[TurnHandle]:
        opened, released = Future[TurnHandle](), trio.Event()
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

        holder, handle, events = self._portal.start(hold), None, Pulled[TurnEvent](self, lambda: anext(inner))
        try:
            inner = await self._wait(opened)
            handle = TurnHandle(
                command, receive, lambda told: sent.append(self._portal.call(partial(inner._send, told)))
            )
            yield handle
        finally:
            self._portal.call(released.set)
            events.close()
            ended = await self._wait(holder)
            if handle:
                handle.ended = ended


class Pulled(Generic[T]):
    """Items from the Trio side, one at a time. A wait that is cancelled loses none."""

    def __init__(self, bridge: Bridge, receive: Callable[[], Awaitable[T]]) -> None:
        self._bridge, self._receive = bridge, receive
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
    """Made by `open_asyncio_runtime`. It has the calls of `Runtime`."""

    _inner: Runtime

    async def hits(self) -> list[HitRecord]:
        return await self._wait(self._portal.start(self._inner.hits))

    async def acknowledge(self, ids: Sequence[str] | None = None) -> int:
        return await self._wait(self._portal.start(partial(self._inner.acknowledge, ids)))

    def configure(self, **patch: Unpack[SettingOptions]) -> None:
        self._portal.call(partial(self._inner.configure, **patch)).result()

    @contextmanager
    def observe(self) -> Iterator[Pulled[Notice]]:
        stack = ExitStack()
        subscribed = self._portal.call(lambda: stack.enter_context(self._inner.observe()))
        notices = Pulled[Notice](self, lambda: anext(subscribed.result()))
        try:
            yield notices
        finally:
            notices.close()
            self._portal.call(stack.close)


class AsyncioClient(Bridge):
    """Made by `connect_asyncio`. It has the calls of `Client`."""

    _inner: Client

    def resume(self, turn: str, session: str, after: int = -1) -> AbstractAsyncContextManager[TurnHandle]:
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
