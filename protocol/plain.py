"""Turns results, and the values of users' own types inside them, into what JSON can say."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec


def plain(value: object) -> Any:
    """A value as maps, lists, text and numbers. One that JSON lacks becomes its `str()`."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_of_another_library)


def _of_another_library(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


class PlainData:
    """The base of every result and event.

    A FastAPI handler can return one. FastAPI calls `dict()` on it if the handler has no annotation, and
    otherwise hands it to Pydantic, for which the last two methods are.
    """

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """It as plain data, all the way down, in the shape that the WebSocket sends."""
        fields: dict[str, Any] = plain(self)
        return fields

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(
            partial(msgspec.convert, type=cls),
            core_schema.any_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(plain),
        )

    @property
    def __pydantic_serializer__(self) -> Any:
        from pydantic_core import SchemaSerializer

        return SchemaSerializer(self.__get_pydantic_core_schema__(type(self), None))
