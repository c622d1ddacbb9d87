"""docs/reference.md: every setting, every option of a turn, and every name of the Python API."""

import json
from collections.abc import Iterable
from typing import get_origin, is_typeddict

import msgspec
from msgspec import Struct, inspect

import turnward
from turnward.protocol import commands, settings
from turnward.protocol.options import Offer, Option, description_of, options_in

HEAD = """\
# Reference

This page lists every setting, every option of a turn, and every name of the Python API.
[Settings](settings.md) says where a value can come from. The page is written by `python -m tools.generate`.

Every key of `guard`, `verify` and `track` may be set by a turn, and changed at run time. The column "Also"
names the further places where any other option can be given.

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
LARGE = 2**31
"""A bound that is there only to keep a number in range is not shown."""


def page() -> str:
    return "\n".join([HEAD, *_settings(), *_commands(), *_python_api()])


def _settings() -> Iterable[str]:
    of_a_route = options_in(settings.Route)
    sections = {
        name: option.type for name, option in options_in(settings.Settings).items() if _is_a_section(option)
    }
    yield "## Settings\n"
    yield "### Routes\n"
    yield "These keys give the top-level server. They also go under `verifier`, and under each of `routes`.\n"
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
    yield "Every command that opens a turn takes the first table.\n"
    yield _table(commands.Opening)
    for command in COMMANDS:
        yield f"### The command `{command.__struct_config__.tag}`\n\n{command.__doc__}\n"
        yield _table(command, left_out=options_in(commands.Opening))


def _python_api() -> Iterable[str]:
    yield "## The Python API\n"
    yield "| Name in `turnward` | What it is |\n|---|---|"
    keywords = []
    aliases = []
    for name in sorted(turnward.__all__, key=str.lower):
        value = getattr(turnward, name)
        if is_typeddict(value):
            keywords.append(f"`{name}`")
        elif get_origin(value):
            aliases.append(f"`{name}`")
        else:
            summary = value.__doc__.partition("\n\n")[0]
            yield f"| `{name}` | {' '.join(summary.split())} |"
    yield f"\nThese type the keyword arguments above: {', '.join(keywords)}."
    yield "`VerifyOptions` are those of the call `verify`, `BestOfOptions` are the settings under `verify`,"
    yield "and `VerifierOptions` are those under `verifier`."
    yield f"\nThese are aliases of types, for annotations: {', '.join(aliases)}.\n"


def _table(struct: type[Struct], prefix: str = "", left_out: Iterable[str] = ()) -> str:
    rows = ["| Key | Takes | Default | Meaning | Also |", "|---|---|---|---|---|"]
    for name, option in options_in(struct).items():
        if name in left_out:
            continue
        meaning, also = _meaning(struct, option)
        takes = _takes(inspect.type_info(option.type))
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


def _takes(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _takes(kind.type)
        case inspect.UnionType():
            return ", or ".join(_takes(member) for member in kind.types if member != inspect.NoneType())
        case inspect.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case inspect.IntType():
            return f"a whole number{_range(kind)}"
        case inspect.FloatType():
            return f"a number{_range(kind)}"
        case inspect.ListType() | inspect.VarTupleType() if isinstance(kind.item_type, inspect.LiteralType):
            return f"a list of {_takes(kind.item_type)}"
        case inspect.ListType() | inspect.VarTupleType():
            return f"a list of up to {kind.max_length:,}" if kind.max_length else "a list"
        case inspect.DictType() | inspect.StructType():
            return "a map"
        case inspect.BoolType():
            return "true or false"
    return "text"


def _range(kind: inspect.IntType | inspect.FloatType) -> str:
    words = ""
    if kind.ge is not None:
        words += f" from {kind.ge:,g}"
    if kind.gt is not None:
        words += f" above {kind.gt:,g}, up"
    if kind.le is not None and kind.le < LARGE:
        words += f" to {kind.le:,g}"
    return words
