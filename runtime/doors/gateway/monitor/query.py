"""Searching, filtering, sorting and paging, which are the same for every list."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Generic, Protocol, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from starlette.requests import Request

from turnward.protocol.errors import TurnwardError

MOST_ROWS = 1_000


class _Row(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def time(self) -> float: ...


Row = TypeVar("Row", bound=_Row)
Orders = Mapping[str, Callable[[Row], float]]
"""By the name that `sort` gives, what puts a row first: the more, the earlier. Of equals, the newer is."""


class Page(Struct, Generic[Row]):
    """One page of a list."""

    rows: list[Row]
    total: int
    held: list[Row]
    """The rows that the query named in `held` and that are not in `rows`, whether or not they match it."""
    rules: dict[str, int] | UnsetType = UNSET
    """Of hits: how many each rule has, under all the other filters."""
    running: int | UnsetType = UNSET
    """Of sessions: how many of those that match have something running."""
    unreadable: int | UnsetType = UNSET
    """Of runs: how many records are left out, because they cannot be read."""


class Query(Struct):
    """What is asked of a list."""

    q: str = ""
    session: str | None = None
    tenant: str | None = None
    """An empty one means the sessions that have no tenant."""
    ignore_case: bool = False
    """In `session` and `tenant`. In `q` it is always ignored."""
    rule: str | None = None
    run: str | None = None
    running: bool = False
    active: bool = False
    """Running, or between two turns."""
    since: float = 0
    until: float = math.inf
    sort: str = "newest"
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=MOST_ROWS)] = 25
    held: str = ""
    """The ids of the rows that a reader keeps in view, with commas between."""

    @property
    def held_ids(self) -> set[str]:
        return set(self.held.split(",", MOST_ROWS))

    def covers(self, time: float) -> bool:
        return self.since <= time < self.until

    def mentions(self, *words: str | None) -> bool:
        return self.q.strip().casefold() in " ".join(filter(None, words)).casefold()

    def finds(self, tenant: str | None, session: str, *words: str | None) -> bool:
        """Whether a row is of the session that was asked for, and has `q` in its names or its `words`."""
        is_of_it = self._names(self.tenant, tenant or "") and self._names(self.session, session)
        return is_of_it and self.mentions(session, tenant, *words)

    def page(self, every: Iterable[Row], matching: Iterable[Row], more_orders: Orders[Row]) -> Page[Row]:
        orders: Orders[Row] = {"newest": lambda row: row.time, "oldest": lambda row: -row.time, **more_orders}
        if self.sort not in orders:
            raise TurnwardError("bad_message", f"In the query: `sort` is one of {', '.join(orders)}.")
        precedence = orders[self.sort]
        rows = sorted(matching, key=lambda row: (-precedence(row), -row.time, row.id))
        shown = rows[self.offset : self.offset + self.limit]
        held = self.held_ids - {row.id for row in shown}
        return Page(shown, len(rows), [row for row in every if row.id in held])

    def _names(self, wanted: str | None, name: str) -> bool:
        if wanted is None:
            return True
        return wanted.casefold() == name.casefold() if self.ignore_case else wanted == name


Asked = TypeVar("Asked", bound=Struct)


def query_of(request: Request, kind: type[Asked]) -> Asked:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise TurnwardError("bad_message", f"In the query: {error}") from None
