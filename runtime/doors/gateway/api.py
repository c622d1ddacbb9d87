"""The HTTP API and the monitor page."""

from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

import trio
from msgspec import UNSET, Struct
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from turnward.protocol.calls import ListHits, Monitor
from turnward.protocol.commands import Name
from turnward.protocol.errors import Failure
from turnward.protocol.tenancy import bare, tenant_of
from turnward.runtime.core.wiring import Node
from turnward.runtime.doors.gateway.access import COOKIE, Access
from turnward.runtime.doors.gateway.tenants_api import TenantsApi, acting_as, saved
from turnward.runtime.doors.proxy.endpoints import Proxy
from turnward.runtime.doors.proxy.paths import proxy_paths
from turnward.runtime.doors.proxy.side_routes import SideRoutes
from turnward.runtime.doors.web import (
    Deferred,
    Responder,
    application,
    body_of,
    error_response,
    json_response,
    operators,
)
from turnward.runtime.observe.metrics import Metrics, summed
from turnward.runtime.settings import sources

EVENT_INTERVAL = 0.2
_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "ts": "text/plain",
    "svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class _Watch(Struct, forbid_unknown_fields=True):
    session: Name
    watched: bool


class _Api:
    def __init__(self, node: Node, access: Access) -> None:
        self._node, self._access, self._metrics = (
            node,
            access,
            Metrics(node.engine.live, lambda: node.upstream.pacer.lag),
        )
        node.observers.add(self._metrics.note)
        self._reports = node.from_every_worker("metrics", self._metrics.report)
        folder = files("turnward.runtime.doors.gateway") / "page"
        self._page = {file.name: file.read_bytes() for file in folder.iterdir()}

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

    async def page(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in self._page:
            return error_response(Failure("not_found", "There is no such file."))
        return Response(self._page[name], headers=_PAGE_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    async def client(self, request: Request) -> Response:
        """Any page may load it."""
        name = request.url.path.removeprefix("/")
        headers = {**_PAGE_HEADERS, "access-control-allow-origin": "*"}
        return Response(self._page[name], headers=headers, media_type=_TYPES[name.rpartition(".")[2]])

    async def login(self, request: Request) -> Response:
        form = parse_qs((await request.body())[:4_096].decode(errors="replace"))
        if not self._access.accepts(form.get("token", [""])[0].strip()):
            return RedirectResponse("/#refused", 303)
        response = RedirectResponse("/", 303)
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(COOKIE, self._access.cookie, httponly=True, samesite="strict", secure=secure)
        return response


def build_app(node: Node, access: Access, proxy: Proxy) -> Starlette:
    api = _Api(node, access)
    routes = [
        *proxy_paths(proxy, SideRoutes(node.upstream, node.overrides.settings)),
        Route("/api/health", api.health),
        *TenantsApi(node, access).routes(),
        Route("/api/state", operators(api.state)),
        Route("/api/config", operators(api.config), methods=["GET", "POST", "PATCH"]),
        Route("/api/monitor", operators(api.monitor), methods=["POST"]),
        Route("/api/events", operators(api.events)),
        Route("/metrics", operators(api.metrics)),
        Route("/login", api.login, methods=["POST"]),
        Route("/turnward.js", api.client),
        Route("/turnward.d.ts", api.client),
        Route("/", operators(api.page)),
        Route("/page/{name}", operators(api.page)),
    ]
    return application(routes)
