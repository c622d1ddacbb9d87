"""The TypeScript types of the protocol, and the constants that the page shares with the gateway."""

import json
import re
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from msgspec import Struct, inspect

from turnward.protocol import commands, events, settings
from turnward.protocol.conversation import Stream
from turnward.protocol.errors import Outcome
from turnward.protocol.message import Function, Message
from turnward.protocol.options import description_of, options_in
from turnward.runtime.settings.sources import run_time_keys

MARK = "// The rest is written by `python -m tools.generate`, from the structs in protocol/."
ALIASES = {"Outcome": Outcome, "Stream": Stream}
ALWAYS_SENT = ("turn", "seq")
"""An event gets these on delivery, so their defaults are never seen."""
RENAMED = {events.Error: "Refusal", Function: "CalledFunction"}
"""JavaScript has an `Error` and a `Function` of its own."""


def declarations(current: str) -> str:
    """The client's own classes, which are written by hand above the mark, and then the protocol."""
    by_hand, mark, _ = current.partition(MARK)
    if not mark:
        raise ValueError(f"turnward.d.ts has lost the line: {MARK}")
    every_event = [*get_args(events.TurnEvent), events.Error]
    parts = [f"export type {name} = {_union(get_args(alias))};" for name, alias in ALIASES.items()]
    parts.append("export type TurnEvent =" + "".join(f"\n  | {_name(event)}" for event in every_event) + ";")
    parts += [_interface(struct) for struct in _structs_within(every_event)]
    parts.append(_options("StartFields", commands.Start))
    parts += [_options(section.__name__, section) for section in commands.SECTIONS.values()]
    return "\n\n".join([by_hand + mark, *parts]) + "\n"


def page_constants() -> str:
    """For each setting that the page could change, the choices or the bounds that the gateway accepts."""
    lines = [
        "// Written by `python -m tools.generate`, from protocol/settings.py.",
        "",
        "/** The score from which an answer counts as verified, and a task as done. */",
        f"export const VERIFIED = {settings.VERIFIED};",
        "",
        "/** By setting: its `choices`, its bounds as a number, or its bounds as a list of texts. */",
        "export const DECLARED = {",
    ]
    for key in sorted(run_time_keys()):
        kind: Any = settings.Settings
        for name in key.split("."):
            kind = options_in(kind)[name].type
        if declared := _bounds(inspect.type_info(kind)):
            lines.append(f'  "{key}": {json.dumps(declared)},')
    return "\n".join([*lines, "};", ""])


def _bounds(kind: inspect.Type) -> dict[str, object]:
    match kind:
        case inspect.UnionType(types=[inner, inspect.NoneType()]):
            return _bounds(inner) | {"optional": True}
        case inspect.LiteralType():
            return {"choices": kind.values}
        case inspect.IntType(ge=int(), le=int()):
            return {"min": kind.ge, "max": kind.le, "whole": True}
        case inspect.FloatType(gt=None):
            return {"min": kind.ge, "max": kind.le}
        case inspect.FloatType():
            return {"above": kind.gt, "max": kind.le}
        case inspect.VarTupleType(item_type=inspect.StrType() as item):
            return {"most": kind.max_length, "shortest": item.min_length, "longest": item.max_length}
    return {}


def _structs_within(roots: list[type[Struct]]) -> list[type[Struct]]:
    """These, and each struct that they hold. `Message` is written by hand, since it takes any field."""
    found = list(roots)
    for struct in found:
        for field in msgspec.structs.fields(struct):
            held = _structs_in(inspect.type_info(field.type))
            found += [inner for inner in held if inner not in found and inner is not Message]
    return found


def _structs_in(kind: inspect.Type) -> Iterator[type[Struct]]:
    match kind:
        case inspect.StructType():
            yield kind.cls
        case inspect.UnionType():
            for member in kind.types:
                yield from _structs_in(member)
        case inspect.ListType() | inspect.VarTupleType():
            yield from _structs_in(kind.item_type)
        case inspect.DictType():
            yield from _structs_in(kind.value_type)


def _interface(struct: type[Struct]) -> str:
    """What the gateway sends. A struct that omits its defaults never sends null for a field."""
    config = struct.__struct_config__
    lines = [f"{config.tag_field}: {json.dumps(config.tag)};"] if config.tag else []
    for field in msgspec.structs.fields(struct):
        members = _members(inspect.type_info(field.type))
        is_numbering = issubclass(struct, events.Event) and field.name in ALWAYS_SENT
        lines += _comment(description_of(struct, field.name))
        if field.required or is_numbering or not config.omit_defaults:
            lines.append(f"{field.name}: {' | '.join(members)};")
        else:
            lines.append(f"{field.name}?: {' | '.join(member for member in members if member != 'null')};")
    return _block(_name(struct), struct.__doc__, lines)


def _options(name: str, struct: type[Struct]) -> str:
    """What a client sends. It may leave out any field."""
    lines = []
    for option in options_in(struct).values():
        kind = " | ".join(_members(inspect.type_info(option.type)))
        if struct is commands.Start and option.name in commands.SECTIONS:
            kind = f"{commands.SECTIONS[option.name].__name__} | boolean | null"
        lines += _comment(
            description_of(struct, option.name) or description_of(settings.Settings, option.name)
        )
        lines.append(f"{option.name}?: {kind};")
    return _block(name, struct.__doc__, lines)


def _block(name: str, doc: str | None, lines: list[str]) -> str:
    summary = (doc or "").partition("\n")[0]
    return "\n".join(
        [*_comment(summary), f"export interface {name} {{", *(f"  {line}" for line in lines), "}"]
    )


def _comment(text: str) -> list[str]:
    text = re.sub(r"\bNone\b", "`null`", text)
    return [f"/** {text} */"] if text else []


def _members(kind: inspect.Type) -> list[str]:
    """The members of a union, or the one type."""

    def source(inner: inspect.Type) -> str:
        return " | ".join(_members(inner))

    match kind:
        case inspect.Metadata():
            return _members(kind.type)
        case inspect.UnionType():
            return [member for inner in kind.types for member in _members(inner)]
        case inspect.LiteralType():
            named = [name for name, alias in ALIASES.items() if set(get_args(alias)) == set(kind.values)]
            return named or [_union(kind.values)]
        case inspect.ListType() | inspect.VarTupleType():
            return [f"Array<{source(kind.item_type)}>"]
        case inspect.TupleType():
            return [f"[{', '.join(map(source, kind.item_types))}]"]
        case inspect.DictType(value_type=inspect.AnyType()):
            return ["object"]
        case inspect.DictType():
            return [f"Record<string, {source(kind.value_type)}>"]
        case inspect.StructType():
            return [_name(kind.cls)]
    return [_PLAIN[type(kind)]]


def _union(values: tuple[object, ...]) -> str:
    return " | ".join(map(json.dumps, values))


def _name(struct: type[Struct]) -> str:
    return RENAMED.get(struct, struct.__name__)


_PLAIN = {
    inspect.AnyType: "unknown",
    inspect.NoneType: "null",
    inspect.BoolType: "boolean",
    inspect.IntType: "number",
    inspect.FloatType: "number",
    inspect.StrType: "string",
}
