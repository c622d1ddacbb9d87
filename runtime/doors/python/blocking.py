"""The same API from plain threads."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from turnward.protocol.events import ApprovalNeeded, Ended, ToolCalled, TurnEvent
from turnward.protocol.records import Notice
from turnward.runtime.doors.python.bridge import AsyncioClient, AsyncioRuntime, Bridge
from turnward.runtime.doors.python.dialling import DEFAULT_URL, TokenSource
from turnward.runtime.doors.python.embedded import open_runtime
from turnward.runtime.doors.python.interface import Api, Asked, TurnHandle
from turnward.runtime.doors.python.options import RuntimeOptions, SettingOptions, TrackingOptions, TurnOptions
from turnward.runtime.doors.python.portal import in_thread
from turnward.runtime.doors.python.remote import RECONNECT_FOR, connect

P = ParamSpec("P")
T = TypeVar("T")
B = TypeVar("B", bound=Bridge)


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

    @property
    def name(self) -> str:
        return self._inner.name

    def cancel(self, keep: int | None = None) -> None:
        self._inner.cancel(keep)

    def tool_result(
        self, call: ToolCalled, content: object, *, error: bool = False, fatal: bool = False
    ) -> None:
        self._inner.tool_result(call, content, error=error, fatal=fatal)

    def approve(self, call: ApprovalNeeded) -> None:
        self._inner.approve(call)

    def deny(self, call: ApprovalNeeded, reason: str = "") -> None:
        self._inner.deny(call, reason)

    result = _blocking(TurnHandle.result)
    step = _blocking(TurnHandle.step)
    finish = _blocking(TurnHandle.finish)


class _SyncApi(Generic[B]):
    def __init__(self, inner: B) -> None:
        self._inner = inner

    def turn(self, prompt: Asked | None = None, /, **options: Unpack[TurnOptions]) -> SyncTurn:
        return SyncTurn(self._inner.turn(prompt, **options))

    def tracking(self, problem: str, **options: Unpack[TrackingOptions]) -> SyncTurn:
        return SyncTurn(self._inner.tracking(problem, **options))

    verify = _blocking(Api.verify)
    select = _blocking(Api.select)
    compare = _blocking(Api.compare)
    track = _blocking(Api.track)
    criteria = _blocking(Api.criteria)
    messages = _blocking(Bridge.messages)
    replace_messages = _blocking(Bridge.replace_messages)
    delete_messages = _blocking(Bridge.delete_messages)


class SyncClient(_SyncApi[_BlockingClient]):
    """Made by `connect_sync`. Any number of threads may share it."""

    def resume(self, turn: str, session: str, after: int = -1) -> SyncTurn:
        return SyncTurn(self._inner.resume(turn, session, after))


class SyncRuntime(_SyncApi[_BlockingRuntime]):
    """Made by `open_sync_runtime`. Any number of threads may share it."""

    hits = _blocking(AsyncioRuntime.hits)
    acknowledge = _blocking(AsyncioRuntime.acknowledge)

    def configure(self, **patch: Unpack[SettingOptions]) -> None:
        self._inner.configure(**patch)

    @contextmanager
    def observe(self) -> Iterator[Iterator[Notice]]:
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
