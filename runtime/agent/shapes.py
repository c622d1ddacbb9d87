"""A Python type as a JSON Schema, and JSON as a value of it. Pydantic is used only for its own types."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
from msgspec import Meta

from turnward.protocol import codec
from turnward.protocol.codec import drop_none, without
from turnward.protocol.conversation import Opaque
from turnward.protocol.errors import TurnwardError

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
