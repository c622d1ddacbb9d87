"""The base of every message to an actor."""

from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct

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
