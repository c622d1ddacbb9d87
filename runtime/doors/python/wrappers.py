"""The same API from asyncio and from plain threads. Each call is one line that names the call it wraps."""

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

import trio

from turnward.protocol.commands import Addressed, Opening, Resume
from turnward.protocol.events import Ended, MidTurnEvent, TurnEvent
from turnward.protocol.records import Notice
from turnward.protocol.results import OutputT, Verdict
from turnward.runtime.agent.functions import is_async
from turnward.runtime.doors.python.api import Api, Asked, Resuming, TurnHandle
from turnward.runtime.doors.python.client import RECONNECT_FOR, Client, connect
from turnward.runtime.doors.python.connecting import DEFAULT_URL
from turnward.runtime.doors.python.embedded import Runtime, open_runtime
from turnward.runtime.doors.python.options import (
    ResumeOptions,
    RuntimeOptions,
    SettingOptions,
    TrackingOptions,
    TurnOptions,
    VerifyOptions,
)
from turnward.runtime.doors.python.portal import Portal, beside_asyncio, in_thread, on_loop
from turnward.runtime.doors.python.renewal import TokenSource
from turnward.runtime.flows.live import Caller

T = TypeVar("T")
P = ParamSpec("P")
B = TypeVar("B", bound="Bridge")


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
    revoke = _in_trio(Api.revoke)
    erase = _in_trio(Api.erase)
    _mint = _in_trio(Api._mint)
    _usage = _in_trio(Api._usage)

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


class AsyncioClient(Bridge, Resuming):
    """The calls of `Client`, for asyncio. It is made by `connect_asyncio`."""

    _inner: Client

    claim = _in_trio(Client.claim)

    def _follow(self, command: Resume, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        caller = caller.with_functions(self._tool)
        return self._hold(command, lambda: self._inner._follow(command, caller))


async def _fetched(fetch: Callable[[], str | Awaitable[str]]) -> str:
    """A plain function may block, or may be a lambda that gives a coroutine of the caller's loop."""
    token = fetch() if is_async(fetch) else await asyncio.to_thread(fetch)
    return await token if inspect.isawaitable(token) else token


@asynccontextmanager
async def connect_asyncio(
    url: str = DEFAULT_URL, *, token: TokenSource = None, reconnect_s: float = RECONNECT_FOR
) -> AsyncIterator[AsyncioClient]:
    """`connect` for asyncio."""
    source = on_loop(partial(_fetched, token)) if callable(token) else token
    async with beside_asyncio(connect(url, token=source, reconnect_s=reconnect_s)) as (portal, client):
        yield AsyncioClient(portal, client)


@asynccontextmanager
async def open_asyncio_runtime(**options: Unpack[RuntimeOptions]) -> AsyncIterator[AsyncioRuntime]:
    """`open_runtime` for asyncio. Cancelling a task that is using a turn stops the turn."""
    providers = options.get("providers") or {}
    options["providers"] = {name: on_loop(provider) for name, provider in providers.items()}
    async with beside_asyncio(open_runtime(**options)) as (portal, runtime):
        yield AsyncioRuntime(portal, runtime)


class _Blocking(Bridge):
    """Its coroutines block instead of suspending, so `_finish` can run them with no event loop."""

    async def _wait(self, future: Future[T]) -> T:
        return future.result()

    def _tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


class _BlockingRuntime(_Blocking, AsyncioRuntime):
    pass


class _BlockingClient(_Blocking, AsyncioClient):
    pass


def _finish(awaitable: Awaitable[T]) -> T:
    """Run a coroutine that blocks and never suspends."""
    try:
        next(awaitable.__await__())
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("a blocking call suspended")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The same call, which blocks the thread in place of awaiting."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(self._inner, *args, **kwargs))

    return call


def _direct(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """The same call, of a method that is not `async`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._inner, *args, **kwargs)

    return call


class SyncTurn(Generic[OutputT]):
    """A running turn, for `with` and `for`. It has the calls of `TurnHandle`."""

    def __init__(self, opening: AbstractAsyncContextManager[TurnHandle[OutputT]]) -> None:
        self._opening = opening

    def __enter__(self) -> Self:
        self._inner = _finish(self._opening.__aenter__())
        return self

    def __exit__(self, *error: object) -> None:
        _finish(self._opening.__aexit__(None, None, None))

    def __iter__(self) -> Iterator[MidTurnEvent | Ended[OutputT]]:
        while not self.ended:
            yield _finish(anext(self._inner))

    @property
    def ended(self) -> Ended[OutputT] | None:
        """Its last event, once that has been read or the block has been left."""
        return self._inner.ended

    @property
    def name(self) -> str:
        """The name that it has in its session."""
        return self._inner.name

    def result(self) -> Ended[OutputT]:
        """Skip the remaining events and wait for the end."""
        return _finish(self._inner.result())

    cancel = _direct(TurnHandle.cancel)
    tool_result = _direct(TurnHandle.tool_result)
    approve = _direct(TurnHandle.approve)
    deny = _direct(TurnHandle.deny)
    step = _blocking(TurnHandle.step)
    finish = _blocking(TurnHandle.finish)


class _SyncApi(Generic[B]):
    def __init__(self, inner: B) -> None:
        self._inner = inner

    @overload
    def turn(
        self, prompt: Asked | None = None, /, *, output: type[T], **options: Unpack[TurnOptions]
    ) -> SyncTurn[T]: ...

    @overload
    def turn(
        self, prompt: Asked | None = None, /, *, output: object = None, **options: Unpack[TurnOptions]
    ) -> SyncTurn: ...

    def turn(
        self, prompt: Asked | None = None, /, *, output: object = None, **options: Unpack[TurnOptions]
    ) -> SyncTurn:
        """Start a turn from a question or a conversation. Leaving the block stops it."""
        return SyncTurn(self._inner.turn(prompt, output=output, **options))

    @overload
    def verify(
        self, /, question: Asked, n: int | None = None, *, output: type[T], **options: Unpack[VerifyOptions]
    ) -> Verdict[T]: ...

    @overload
    def verify(
        self,
        /,
        question: Asked,
        n: int | None = None,
        *,
        output: object = None,
        **options: Unpack[VerifyOptions],
    ) -> Verdict: ...

    def verify(
        self,
        /,
        question: Asked,
        n: int | None = None,
        *,
        output: object = None,
        **options: Unpack[VerifyOptions],
    ) -> Verdict:
        """The best of `n` guarded answers. It takes the `verify` settings beside a turn's options."""
        return _finish(self._inner.verify(question, n, output=output, **options))

    def tracking(self, problem: str, **options: Unpack[TrackingOptions]) -> SyncTurn:
        """`track`, a step at a time: see `SyncTurn.step` and `SyncTurn.finish`."""
        return SyncTurn(self._inner.tracking(problem, **options))

    select = _blocking(Api.select)
    compare = _blocking(Api.compare)
    track = _blocking(Api.track)
    criteria = _blocking(Api.criteria)
    messages = _blocking(Bridge.messages)
    replace_messages = _blocking(Bridge.replace_messages)
    delete_messages = _blocking(Bridge.delete_messages)
    mint = _blocking(Api.mint)
    revoke = _blocking(Bridge.revoke)
    erase = _blocking(Bridge.erase)
    usage = _blocking(Api.usage)
    usage_by_tenant = _blocking(Api.usage_by_tenant)


class SyncClient(_SyncApi[_BlockingClient]):
    """The calls of `Client`, for plain threads, which may share it. It is made by `connect_sync`."""

    claim = _blocking(AsyncioClient.claim)

    @overload
    def resume(
        self, turn: str, session: str, after: int = -1, *, output: type[T], **options: Unpack[ResumeOptions]
    ) -> SyncTurn[T]: ...

    @overload
    def resume(
        self,
        turn: str,
        session: str,
        after: int = -1,
        *,
        output: object = None,
        **options: Unpack[ResumeOptions],
    ) -> SyncTurn: ...

    def resume(
        self,
        turn: str,
        session: str,
        after: int = -1,
        *,
        output: object = None,
        **options: Unpack[ResumeOptions],
    ) -> SyncTurn:
        """Take up a turn that was started with `detach=True`, with its `tools` and its `output`."""
        return SyncTurn(self._inner.resume(turn, session, after, output=output, **options))


class SyncRuntime(_SyncApi[_BlockingRuntime]):
    """The calls of `Runtime`, for plain threads, which may share it. It is made by `open_sync_runtime`."""

    hits = _blocking(AsyncioRuntime.hits)
    acknowledge = _blocking(AsyncioRuntime.acknowledge)

    configure = _direct(AsyncioRuntime.configure)

    @contextmanager
    def observe(self) -> Iterator[Iterator[Notice]]:
        """Notices about all turns. An observer that falls behind gets a `lagged` error."""
        with self._inner.observe() as notices:
            yield iter(lambda: _finish(anext(notices)), None)


@contextmanager
def open_sync_runtime(**options: Unpack[RuntimeOptions]) -> Iterator[SyncRuntime]:
    """`open_runtime` for code with no event loop."""
    with in_thread(open_runtime(**options)) as (portal, runtime):
        yield SyncRuntime(_BlockingRuntime(portal, runtime))


@contextmanager
def connect_sync(
    url: str = DEFAULT_URL, *, token: TokenSource = None, reconnect_s: float = RECONNECT_FOR
) -> Iterator[SyncClient]:
    """`connect` for code with no event loop."""
    with in_thread(connect(url, token=token, reconnect_s=reconnect_s)) as (portal, client):
        yield SyncClient(_BlockingClient(portal, client))
