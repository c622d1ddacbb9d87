"""Turns messages into bytes and back, within bounds.

Only decoding validates, so values from Python take the same road.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from turnward.protocol.errors import TurnwardError

R = TypeVar("R")
T = TypeVar("T")


class Ask(Struct, Generic[R], tag=True):
    """`class Double(Ask[int])` is a message that is answered with an int."""

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(cls.__dict__["__orig_bases__"][0])[0]


class ByRef(Generic[T]):
    """Goes beside an encoded message, uncopied. It is only for a large body or the live draft."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value


MAX_VALUES = 400_000
MAX_OPTION_VALUES = 10_000
MAX_DEPTH = 200
_COUNTED_AT_ONCE = 2**16
_NOT_MARKS = bytes(set(range(256)) - set(b",[{"))
_FIXED = {0xCA: 4, 0xCB: 8, 0xD4: 2, 0xD5: 3, 0xD6: 5, 0xD7: 9, 0xD8: 17}
_FIXED |= {mark: 1 << mark % 4 for mark in range(0xCC, 0xD4)}
"""By MessagePack's first byte, the bytes that follow."""
_SIZED = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
"""By MessagePack's first byte, the width of the length that follows."""
_EXTENSIONS = (0xC7, 0xC8, 0xC9)
"""These have a byte for their type after their length."""


def require_few_values(data: str | bytes, *, binary: bool = False) -> None:
    """Count a message's values before any is built, since its size does not bound that work."""
    if len(data) <= MAX_VALUES:
        return
    if isinstance(data, str):
        data = data.encode(errors="replace")
        binary = False
    too_many = _msgpack_has_too_many(data) if binary else _json_has_too_many(data, MAX_VALUES)
    if too_many:
        raise TurnwardError("too_large", f"The message has over {MAX_VALUES} values.")


def require_few_options(data: bytes) -> None:
    """Options are checked one by one, which costs far more than text of the same size."""
    if _json_has_too_many(data, MAX_OPTION_VALUES):
        raise TurnwardError("too_large", f"`turnward` has over {MAX_OPTION_VALUES} values.")


def require_shallow(value: object, name: str) -> None:
    """For a value that recursive code will walk."""
    level = [value]
    for _ in range(MAX_DEPTH):
        lists = [held for held in level if isinstance(held, list)]
        maps = [held.values() for held in level if isinstance(held, dict)]
        level = [inner for held in (*lists, *maps) for inner in held]
        if not level:
            return
    raise TurnwardError("too_large", f"`{name}` is nested over {MAX_DEPTH} deep.")


def _json_has_too_many(data: bytes, most: int) -> bool:
    marks = 0
    for at in range(0, len(data), _COUNTED_AT_ONCE):
        if marks + len(data) - at <= most:  # The rest would fit even if it were all marks.
            return False
        marks += _marks(data[at : at + _COUNTED_AT_ONCE])
    if marks <= most:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # Marks inside strings are only text.
    if unescaped.count(b'"') > 4 * most:
        return True
    return _marks(b"".join(unescaped.split(b'"')[::2])) > most


def _marks(data: bytes) -> int:
    return len(data.translate(None, _NOT_MARKS))


def _msgpack_has_too_many(data: bytes) -> bool:
    """Each list and map says its length, so a large one is refused unread."""
    at = 0
    values = 0
    for _ in range(2 * MAX_VALUES):
        if at >= len(data) or values > MAX_VALUES:
            return values > MAX_VALUES
        mark = data[at]
        at = at + 1
        if 0x80 <= mark <= 0x9F:
            values += mark % 16
        elif 0xA0 <= mark <= 0xBF:
            at += mark % 32
        elif 0xDC <= mark <= 0xDF:
            width = 4 if mark % 2 else 2
            values = values + int.from_bytes(data[at : at + width])
            at = at + width
        elif width := _SIZED.get(mark, 0):
            at += width + int.from_bytes(data[at : at + width])
            if mark in _EXTENSIONS:
                at += 1
        else:
            at += _FIXED.get(mark, 0)
    return True


def as_meant(value: Any, kind: Any, path: str = "") -> Any:
    """`value` with each choice spelt as `kind` spells it. Raises for a word that is none of them."""
    return _meant(value, types.type_info(kind), path)


def _meant(value: Any, kind: types.Type, path: str) -> Any:
    match kind, value:
        case types.Metadata(type=inner), _:
            return _meant(value, inner, path)
        case types.UnionType(types=members), _:
            for member in members:
                value = _meant(value, member, path)
        case types.LiteralType(values=allowed), str():
            word = value.strip().lower()
            if word not in allowed:
                raise ValueError(f"`{path}` is one of {', '.join(map(str, allowed))}, not {value[:80]!r}.")
            return word
        case types.StructType(fields=fields), dict():
            known = {field.encode_name: field.type for field in fields}
            return {
                k: _meant(v, known.get(k, types.AnyType()), f"{path}.{k}".lstrip("."))
                for k, v in value.items()
            }
        case types.DictType(value_type=inner), dict():
            return {key: _meant(item, inner, f"{path}.{key}") for key, item in value.items()}
        case types.ListType(item_type=inner) | types.VarTupleType(item_type=inner), list():
            return [_meant(item, inner, path) for item in value]
    return value


JSON_SUBPROTOCOL = "turnward.v1.json"
MSGPACK_SUBPROTOCOL = "turnward.v1.msgpack"
_INVALID = (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError)


def encode(message: object, *, binary: bool) -> str | bytes:
    return packed(message) if binary else packed(message, msgspec.json.encode).decode()


def packed(
    value: object, encoder: Callable[[object], bytes] = msgspec.msgpack.encode, code: str = "bad_message"
) -> bytes:
    """Encode what holds someone else's values. JSON and MessagePack can each say what the other cannot."""
    try:
        return encoder(value)
    except _INVALID as error:
        raise TurnwardError(code, f"A value cannot be passed on: {error}") from None


def decode(frame: str | bytes | bytearray | msgspec.Raw, kind: Any, *, binary: bool = False) -> Any:
    try:
        if binary and isinstance(frame, bytes):
            return msgspec.msgpack.decode(frame, type=kind)
        return msgspec.json.decode(frame, type=kind)
    except _INVALID as error:
        hint = ", or has half of a surrogate pair" if str(error) == "Input data was truncated" else ""
        raise TurnwardError("bad_message", f"{error}{hint}") from None


def validated(value: object, kind: type[T], code: str = "bad_message") -> T:
    """Check a value from Python as a message is checked. A choice among words may be in any letter case."""
    try:
        encoded = msgspec.json.encode(value)
        try:
            return msgspec.json.decode(encoded, type=kind)
        except msgspec.ValidationError:
            meant = as_meant(msgspec.json.decode(encoded), kind)
            return msgspec.json.decode(msgspec.json.encode(meant), type=kind)
    except _INVALID as error:
        raise TurnwardError(code, str(error)) from None


def drop_none(**fields: Any) -> dict[str, Any]:
    """These fields, without those that are None."""
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: Mapping[str, T], *names: str) -> dict[str, T]:
    """A copy of a map, without these keys."""
    return {name: value for name, value in fields.items() if name not in names}


def merged(base: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `patch` over `base`, section by section. A map of criteria is a value, not a section."""
    result = dict(base)
    for key, value in patch.items():
        nested = key != "criteria" and isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result


def patched(section: T, patch: Mapping[str, Any]) -> T:
    """A copy of a section of the settings, with these keys changed and checked."""
    if not patch:
        return section
    return validated(merged(msgspec.to_builtins(section), patch), type(section), "bad_setting")
