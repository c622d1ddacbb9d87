"""Turns results, and the values of users' own types inside them, into what JSON can say."""

from collections.abc import Iterator
from typing import Any

import msgspec


def plain(value: object) -> Any:
    """A value as maps, lists, text and numbers. One that JSON lacks becomes its `str()`."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_of_another_library)


def _of_another_library(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


class PlainData:
    """The base of every result and event. `dict(result)` works, so a FastAPI handler can return one."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """It as plain data, all the way down, in the shape that the WebSocket sends."""
        fields: dict[str, Any] = plain(self)
        return fields

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())
