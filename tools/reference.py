"""docs/reference.md: every setting, every option of a turn, and every name of the Python API."""

import ast
import inspect
import json
import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec
from msgspec import Struct
from msgspec import inspect as shapes

import turnward
from turnward.protocol import commands, settings
from turnward.protocol.events import Event
from turnward.protocol.options import Offer, Option, description_of, options_in
from turnward.protocol.plain import PlainData

HEAD = """\
# Reference

This page lists every [setting](#settings), every [option of a turn](#the-options-of-a-turn), and every
public class and function of [the Python API](#the-python-api). [Settings](settings.md) says where a value can
come from, and [the glossary](glossary.md) explains words such as turn, hit and tenant. The page is generated
from the source by `python -m tools.generate`, so do not edit it by hand.

A name that ends in `_ms` is in milliseconds, and a name that ends in `_s` is in seconds. An empty "Default"
means that the option is unset or empty. A single turn may override any key of `guard`, `verify` or `track`,
and those keys can also be changed while turnward runs. The column "Also" names further places where an option
can be given:

| Also | Means |
|---|---|
| turn | A turn may override this setting, with an option of the same name |
| run time | `configure` and `/api/config` may change it |
| select | It is an option of `select`, and an argument of the tool `verifier_select` |
| tool | It is an argument of the tool `verify_answer` |
| flag | It is a flag of `turnward ask`, with dashes for underscores |
| proxy | A proxied request may give it in its `turnward` field |
| MCP | Every MCP tool takes it |
"""
API_HEAD = """\
## The Python API

These are all the public names in `turnward` and `turnward.testing`. [Embedding](embedding.md) shows them in
use. Under each class are its fields, and then its methods. [Events](protocol.md#events) and
[verdicts](verifier.md#verdicts) are described more fully on their own pages. `to_dict()` gives an object as
plain dictionaries and lists, in the shape that the WebSocket sends.

The `Asyncio` classes have the methods of their Trio counterparts. The `Sync` classes have them too, with no
`async` or `await`, and with a `SyncTurn` in place of a `TurnHandle`. `OutputT` stands for the type that you
gave as a turn's `output`.
"""

WORDS = {
    Offer.PER_TURN: "turn",
    Offer.AT_RUN_TIME: "run time",
    Offer.TO_SELECT: "select",
    Offer.TO_VERIFY_ANSWER: "tool",
    Offer.AS_FLAG: "flag",
    Offer.TO_PROXY: "proxy",
    Offer.TO_MCP: "MCP",
}
COMMANDS = (commands.Start, commands.Select, commands.Compare, commands.Track, commands.Criteria)
RUNTIMES = ("Runtime", "Client", "AsyncioRuntime", "AsyncioClient", "SyncRuntime", "SyncClient")
TURNS = ("TurnHandle", "SyncTurn")
MADE_BY_THE_USER = ("Guard", "ScriptedUpstream", "TurnwardError")
"""These take arguments that are not simply their fields."""
LARGE = 2**31
"""A bound that is there only to keep a number in range is not shown."""

Listed = dict[tuple[type | str, str], str]
"""By a class or a family of classes, and a member's name: the public class that describes the member."""


class Member(NamedTuple):
    """A field, a property or a method of a public class."""

    owner: type
    name: str
    declaration: str
    meaning: str


def page() -> str:
    return "\n".join([HEAD, *_settings(), *_commands(), *_python_api()])


def _settings() -> Iterable[str]:
    of_a_route = options_in(settings.Route)
    sections = {
        name: option.type for name, option in options_in(settings.Settings).items() if _is_a_section(option)
    }
    yield "## Settings\n"
    yield "### Routes\n"
    yield "A route is a model server. At the top level, these keys describe the default server."
    yield "The same keys go under `verifier`, for the model that grades, and under `routes.NAME`.\n"
    yield _table(settings.Route)
    yield _table(settings.Prices, "prices.")
    yield "### The top level\n"
    yield _table(settings.Settings, left_out=[*of_a_route, *sections])
    yield f"### A check's table\n\n{settings.CheckSettings.__doc__}\n"
    yield _table(settings.CheckSettings, "checks.NAME.")
    for name, section in sections.items():
        yield f"### `{name}`\n\n{section.__doc__}\n"
        yield _table(section, f"{name}.", of_a_route if issubclass(section, settings.Route) else ())


def _commands() -> Iterable[str]:
    yield "## The options of a turn\n"
    yield "These are the fields of the WebSocket's commands, and the keyword arguments of Python's calls."
    yield "Every command that opens a turn takes the options in the first table.\n"
    yield _table(commands.Opening)
    for command in COMMANDS:
        yield f"### The command `{command.__struct_config__.tag}`\n\n{command.__doc__}\n"
        yield _table(command, left_out=options_in(commands.Opening))


def _python_api() -> Iterable[str]:
    ours = {name: getattr(turnward, name) for name in sorted(turnward.__all__, key=str.lower)}
    classes = [value for value in ours.values() if inspect.isclass(value) and not is_typeddict(value)]
    events = [kind for kind in classes if issubclass(kind, Event)]
    errors = [kind for kind in classes if issubclass(kind, Exception)]
    groups = {
        "Opening a runtime or a connection": [value for value in ours.values() if inspect.isfunction(value)],
        "Runtimes and clients": [ours[name] for name in RUNTIMES],
        "Turns": [ours[name] for name in TURNS],
        "The guard by itself": [turnward.Guard],
        "The events of a turn": _led_by(turnward.Started, events),
        "Exceptions": _led_by(turnward.TurnwardError, errors),
    }
    grouped = [value for values in groups.values() for value in values]
    groups["Results and other data"] = _led_by(turnward.Verdict, [c for c in classes if c not in grouped])
    listed: Listed = {}
    yield API_HEAD
    for title, values in groups.items():
        yield f"### {title}\n"
        for value in values:
            yield from _entry(f"turnward.{value.__name__}", value, listed)
    yield from _keyword_types([value for value in ours.values() if is_typeddict(value)])
    yield "### Aliases of types\n"
    yield from (f"- `{name}` is `{_spelt_out(alias)}`" for name, alias in _aliases().items())
    yield "\n### Testing\n"
    yield "`turnward.testing` is a scripted model server, for [your tests](embedding.md#testing-your-code).\n"
    for name in turnward.testing.__all__:
        yield from _entry(f"turnward.testing.{name}", getattr(turnward.testing, name), listed)


def _led_by(first: type, classes: list[type]) -> list[type]:
    """What the classes share is described under the first."""
    return [first, *(kind for kind in classes if kind is not first)]


def _keyword_types(kinds: Iterable[type]) -> Iterable[str]:
    yield "### Types of keyword arguments\n"
    yield "Each is a `TypedDict` whose keys are optional. The tables above say what the keys mean."
    yield "Only Python has `route`, a [`Route`](#turnwardroute) that sends one turn to another server.\n"
    yield "| Name | What it holds | Keys |\n|---|---|---|"
    for kind in kinds:
        keys = ", ".join(f"`{key}`" for key in get_type_hints(kind))
        yield f"| `{kind.__name__}` | {_one_line(kind.__doc__)} | {keys} |"
    yield ""


def _entry(name: str, value: Any, listed: Listed) -> Iterable[str]:
    yield f"#### `{name}`\n"
    if inspect.isfunction(value):
        yield f"`{_signature(value.__name__, value)}`\n"
    elif value.__name__ in MADE_BY_THE_USER:
        yield f"`{_signature(value.__name__, value.__init__).removesuffix(' -> None')}`\n"
    yield f"{inspect.getdoc(value)}\n"
    if inspect.isclass(value):
        yield from _members(name, value, listed)


def _members(name: str, kind: type, listed: Listed) -> Iterable[str]:
    """A member that an earlier class has too is only named here."""
    family = next((family[0] for family in (RUNTIMES, TURNS) if kind.__name__ in family), None)
    own = []
    shared: dict[str, list[str]] = {}
    for member in [*_fields(kind), *_methods(kind)]:
        if member.owner is PlainData:  # The page's introduction describes it.
            own.append(f"- `{member.name}()`")
            continue
        place = listed.setdefault((family or member.owner, member.name), name)
        if place == name:
            own.append(f"- `{member.declaration}`{f': {member.meaning}' if member.meaning else ''}")
        else:
            shared.setdefault(place, []).append(f"`{member.name}`")
    if own:
        yield "\n".join([*own, ""])
    for place, names in shared.items():
        link = f"[`{place.rpartition('.')[2]}`](#{place.lower().replace('.', '')})"
        yield f"These are described under {link}: {', '.join(names)}.\n"


def _fields(kind: type) -> Iterable[Member]:
    """Those that a class declares, and the attributes that its `__init__` sets."""
    hints = get_type_hints(kind)
    found = {}
    for owner in filter(_is_ours, reversed(kind.__mro__)):
        body = _body_of(owner)
        for statement, following in zip(body, [*body[1:], None], strict=True):
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name)):
                    found[name] = Member(owner, name, f"{name}: {_type(hints[name])}", _docstring(following))
                case ast.FunctionDef(name="__init__"):
                    found |= {name: Member(owner, name, name, "") for name in _attributes_set_by(statement)}
    return [member for name, member in found.items() if not name.startswith("_")]


def _methods(kind: type) -> Iterable[Member]:
    for name in dir(kind):
        owner = next((owner for owner in kind.__mro__ if name in vars(owner)), object)
        if name.startswith("_") or not _is_ours(owner):
            continue
        member = vars(owner)[name]
        if isinstance(member, property):
            declaration = f"{name}: {_type(get_type_hints(member.fget)['return'])}"
            yield Member(owner, name, declaration, _one_line(member.__doc__))
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield Member(owner, name, _signature(name, function), _one_line(function.__doc__))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("turnward")


@cache
def _body_of(kind: type) -> list[ast.stmt]:
    module = ast.parse(inspect.getsource(sys.modules[kind.__module__]))
    body = next(node.body for node in module.body if getattr(node, "name", None) == kind.__name__)
    # A field may be declared in one way for type checkers, and in another for run time.
    return [inner for node in body for inner in (node.orelse if isinstance(node, ast.If) else [node])]


def _attributes_set_by(function: ast.FunctionDef) -> Iterable[str]:
    for node in ast.walk(function):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _docstring(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return _one_line(text)
    return ""


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _signature(name: str, function: Callable[..., Any]) -> str:
    hints = get_type_hints(function)
    parameters = [
        parameter.replace(annotation=_AsWritten(_type(hints[key])), default=_default_of(parameter))
        for key, parameter in inspect.signature(function).parameters.items()
        if key not in ("self", "cls")
    ]
    result = _type(hints["return"])
    if inspect.isgeneratorfunction(inspect.unwrap(function)) and hasattr(function, "__wrapped__"):
        result = result.replace("Iterator", "ContextManager", 1)
    elif inspect.isasyncgenfunction(inspect.unwrap(function)):
        result = result.replace("AsyncIterator", "AsyncContextManager", 1)
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    return f"{prefix}{name}{inspect.Signature(parameters)} -> {result}"


class _AsWritten(str):
    """A text that a signature shows without quotes."""

    __repr__ = str.__str__


def _default_of(parameter: inspect.Parameter) -> object:
    return _AsWritten("...") if inspect.isfunction(parameter.default) else parameter.default


@cache
def _aliases() -> dict[str, Any]:
    values = {name: getattr(turnward, name) for name in turnward.__all__}
    return {name: value for name, value in values.items() if get_origin(value)}


def _type(hint: Any) -> str:
    """Python's own spelling names modules that are not public, and differs between its versions."""
    return next((name for name, alias in _aliases().items() if alias == hint), None) or _spelt_out(hint)


def _spelt_out(hint: Any) -> str:
    if isinstance(hint, list):  # The parameters of a Callable.
        return f"[{', '.join(map(_type, hint))}]"
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Union, UnionType):
        return " | ".join(map(_type, arguments))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is Annotated:
        return _type(arguments[0])
    if origin:
        return f"{_spelt_out(origin)}[{', '.join(map(_type, arguments))}]"
    if getattr(hint, "__module__", None) == "httpx":  # It has a `Request` too.
        return f"httpx.{hint.__name__}"
    return {NoneType: "None", ...: "..."}.get(hint) or hint.__name__.removeprefix("Abstract")


def _table(struct: type[Struct], prefix: str = "", left_out: Iterable[str] = ()) -> str:
    rows = ["| Key | Takes | Default | Meaning | Also |", "|---|---|---|---|---|"]
    for name, option in options_in(struct).items():
        if name in left_out:
            continue
        meaning, also = _meaning(struct, option)
        takes = _takes(shapes.type_info(option.type))
        rows.append(f"| `{prefix}{name}` | {takes} | {_default(option)} | {meaning} | {also} |")
    return "\n".join([*rows, ""])


def _meaning(struct: type[Struct], option: Option) -> tuple[str, str]:
    """What it does, and where else it can be given."""
    if meaning := description_of(struct, option.name):
        return meaning, ", ".join(WORDS[offer] for offer in option.offers)
    if issubclass(struct, commands.Opening) and option.offers:  # It was copied from a setting.
        section = "verify." if issubclass(struct, commands.Select) else ""
        also = WORDS[Offer.TO_PROXY] if Offer.TO_PROXY in option.offers else ""
        return f"Overrides the setting `{section}{option.name}`.", also
    raise ValueError(f"Say what {struct.__name__}.{option.name} does, in a docstring under it.")


def _is_a_section(option: Option) -> bool:
    return isinstance(option.default, settings.Section)


def _default(option: Option) -> str:
    value = option.default
    if value is msgspec.NODEFAULT:
        return "required"
    if value is None or value in ("", (), [], {}):
        return ""
    if isinstance(value, bool | str):
        return f"`{json.dumps(value)}`"
    return f"{value:,}"


def _takes(kind: shapes.Type) -> str:
    match kind:
        case shapes.Metadata():
            return _takes(kind.type)
        case shapes.UnionType():
            return ", or ".join(_takes(member) for member in kind.types if member != shapes.NoneType())
        case shapes.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case shapes.IntType():
            return f"a whole number{_range(kind)}"
        case shapes.FloatType():
            return f"a number{_range(kind)}"
        case shapes.ListType() | shapes.VarTupleType() if isinstance(kind.item_type, shapes.LiteralType):
            return f"a list of {_takes(kind.item_type)}"
        case shapes.ListType() | shapes.VarTupleType():
            return f"a list of up to {kind.max_length:,}" if kind.max_length else "a list"
        case shapes.DictType() | shapes.StructType():
            return "a map"
        case shapes.BoolType():
            return "true or false"
    return "text"


def _range(kind: shapes.IntType | shapes.FloatType) -> str:
    words = ""
    if kind.ge is not None:
        words += f" from {kind.ge:,.12g}"
    if kind.gt is not None:
        words += f" above {kind.gt:,.12g}, up"
    if kind.le is not None and kind.le < LARGE:
        words += f" to {kind.le:,.12g}"
    return words
