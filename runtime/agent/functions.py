"""A Python caller's typed functions, as tools, as checks and as finders of a final answer."""

import asyncio
import inspect
import json
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import WRAPPER_ASSIGNMENTS, partial, update_wrapper
from typing import Any, NamedTuple, cast, get_args, get_type_hints

import msgspec
import trio
from msgspec import Meta

from turnward.actors.kernel.tasks import one_per_run, worst_leaf
from turnward.protocol import codec
from turnward.protocol.codec import drop_none, without
from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.message import Opaque, ToolSpec
from turnward.protocol.plain import plain
from turnward.runtime.agent.spans import inside_span
from turnward.runtime.flows.checks import Check
from turnward.runtime.flows.command_checks import cannot_run

Field = tuple[str, Any, Any]
"""A name, a type, and a default or `msgspec.NODEFAULT`."""


class Shape(NamedTuple):
    """A Python type, as a JSON Schema and a way to read JSON as a value of it."""

    schema: Opaque
    decode: Callable[[str], Any]
    """Raises a TurnwardError that says what is wrong."""


def schema_of(kind: Any) -> Opaque:
    """The JSON Schema of a type, with the object at the top, where model servers want it."""
    [top], definitions = msgspec.json.schema_components([kind])
    if "$ref" in top:
        name = top["$ref"].rpartition("/")[2]
        recursive = top["$ref"].encode() + b'"' in msgspec.json.encode(definitions)
        top = without(definitions[name] if recursive else definitions.pop(name), "title")
    return top | drop_none(**{"$defs": definitions or None})


def shape_of(kind: Any) -> Shape:
    """The shape of a type. Pydantic is used only for its own types."""
    if not _needs_pydantic(kind):
        return Shape(schema_of(kind), partial(codec.decode, kind=kind))
    import pydantic

    adapter = pydantic.TypeAdapter(kind)

    def decode(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except pydantic.ValidationError as error:
            faults = (
                f"{fault['msg']} - at `$.{'.'.join(map(str, fault['loc']))}`" for fault in error.errors()
            )
            raise TurnwardError("bad_message", "; ".join(faults)) from None

    return Shape(without(adapter.json_schema(), "title"), decode)


def record_of(fields: list[Field]) -> Any:
    """A type with exactly these fields."""
    if not any(_needs_pydantic(kind) or _is_pydantics(default) for _, kind, default in fields):
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    if any(isinstance(part, Meta) for _, kind, _ in fields for part in _parts(kind)):
        raise TypeError("it mixes Pydantic's types with `msgspec.Meta`, which Pydantic would not enforce")
    import pydantic

    declared: Opaque = {
        name: (kind, ... if default is msgspec.NODEFAULT else default) for name, kind, default in fields
    }
    return pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **declared)


def _needs_pydantic(kind: Any) -> bool:
    return any(map(_is_pydantics, _parts(kind)))


def _parts(kind: Any, within: tuple[Any, ...] = ()) -> Iterator[Any]:
    """A type, and every type and annotation inside it."""
    if any(kind is outer for outer in within):
        return
    yield kind
    inner = list(get_args(kind))
    if isinstance(kind, type) and not _is_pydantics(kind):
        with suppress(NameError):
            inner += get_type_hints(kind, include_extras=True).values()
    for part in inner:
        yield from _parts(part, (*within, kind))


def _is_pydantics(thing: Any) -> bool:
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    return any(kind.__module__.startswith(("pydantic", "annotated_types")) for kind in classes)


MAX_THREADS = 256
_threads = one_per_run("tool threads", lambda: trio.CapacityLimiter(MAX_THREADS))
"""Not Trio's own: abandoned tools would use that up, and DNS and the store need it."""


def as_text(result: object) -> str:
    """What a user's function returned, as text that can be encoded. Anything but a string becomes JSON."""
    if isinstance(result, str):
        return encodable(result)
    return as_text(json.dumps(plain(result), ensure_ascii=False, separators=(",", ":")))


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

    def read(self, arguments: str) -> dict[str, Any]:
        """The model's arguments as the function takes them. Raises if they do not fit."""
        record = self._shape.decode(arguments.strip() or "{}")
        return {name: getattr(record, name) for name in self._names}

    async def call(self, arguments: str, traceparent: str | None) -> str:
        with inside_span(traceparent):
            return as_text(await call_user_function(self.function, **self.read(arguments)))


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


def function_check(function: Callable[[str], Any]) -> Check:
    """A Python caller's function as a check. It passes a text by returning something true."""

    async def fault_in(text: str) -> str | None:
        try:
            result = await call_user_function(function, text)
            if not (inspect.isawaitable(result) or inspect.isgenerator(result)):
                return None if _is_a_pass(result) else f"it returned {result!r}."
        except Exception as error:
            return error_text(error).removeprefix("Error: ")
        raise cannot_run(name, f"it returned a {type(result).__name__}, which is work not yet done.")

    name = getattr(function, "__name__", type(function).__name__)
    return Check(name, fault_in)


def _is_a_pass(result: object) -> bool:
    """`False, "why"` and a process that failed are true to Python, but are not meant so."""
    if isinstance(result, subprocess.CompletedProcess):
        return result.returncode == 0
    if isinstance(result, Mapping):
        return bool(result) and all(
            result.get(key, True) for key in ("passed", "pass", "ok", "success", "valid")
        )
    if isinstance(result, tuple | list):
        is_a_pair = len(result) == 2 and isinstance(result[1], str) and not isinstance(result[0], str)
        return bool(result[0] if is_a_pair else result) and not any(item is False for item in result)
    return bool(result)


async def found_by(function: Callable[[str], Any], text: str) -> str | None:
    """The final answer that a Python caller's function finds in a text."""
    try:
        answer = await call_user_function(function, text)
    except Exception as error:
        raise TurnwardError("no_answer", f"`answer_after` failed. {error_text(error)}") from None
    return None if answer is None else as_text(answer)
