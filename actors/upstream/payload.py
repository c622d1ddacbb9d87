"""A request's body on its way out. Requests that have a large part in common hold it once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

import httpx

SLICE_BYTES = 128 * 2**10
"""The most that is written at once, since TLS makes a copy of all that it is given."""


@dataclass(eq=False)
class _Piece:
    data: bytes | memoryview


class SharedPieces:
    """The large pieces of the bodies that are being sent, such as the prompt of a turn's candidates."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[bytes, _Piece] = WeakValueDictionary()

    def payload(self, pieces: Iterable[bytes | memoryview]) -> "Payload":
        return Payload([self._shared(data) for data in pieces])

    def _shared(self, data: bytes | memoryview) -> _Piece:
        if isinstance(data, memoryview) or len(data) < SLICE_BYTES:  # A view is shared already.
            return _Piece(data)
        return self._held.setdefault(data, _Piece(data))


class Payload(httpx.AsyncByteStream):
    """A request's body, which can be sent again until it is let go.

    httpx's own is a generator, which a cancel would abandon.
    """

    def __init__(self, pieces: list[_Piece]) -> None:
        self.has_gone_out = False
        """At least in part."""
        self._pieces = pieces
        self._unsent: Iterator[bytes] = iter(())

    @classmethod
    def of(cls, data: bytes) -> "Payload":
        return cls([_Piece(data)])

    @property
    def size(self) -> int:
        return sum(len(piece.data) for piece in self._pieces)

    def let_go(self) -> None:
        self._pieces = []
        self._unsent = iter(())

    def __aiter__(self) -> Self:
        self.has_gone_out = True
        self._unsent = self._slices()
        return self

    async def __anext__(self) -> bytes:
        data = next(self._unsent, None)
        if data is None:
            raise StopAsyncIteration
        return data

    def _slices(self) -> Iterator[bytes]:
        for piece in self._pieces:
            for at in range(0, len(piece.data), SLICE_BYTES):
                yield bytes(piece.data[at : at + SLICE_BYTES])
