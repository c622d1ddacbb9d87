"""The routes that the page reads. All of them are the operator's."""

from collections import Counter
from typing import Annotated, Literal

import trio
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.actors.guard.watch import budget_of
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.records import NO_SUCH_ADDRESS, HitRecord, RouteHealth
from turnward.protocol.settings import Settings
from turnward.runtime.core.activity import TurnRecord
from turnward.runtime.core.services import Admin, Sessions, Turns
from turnward.runtime.core.totals import Period, bars_of, sum_of
from turnward.runtime.doors.gateway.monitor.query import Orders, Query, query_of
from turnward.runtime.doors.gateway.monitor.runs import RunsApi
from turnward.runtime.doors.gateway.monitor.sessions import list_sessions
from turnward.runtime.doors.web import body_of, json_response, operators
from turnward.runtime.settings import sources
from turnward.runtime.settings.routing import DEFAULT

MAX_MARKDOWN_CHARS = 200_000
RouteState = Literal["not_asked", "no_reply_yet", "answering", "refusing", "failing"]
_ORDERS_OF_TURNS: Orders[TurnRecord] = {
    "longest": lambda record: record.seconds,
    "tokens": lambda record: record.tokens,
    "cost": lambda record: record.cost or 0,
}


class _Markdown(Struct):
    text: Annotated[str, Meta(max_length=MAX_MARKDOWN_CHARS)]


class _OverviewQuery(Struct):
    period: Period = "hour"


class _RouteRow(Struct):
    name: str
    used: bool
    state: RouteState
    failure: Failure | None = None
    time: float = 0
    """When the request that this tells of ended."""


class MonitorApi:
    """The overview, the lists, one turn's timeline, and the rendering of an answer."""

    def __init__(self, turns: Turns, sessions: Sessions, admin: Admin) -> None:
        self._turns = turns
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
            *RunsApi(self._turns, self._admin).routes(),
        ]

    async def overview(self, request: Request) -> Response:
        period = query_of(request, _OverviewQuery).period
        settings = self._admin.settings()
        hits = await self._sessions.hits()
        minutes, processes = await self._activity.overview(period)
        unread = [hit for hit in hits if hit.alarm and not hit.acknowledged]
        return json_response(
            {
                "settings": sources.shown(settings),
                "guard_budget": budget_of(settings.guard),
                "problems": self._admin.problems(),
                "login": bool(settings.token),
                "running": sum(process.running for process in processes),
                "period": period,
                "totals": sum_of(minutes),
                "bars": bars_of(minutes, period),
                "minutes": minutes[-60:],
                "routes": _routes(settings, [route for process in processes for route in process.routes]),
                "unread": len(unread),
                "card": next((hit for hit in unread if hit.is_a_stop), unread[0] if unread else None),
                "last_hit": max((hit.time for hit in hits), default=0),
            }
        )

    async def hits(self, request: Request) -> Response:
        query = query_of(request, Query)

        def matches(hit: HitRecord) -> bool:
            is_found = query.finds(hit.tenant, hit.session, hit.turn, hit.rule, hit.unit, hit.summary)
            return is_found and query.covers(hit.time) and query.run in (None, hit.run)

        hits = await self._sessions.hits()
        of_any_rule = list(filter(matches, hits))
        page = query.page(hits, [hit for hit in of_any_rule if query.rule in (None, hit.rule)], {})
        page.rules = dict(Counter(hit.rule for hit in of_any_rule).most_common())
        return json_response(page)

    async def sessions(self, request: Request) -> Response:
        query = query_of(request, Query)
        return json_response(await list_sessions(query, self._turns, self._sessions, self._admin))

    async def turns(self, request: Request) -> Response:
        query = query_of(request, Query)

        def matches(record: TurnRecord) -> bool:
            if (query.running and record.outcome) or query.run not in (None, record.run):
                return False
            words = (record.turn, record.outcome, record.error, *record.tags.values())
            return query.covers(record.time) and query.finds(record.tenant, record.session, *words)

        records = await self._activity.turns()
        page = query.page(records, filter(matches, records), _ORDERS_OF_TURNS)
        page.rows = await self._with_hindsight(page.rows)
        page.held = await self._with_hindsight(page.held)
        return json_response(page)

    async def turn(self, request: Request) -> Response:
        record = await self._activity.turn(request.path_params["id"])
        if not record:
            raise TurnwardError("not_found", "That turn is no longer among the recent ones.")
        [record] = await self._with_hindsight([record])
        return json_response(record)

    async def _with_hindsight(self, records: list[TurnRecord]) -> list[TurnRecord]:
        """An agent that seemed to recover may be stopped in a later turn, which only its hit learns of."""
        if not any(record.recovered for record in records):
            return records
        hits = await self._sessions.hits()
        recovered = {hit.turn_id for hit in hits if hit.recovered}
        relapsed = {hit.turn_id for hit in hits if hit.recovered is False} - recovered
        return [replace(record, recovered=False) if record.id in relapsed else record for record in records]

    async def markdown(self, request: Request) -> Response:
        from turnward.runtime.doors.gateway.monitor.markdown import rendered  # Few processes ever need it.

        text = (await body_of(request, _Markdown)).text
        return json_response({"html": await trio.to_thread.run_sync(rendered, text, limiter=self._renderer)})


def _routes(settings: Settings, reports: list[RouteHealth]) -> list[_RouteRow]:
    """Each route, by its latest request in any process."""
    servers = {DEFAULT: settings.base_url, "verifier": settings.verifier.base_url}
    names = [*(name for name, url in servers.items() if url), *settings.routes]
    return [_route_row(name, [report for report in reports if report.name == name]) for name in names]


def _route_row(name: str, reports: list[RouteHealth]) -> _RouteRow:
    """A caller may name a model that is not there. But if none has answered, the address may be wrong."""
    if not reports:
        return _RouteRow(name, False, "not_asked")
    latest = max(reports, key=lambda report: report.time)
    if not latest.failure:
        return _RouteRow(name, True, "answering" if latest.time else "no_reply_yet", time=latest.time)
    has_answered = any(report.time and not report.failure for report in reports)
    works = latest.refused and (has_answered or latest.failure.status not in NO_SUCH_ADDRESS)
    return _RouteRow(name, True, "refusing" if works else "failing", latest.failure, latest.time)
