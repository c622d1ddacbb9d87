"""The HTTP API: health, settings and metrics, and the list of all routes."""

from typing import Any

import trio
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnward.protocol.commands import Name
from turnward.runtime.core.admin import Admin
from turnward.runtime.core.sessions import Sessions
from turnward.runtime.core.turns import Turns
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.monitor_api import MonitorApi
from turnward.runtime.doors.gateway.pages import Pages
from turnward.runtime.doors.gateway.tenants_api import TenantsApi, acting_as, saved
from turnward.runtime.doors.web import (
    Deferred,
    Responder,
    body_of,
    json_response,
    operators,
)
from turnward.runtime.observe.metrics import Metrics
from turnward.runtime.settings import sources

EVENT_INTERVAL = 0.2


class _Watch(Struct, forbid_unknown_fields=True):
    session: Name
    watched: bool


class _Api:
    """The routes for health, settings, the choice of sessions and metrics."""

    def __init__(self, turns: Turns, sessions: Sessions, admin: Admin) -> None:
        self._turns = turns
        self._sessions = sessions
        self._admin = admin
        self._metrics = Metrics(admin)

    async def health(self, request: Request) -> Response:
        """It needs no token, so it says that something is wrong, and `state` says what."""
        health = {"status": "degraded" if self._admin.problems() else "ok", **self._admin.store_status()}
        if self._turns.draining:
            return json_response(health | {"status": "draining"}, 503)
        return json_response(health)

    async def state(self, request: Request) -> Response:
        return json_response(
            {
                "settings": sources.shown(self._admin.settings()),
                "changed": self._admin.changed_settings(),
                "sessions": await self._sessions.states(),
                "hits": await self._sessions.hits(),
                "problems": self._admin.problems(),
            }
        )

    async def config(self, request: Request) -> Response:
        if request.method in ("POST", "PATCH"):
            self._admin.configure(await body_of(request, dict[str, Any]))
        return await saved(self._admin, request, settings=sources.shown(self._admin.settings()))

    async def monitor(self, request: Request) -> Response:
        choice = await body_of(request, _Watch)
        await self._sessions.watch(acting_as(request).session_of(choice.session), choice.watched)
        return await saved(self._admin, request, session=choice.session, watched=choice.watched)

    async def events(self, request: Request) -> Response:
        async def write(reply: Responder) -> None:
            while True:
                # Before the send, so that no change is missed.
                with self._admin.observers.bus.subscribe(1) as notices:
                    await reply.stream(b"data: read again\n\n")
                    await trio.sleep(EVENT_INTERVAL)
                    with trio.move_on_after(self._admin.settings().limits.heartbeat_ms / 1000):
                        await anext(notices)

        return Deferred(write)

    async def metrics(self, request: Request) -> Response:
        return Response(await self._metrics.text(), media_type=CONTENT_TYPE_LATEST)


def api_routes(turns: Turns, sessions: Sessions, admin: Admin, access: Access) -> list[Route]:
    api = _Api(turns, sessions, admin)
    return [
        Route("/api/health", api.health),
        *TenantsApi(turns, sessions, admin, access).routes(),
        Route("/api/state", operators(api.state)),
        Route("/api/config", operators(api.config), methods=["GET", "POST", "PATCH"]),
        Route("/api/monitor", operators(api.monitor), methods=["POST"]),
        Route("/api/events", operators(api.events)),
        Route("/metrics", operators(api.metrics)),
        *MonitorApi(sessions, admin).routes(),
        *Pages(access).routes(),
    ]
