"""The same API from plain threads."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from turnward.protocol.events import Ended, MidTurnEvent
from turnward.protocol.records import Notice
from turnward.protocol.results import OutputT, Verdict
from turnward.runtime.doors.python.bridge import AsyncioClient, AsyncioRuntime, Bridge
from turnward.runtime.doors.python.dialling import DEFAULT_URL, TokenSource
from turnward.runtime.doors.python.embedded import open_runtime
from turnward.runtime.doors.python.interface import Api, Asked, TurnHandle
from turnward.runtime.doors.python.options import (
    RuntimeOptions,
    TrackingOptions,
    TurnOptions,
    VerifyOptions,
)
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


class SyncClient(_SyncApi[_BlockingClient]):
    """The calls of `Client`, for plain threads, which may share it. It is made by `connect_sync`."""

    def resume(self, turn: str, session: str, after: int = -1) -> SyncTurn:
        """Take up a turn that was started with `detach=True`, from the event after `seq` `after`."""
        return SyncTurn(self._inner.resume(turn, session, after))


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
