"""The `TypedDict`s of the Python API's keyword arguments, made from the settings and the commands."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, inspect

from turnward.protocol import commands, settings
from turnward.protocol.codec import without
from turnward.protocol.message import Message
from turnward.protocol.options import AT_RUN_TIME, TO_SELECT, Option, options_in

HEAD = '''\
"""The keyword arguments of the Python API. docs/reference.md says what each one does.

This file is written by `python -m tools.generate`, from `protocol/settings.py` and `protocol/commands.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from turnward.actors.upstream.pool import Transport
from turnward.protocol.message import Message
from turnward.protocol.settings import Route
from turnward.runtime.agent.subagents import Provider
'''

NAMES: dict[type[Struct], str] = {
    settings.Prices: "PriceOptions",
    settings.Route: "RouteOptions",
    settings.GuardSettings: "GuardOptions",
    settings.VerifierSettings: "VerifierOptions",
    settings.VerifySettings: "BestOfOptions",
    settings.TrackSettings: "StopLossOptions",
    settings.ProxySettings: "ProxyOptions",
    settings.Quota: "QuotaOptions",
    settings.Limits: "LimitOptions",
    settings.CheckSettings: "CheckOptions",
    settings.Settings: "SettingOptions",
}

PYTHON_FORMS = {
    (settings.VerifySettings, "criteria"): "PathLike[str]",
    (settings.VerifySettings, "answer_after"): "Callable[[str], object]",
    (settings.VerifySettings, "checks"): "Sequence[str | Callable[[str], object]]",
    (settings.Settings, "home"): "PathLike[str]",
    (commands.Select, "criteria"): "PathLike[str]",
    (commands.Select, "answer_after"): "Callable[[str], object]",
    (commands.Select, "checks"): "Sequence[str | Callable[[str], object]]",
    (commands.Compare, "criteria"): "PathLike[str]",
    (commands.Start, "tools"): "Sequence[Callable[..., Any] | Mapping[str, Any]] | None",
    (commands.Start, "approve"): "Sequence[str | Callable[..., Any]]",
}
"""What Python takes beside what a message can hold. `_take_caller` in the Python API sets it apart."""

Fields = dict[str, str]
"""By name, the source of a type."""


def module(path: Path) -> str:
    classes = [*_of_settings(), *_of_commands()]
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(path)]
    source = "\n\n".join([HEAD, *classes])
    return subprocess.run(formatter, input=source, capture_output=True, text=True, check=True).stdout


def _of_settings() -> Iterable[str]:
    route = _fields(settings.Route)
    for section, name in NAMES.items():
        doc = section.__doc__ or ""
        if section is not settings.Route and issubclass(section, settings.Route):
            yield _class(name, doc, without(_fields(section), *route), "RouteOptions")
        else:
            yield _class(name, doc, _fields(section))
    own = {"transport": "Transport | None", "providers": "Mapping[str, Provider] | None"}
    doc = (
        "The settings, and the sub-agent `providers` by name. A `transport` replaces the network, for tests."
    )
    yield _class("RuntimeOptions", doc, own, "SettingOptions")


def _of_commands() -> Iterable[str]:
    """What a call takes by position, or types more exactly, is left out of its options."""
    opening = _fields(commands.Opening) | {"route": "Route | None"}
    yield _class("_Opening", "What every call that opens a turn takes.", opening)

    def own(command: type[Struct], *left_out: str) -> Fields:
        return without(_fields(command), *opening, *left_out)

    yield _class(
        "_Asking",
        "What `turn` and `verify` share.",
        own(commands.Start, "output", "verify"),
        "_Opening",
    )
    yield _class(
        "TurnOptions", "The options of `turn`.", {"verify": own(commands.Start)["verify"]}, "_Asking"
    )
    drawing = without(_fields(settings.VerifySettings), "n")
    yield _class(
        "VerifyOptions", "The options of `verify`: a turn's, and the keys of best-of-N.", drawing, "_Asking"
    )
    for name, command, by_position in [
        ("select", commands.Select, ["problem", "candidates"]),
        ("compare", commands.Compare, ["problem", "trajectory_a", "trajectory_b"]),
        ("track", commands.Track, ["problem", "steps"]),
        ("criteria", commands.Criteria, ["name"]),
    ]:
        yield _class(
            f"{name.title()}Options", f"The options of `{name}`.", own(command, *by_position), "_Opening"
        )
    of_a_turn = _fields(commands.Start)
    yield _class(
        "ResumeOptions", "The options of `resume`.", {name: of_a_turn[name] for name in ("tools", "tenant")}
    )
    steps = {"steps": own(commands.Track)["steps"]}
    yield _class("TrackingOptions", "The options of `tracking`.", steps, "TrackOptions")


def _class(name: str, doc: str, fields: Fields, base: str = "TypedDict") -> str:
    lines = [f"class {name}({base}, total=False):", f'    """{doc}"""', ""]
    lines += [f"    {field}: {kind}" for field, kind in fields.items()]
    return "\n".join(lines)


def _fields(struct: type[Struct]) -> Fields:
    return {name: _type_of(struct, option) for name, option in options_in(struct).items()}


def _type_of(struct: type[Struct], option: Option) -> str:
    if issubclass(struct, commands.Opening) and option.name in commands.SECTIONS:
        return f"{NAMES[commands.SECTIONS[option.name]]} | bool | None"
    members = _members(inspect.type_info(option.type))
    if form := PYTHON_FORMS.get((struct, option.name)):
        is_wider = form.startswith("Sequence")
        members = [form, *(member for member in members if not (is_wider and member.startswith("Sequence")))]
    # In `configure`, None takes a change back.
    may_be_taken_back = TO_SELECT in option.offers or (
        struct is settings.Settings and AT_RUN_TIME in option.offers
    )
    if may_be_taken_back and "None" not in members:
        members.append("None")
    return " | ".join(members)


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
            return [f"Literal[{', '.join(map(repr, kind.values))}]"]
        case inspect.ListType() | inspect.VarTupleType():
            return [f"Sequence[{source(kind.item_type)}]"]
        case inspect.DictType():
            return [f"Mapping[str, {source(kind.value_type)}]"]
        case inspect.StructType() if kind.cls is Message:
            return ["Message", "Mapping[str, Any]"]
        case inspect.StructType():
            return [NAMES[kind.cls]]
    return [_PLAIN[type(kind)]]


_PLAIN = {
    inspect.AnyType: "Any",
    inspect.NoneType: "None",
    inspect.BoolType: "bool",
    inspect.IntType: "int",
    inspect.FloatType: "float",
    inspect.StrType: "str",
}
