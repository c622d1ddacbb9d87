"""The base of every message to an actor."""

from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct

Reply = TypeVar("Reply")


class Ask(Struct, Generic[Reply], tag=True):
    """`class Double(Ask[int])` is a message that is answered with an int."""

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(cls.__dict__["__orig_bases__"][0])[0]
