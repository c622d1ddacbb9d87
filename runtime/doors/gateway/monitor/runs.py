"""The routes for the runs of this home: those that are going on, and those on record."""

import math
import time

import trio
from msgspec import Struct
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import RunRecord
from turnward.protocol.tenancy import OPERATOR, SessionKey, TurnKey
from turnward.runtime.core.services import Admin, Turns
from turnward.runtime.doors.gateway.monitor.query import Orders, Query, query_of
from turnward.runtime.doors.web import json_response, operators
from turnward.runtime.flows.live_run import name_on_the_page
from turnward.runtime.settings.sources import default_home
from turnward.runtime.state.runs import RunIndex

STOP_SECONDS = 4.0
"""How long the reply to a stop waits for the run to end."""
_POLL_SECONDS = 0.1


class RunRow(Struct):
    """A run's record, with how long it has lasted by our clock."""

    id: str
    time: float
    seconds: float
    record: RunRecord

    @classmethod
    def of(cls, record: RunRecord) -> "RunRow":
        seconds = record.seconds if record.outcome else time.time() - record.started
        return cls(record.id, record.started, seconds, record)


_ORDERS: Orders[RunRow] = {
    "newest": lambda row: row.time if row.record.outcome else math.inf,
    "longest": lambda row: row.seconds,
    "cost": lambda row: row.record.usage.cost or 0,
}


class RunsApi:
    """A run is another process, so all that is known of it comes from its record."""

    def __init__(self, turns: Turns, admin: Admin) -> None:
        self._turns = turns
        self._index = RunIndex(admin.settings().home or str(default_home()))
        self._reader = trio.CapacityLimiter(1)

    def routes(self) -> list[routing.Route]:
        return [
            routing.Route("/api/search/runs", operators(self.search)),
            routing.Route("/api/runs/{id}", operators(self.one)),
            routing.Route("/api/runs/{id}/stop", operators(self.stop), methods=["POST"]),
        ]

    async def search(self, request: Request) -> Response:
        query = query_of(request, Query)
        found = await trio.to_thread.run_sync(self._index.read, limiter=self._reader, abandon_on_cancel=True)
        rows = [RunRow.of(record) for record in found.outlines]
        page = query.page(rows, [row for row in rows if _matches(row, query)], _ORDERS)
        page.unreadable = found.unreadable
        return json_response(page)

    async def one(self, request: Request) -> Response:
        return json_response(RunRow.of(await self._record(request.path_params["id"])))

    async def stop(self, request: Request) -> Response:
        record = await self._record(request.path_params["id"])
        was_running = not record.outcome
        if was_running:
            name = name_on_the_page(record.id)
            self._turns.cancel(TurnKey(SessionKey(None, name), name), None, OPERATOR)
        with trio.move_on_after(STOP_SECONDS):
            while not record.outcome:
                await trio.sleep(_POLL_SECONDS)
                record = await self._record(record.id)
        return json_response({"was_running": was_running, "outcome": record.outcome})

    async def _record(self, id: str) -> RunRecord:
        record = await trio.to_thread.run_sync(self._index.whole, id, abandon_on_cancel=True)
        if not record:
            raise TurnwardError("not_found", "No run of that id is on record.")
        return record


def _matches(row: RunRow, query: Query) -> bool:
    """A run belongs to every period in which it was going on."""
    record = row.record
    if query.running and record.outcome:
        return False
    is_in_the_period = row.time < query.until and row.time + row.seconds >= query.since
    return is_in_the_period and query.mentions(
        row.id, record.name, record.program, record.folder, record.outcome
    )
