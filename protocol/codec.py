"""Bytes to messages and back. Only decoding validates, so values from Python take the same road."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from turnward.protocol.choices import as_meant
from turnward.protocol.errors import TurnwardError

T = TypeVar("T")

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
