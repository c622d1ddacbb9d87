"""The HTTP API: health, settings and metrics, and the list of all routes."""

from typing import Any

import trio
from msgspec import UNSET, Struct
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnward.protocol.calls import ListHits, Monitor
from turnward.protocol.commands import Name
from turnward.protocol.tenancy import bare, tenant_of
from turnward.runtime.core.wiring import Node
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.monitor_api import MonitorApi
from turnward.runtime.doors.gateway.pages import Pages
from turnward.runtime.doors.gateway.tenants_api import TenantsApi, acting_as, saved
from turnward.runtime.doors.proxy.endpoints import Proxy
from turnward.runtime.doors.proxy.paths import proxy_paths
from turnward.runtime.doors.proxy.side_routes import SideRoutes
from turnward.runtime.doors.web import (
    Deferred,
    Responder,
    application,
    body_of,
    json_response,
    operators,
)
from turnward.runtime.observe.metrics import Metrics, summed
from turnward.runtime.settings import sources

EVENT_INTERVAL = 0.2


class _Watch(Struct, forbid_unknown_fields=True):
    session: Name
    watched: bool


class _Api:
    def __init__(self, node: Node) -> None:
        self._node, self._metrics = node, Metrics(node.engine.live, lambda: node.upstream.pacer.lag)
        node.observers.add(self._metrics.note)
        self._reports = node.from_every_worker("metrics", self._metrics.report)

    async def health(self, request: Request) -> Response:
        """It needs no token, so it says that something is wrong, and `state` says what."""
        health, store = {"status": "degraded" if self._node.problems() else "ok"}, self._node.store
        if store and store.problem:
            health[store.backend.name] = "down"
        elif store:
            health[store.backend.name] = "damaged" if store.backend.notice else "ok"
        if self._node.engine.draining:
            return json_response(health | {"status": "draining"}, 503)
        return json_response(health)

    async def state(self, request: Request) -> Response:
        node = self._node
        return json_response(
            {
                "settings": sources.shown(node.settings),
                "changed": node.ledger.rows("config"),
                "sessions": [
                    replace(one, session=bare(one.session), tenant=tenant_of(one.session) or UNSET)
                    for one in await node.peers.sessions()
                ],
                "hits": await node.crew.alarm.ask(ListHits(), None),
                "problems": node.problems(),
            }
        )

    async def config(self, request: Request) -> Response:
        if request.method in ("POST", "PATCH"):
            self._node.configure(await body_of(request, dict[str, Any]))
        return await saved(self._node, request, settings=sources.shown(self._node.settings))

    async def monitor(self, request: Request) -> Response:
        wish = await body_of(request, _Watch)
        await self._node.crew.guard.ask(
            Monitor(acting_as(request).session_of(wish.session), wish.watched), None
        )
        return await saved(self._node, request, session=wish.session, watched=wish.watched)

    async def events(self, request: Request) -> Response:
        async def write(reply: Responder) -> None:
            while True:
                with self._node.observers.bus.subscribe(
                    1
                ) as notices:  # Before the send, so no change is missed.
                    await reply.stream(b"data: read again\n\n")
                    await trio.sleep(EVENT_INTERVAL)
                    with trio.move_on_after(self._node.settings.limits.heartbeat_ms / 1000):
                        await anext(notices)

        return Deferred(write)

    async def metrics(self, request: Request) -> Response:
        return Response(summed(await self._reports(b"")), media_type=CONTENT_TYPE_LATEST)


def build_app(node: Node, access: Access, proxy: Proxy) -> Starlette:
    api = _Api(node)
    routes = [
        *proxy_paths(proxy, SideRoutes(node.upstream, node.overrides.settings)),
        Route("/api/health", api.health),
        *TenantsApi(node, access).routes(),
        Route("/api/state", operators(api.state)),
        Route("/api/config", operators(api.config), methods=["GET", "POST", "PATCH"]),
        Route("/api/monitor", operators(api.monitor), methods=["POST"]),
        Route("/api/events", operators(api.events)),
        Route("/metrics", operators(api.metrics)),
        *MonitorApi(node).routes(),
        *Pages(access).routes(),
    ]
    return application(routes)
