"""Settings by dotted key, as flags, variables and the store name them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, get_args, get_origin

import msgspec

from turnward.protocol.codec import as_meant, merged
from turnward.protocol.errors import TurnwardError
from turnward.protocol.options import AT_RUN_TIME, Offer, options_in
from turnward.protocol.settings import SECRETS, Patch, Prices, Route, Settings

_ROUTE_KEYS = "|".join(sorted(Route.__struct_fields__, key=len, reverse=True))
_IN_A_ROUTE = re.compile(rf"routes\.(.+?)\.({_ROUTE_KEYS})(?:\.(.+))?")
_IN_A_ROUTES_VARIABLE = re.compile(rf"routes_(.+?)_(?:({_ROUTE_KEYS})|(params|prices)_(.+))")
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def flatten(values: Mapping[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Settings by dotted key.

    A map of criteria, and whatever is inside `params`, is a value and not a section.
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_value = key == "criteria" or path[-1:] == ("params",) or (path == ("routes",) and not value)
        if isinstance(value, Mapping) and not is_value:
            flat |= flatten(value, (*path, key))
        else:
            flat[".".join((*path, key))] = value
    return flat


def nested(flat: Mapping[str, Any]) -> Patch:
    """Settings by dotted key, as sections again."""
    values: Patch = {}
    for dotted, value in flat.items():
        for key in reversed(_path(dotted)):
            value = {key: value}
        values = merged(values, value)
    return values


def _path(dotted: str) -> list[str]:
    if found := _IN_A_ROUTE.fullmatch(dotted):  # A route's name may have dots in it.
        return ["routes", *filter(None, found.groups())]
    return dotted.split(".", 1 if dotted.startswith("routes.") else -1)


@cache
def all_keys() -> list[str]:
    return [key for key, _ in _keys_and_offers()]


@cache
def run_time_keys() -> set[str]:
    """No route, key, limit or rule of access is among them."""
    return {key for key, offers in _keys_and_offers() if AT_RUN_TIME in offers}


def _keys_and_offers() -> Iterator[tuple[str, tuple[Offer, ...]]]:
    for option in options_in(Settings).values():
        if _is_a_section(option.type):
            for inner in options_in(option.type).values():
                yield f"{option.name}.{inner.name}", option.offers + inner.offers
        else:
            yield option.name, option.offers


def _is_a_section(kind: object) -> bool:
    return hasattr(kind, "__struct_fields__")


def key_of_variable(name: str) -> str | None:
    words = name.lower().removeprefix("turnward_")
    if found := _IN_A_ROUTES_VARIABLE.fullmatch(words):
        return ".".join(["routes", *filter(None, found.groups())])
    for key in all_keys():
        spelt = key.replace(".", "_")
        if words == spelt:
            return key
        if key.endswith(("params", "prices", "checks")) and words.startswith(f"{spelt}_"):
            return f"{key}.{words.removeprefix(f'{spelt}_')}"
    return None


def is_secret(key: str) -> bool:
    return not SECRETS.isdisjoint(_path(key)[-2:] if ".headers." in f".{key}" else _path(key)[-1:])


def from_text(key: str, text: str) -> Any:
    """A value as typed in a variable or a flag: JSON if it opens with a bracket, else a bare word."""
    kind = _kind_of(key)
    try:
        if kind is Any:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(text)
        if text.startswith(("[", "{")) and (not is_secret(key) or key.endswith("headers")):
            return msgspec.json.decode(text)  # It is checked with the rest.
        value = _SWITCHES.get(text.lower(), text) if kind is bool else as_meant(text, kind, key)
        return msgspec.convert(value, kind, strict=False)
    except (ValueError, msgspec.DecodeError) as error:
        hint = ""
        if "`array`" in str(error) or text.startswith("["):
            hint = """. Write a list as JSON, such as '["one", "two"]'"""
        raise TurnwardError("bad_setting", f"Bad value for `{key}`: {error}{hint}") from None


def _kind_of(key: str) -> Any:
    kind: Any = Settings
    for part in _path(key):
        if kind == Prices | None:
            kind = Prices
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif _is_a_section(kind) and part in options_in(kind):
            kind = options_in(kind)[part].type
        elif kind is not Any:
            raise TurnwardError("bad_setting", f"There is no setting `{key}`.")
    return kind
