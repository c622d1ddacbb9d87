"""Typed Python functions as tools."""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import WRAPPER_ASSIGNMENTS, partial, update_wrapper
from typing import Any, cast, get_type_hints

import msgspec
import trio

from turnward.actors.kernel.tasks import one_per_run, worst_leaf
from turnward.protocol import codec
from turnward.protocol.conversation import ToolSpec
from turnward.protocol.errors import TurnwardError
from turnward.runtime.agent.shapes import record_of, shape_of

MAX_THREADS = 256
_threads = one_per_run("tool threads", lambda: trio.CapacityLimiter(MAX_THREADS))
"""Not Trio's own: abandoned tools would use that up, and DNS and the store need it."""


def as_text(result: object) -> str:
    """What a user's function returned, as text that can be encoded. Anything but a string becomes JSON."""
    if isinstance(result, str):
        return result.encode(errors="replace").decode()  # A file's name may hold lone surrogates.
    plain = msgspec.to_builtins(result, str_keys=True, enc_hook=_plain)
    return as_text(json.dumps(plain, ensure_ascii=False, separators=(",", ":")))


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


@contextmanager
def no_exit() -> Iterator[None]:
    """Turn `SystemExit` into a failure.

    Code that wraps argparse or click exits on a model's bad arguments.
    """
    try:
        yield
    except* SystemExit as exits:
        raise TurnwardError("tool_failed", f"It tried to exit: {worst_leaf(exits)!r}.") from None


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def as_function(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Give a partial its function's name, and hide what it binds, which the model may not choose."""
    if not isinstance(tool, partial):
        return tool
    try:
        signature = inspect.signature(tool)
    except ValueError as error:
        raise TurnwardError("bad_tool", f"It cannot be a tool: {error}") from None
    named: Any = update_wrapper(partial(tool), tool.func, (*WRAPPER_ASSIGNMENTS, "__annotations__"))
    free = [parameter for name, parameter in signature.parameters.items() if name not in tool.keywords]
    named.__signature__ = signature.replace(parameters=free)
    return cast("Callable[..., Any]", named)


class FunctionTool:
    """A typed function as a tool. Its signature gives the schema, and its docstring the description."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            if is_async(inspect.unwrap(function)) and not is_async(function):
                raise TypeError("it is a plain function around an `async` one, so make its decorator `async`")
            hints = get_type_hints(function, include_extras=True)
            fields = []
            for name, parameter in inspect.signature(function).parameters.items():
                if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    raise TypeError(f"`{name}` cannot be passed by name")
                if name not in hints:
                    raise TypeError(f"`{name}` has no annotation")
                default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
                fields.append((name, hints[name], default))
            self._names = [name for name, _, _ in fields]
            self._shape = shape_of(record_of(fields))
            spec = ToolSpec(function.__name__, inspect.getdoc(function) or "", self._shape.schema)
        except (TypeError, NameError, AttributeError) as error:
            raise TurnwardError("bad_tool", f"{function!r} cannot be a tool: {error}") from None
        self.spec = codec.validated(spec, ToolSpec, "bad_tool")

    async def call(self, arguments: str) -> str:
        given = self._shape.decode(arguments.strip() or "{}")
        return as_text(
            await call_user_function(self.function, **{name: getattr(given, name) for name in self._names})
        )


async def call_user_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, which may be plain or `async`. A plain one runs in a thread."""
    call = partial(function, *args, **kwargs)
    with no_exit():
        if is_async(function):
            return await call()
        # A thread cannot be killed. It is left behind, and can ask `trio.from_thread.check_cancelled`.
        try:
            return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=_threads())
        except asyncio.CancelledError:  # From a loop of the function's own. It is no `Exception`.
            raise TurnwardError("tool_failed", "Its task was cancelled.") from None


def error_text(error: BaseException) -> str:
    """What the model is told when its tool fails."""
    error = worst_leaf(error)
    kind = "" if isinstance(error, TurnwardError) else f"{type(error).__name__}: "
    return as_text(f"Error: {kind}{error}")[:10_000]
