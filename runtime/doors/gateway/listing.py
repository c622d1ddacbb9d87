"""Searching, filtering and paging, the same for hits, sessions and turns."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request

from turnward.protocol.errors import TurnwardError

Listed = TypeVar("Listed", bound="_Listable")


class _Listable(Protocol):
    @property
    def time(self) -> float: ...

    @property
    def tenant(self) -> str | None: ...

    @property
    def session(self) -> str: ...


class Query(Struct):
    """Searching, filtering and paging, the same for hits, sessions and turns."""

    q: str = ""
    session: str | None = None
    tenant: str | None = None
    rule: str | None = None
    running: bool = False
    since: float = 0
    until: float = math.inf
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=1_000)] = 25

    @classmethod
    def of(cls, request: Request) -> "Query":
        try:
            return msgspec.convert(dict(request.query_params), cls, strict=False)
        except msgspec.ValidationError as error:
            raise TurnwardError("bad_message", f"In the query: {error}") from None

    def found(self, rows: Iterable[Listed], words: Callable[[Listed], str]) -> list[Listed]:
        """The rows that match, newest first.

        `q` is looked for in a row's session, its tenant and its `words`.
        """
        matching = (
            row
            for row in rows
            if self.since <= row.time < self.until
            and self.session in (None, row.session)
            and self.tenant in (None, row.tenant)
            and self.q.casefold() in f"{row.session} {row.tenant or ''} {words(row)}".casefold()
        )
        return sorted(matching, key=lambda row: (-row.time, row.session))

    def page(self, rows: Sequence[object], **more: object) -> dict[str, object]:
        return {"rows": rows[self.offset : self.offset + self.limit], "total": len(rows), **more}
