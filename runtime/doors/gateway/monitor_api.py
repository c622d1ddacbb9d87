"""The routes that the page reads, with their searching and paging. All of them are the operator's."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Protocol, TypeVar

import msgspec
import trio
from markdown_it import MarkdownIt
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import SessionState
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.core.activity import Summary, TurnRecord
from turnward.runtime.core.services import Admin, Sessions
from turnward.runtime.doors.web import body_of, json_response, operators
from turnward.runtime.settings import sources
from turnward.runtime.settings.routing import DEFAULT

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


MAX_MARKDOWN_CHARS = 200_000
MAX_LINK_CHARS = 1_000_000
_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False, "breaks": True})
    .enable(["table", "strikethrough"])
    .disable("image")
)


class _Markdown(Struct):
    text: Annotated[str, Meta(max_length=MAX_MARKDOWN_CHARS)]


class _SessionRow(Struct):
    session: str
    tenant: str | None
    time: float
    """Of its first turn that is remembered, so that it keeps its place."""
    last: float
    turns: int = 0
    hits: int = 0
    state: SessionState | None = None


class MonitorApi:
    """The routes that the page reads. All of them are the operator's."""

    def __init__(self, sessions: Sessions, admin: Admin) -> None:
        self._sessions = sessions
        self._admin = admin
        self._activity = admin.activity
        self._renderer = trio.CapacityLimiter(1)

    def routes(self) -> list[routing.Route]:
        return [
            routing.Route("/api/overview", operators(self.overview)),
            routing.Route("/api/search/hits", operators(self.hits)),
            routing.Route("/api/search/sessions", operators(self.sessions)),
            routing.Route("/api/search/turns", operators(self.turns)),
            routing.Route("/api/turns/{id}", operators(self.turn)),
            routing.Route("/api/markdown", operators(self.markdown), methods=["POST"]),
        ]

    async def overview(self, request: Request) -> Response:
        settings = self._admin.settings()
        hits = await self._sessions.hits()
        minutes, summaries = await self._activity.overview()
        unread = [hit for hit in hits if hit.alarm and not hit.acknowledged]
        return json_response(
            {
                "settings": sources.shown(settings),
                "problems": self._admin.problems(),
                "login": bool(settings.token),
                "running": sum(summary.running for summary in summaries),
                "minutes": minutes,
                "routes": _routes(settings, summaries),
                "unread": len(unread),
                "card": unread[0] if unread else None,
                "last_hit": max((hit.time for hit in hits), default=0),
            }
        )

    async def hits(self, request: Request) -> Response:
        query = Query.of(request)
        hits = query.found(
            await self._sessions.hits(), lambda hit: f"{hit.turn} {hit.rule} {hit.unit} {hit.summary}"
        )
        rules = dict(Counter(hit.rule for hit in hits).most_common())
        return json_response(query.page([hit for hit in hits if query.rule in (None, hit.rule)], rules=rules))

    async def sessions(self, request: Request) -> Response:
        query = Query.of(request)
        rows = dict[SessionKey, _SessionRow]()

        def row(tenant: str | None, session: str, at: float) -> _SessionRow:
            found = rows.setdefault(SessionKey(tenant, session), _SessionRow(session, tenant, at, at))
            found.time = min(found.time, at or found.time)
            found.last = max(found.last, at)
            return found

        for record in await self._activity.turns():
            row(record.tenant, record.session, record.time).turns += 1
        for hit in await self._sessions.hits():
            of_the_hit = row(hit.tenant, hit.session, hit.time)
            if query.rule in (None, hit.rule):
                of_the_hit.hits += 1
        for state in await self._sessions.states(self._admin.settings().limits.sessions, list(rows)):
            row(state.tenant or None, state.session, 0).state = state
        active = [one for one in rows.values() if one.last >= query.since and (one.hits or not query.rule)]
        wanted = [one for one in active if not query.running or (one.state and one.state.running)]
        return json_response(query.page(replace(query, since=0).found(wanted, lambda one: "")))

    async def turns(self, request: Request) -> Response:
        def words(record: TurnRecord) -> str:
            return f"{record.turn} {record.outcome} {record.error or ''} {' '.join(record.tags.values())}"

        query = Query.of(request)
        return json_response(query.page(query.found(await self._activity.turns(), words)))

    async def turn(self, request: Request) -> Response:
        record = await self._activity.turn(request.path_params["id"])
        if not record:
            raise TurnwardError("not_found", "That turn is no longer among the recent ones.")
        return json_response(record)

    async def markdown(self, request: Request) -> Response:
        text = (await body_of(request, _Markdown)).text
        return json_response({"html": await trio.to_thread.run_sync(_rendered, text, limiter=self._renderer)})


def _rendered(text: str) -> str:
    """Markdown as HTML. Each use of a link repeats its address, so short text could become gigabytes."""
    tokens = _MARKDOWN.parse(text)
    attributes = (
        value for token in tokens for child in token.children or () for value in child.attrs.values()
    )
    if sum(len(str(value)) for value in attributes) > MAX_LINK_CHARS:
        raise TurnwardError("too_large", f"The text's links come to over {MAX_LINK_CHARS} characters.")
    return str(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def _routes(settings: Settings, summaries: list[Summary]) -> list[dict[str, object]]:
    asked = [route for summary in summaries for route in summary.routes]
    used = {route.name for route in asked}
    failures = {route.name: route.failure for route in asked if route.failure}
    servers = {DEFAULT: settings.base_url, "verifier": settings.verifier.base_url}
    names = [*(name for name, url in servers.items() if url), *settings.routes]
    return [{"name": name, "used": name in used, "failure": failures.get(name)} for name in names]
