"""The HTTP API and the monitor page."""

from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import parse_qs

import trio
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from turnward.protocol import codec
from turnward.protocol.calls import Acknowledge, Clear, ListHits, Monitor
from turnward.protocol.commands import Name
from turnward.protocol.errors import Failure
from turnward.runtime.core.wiring import Node
from turnward.runtime.doors.gateway.access import COOKIE, Access
from turnward.runtime.doors.proxy.endpoints import Proxy
from turnward.runtime.doors.proxy.paths import proxy_paths
from turnward.runtime.doors.proxy.side_routes import SideRoutes
from turnward.runtime.doors.web import Deferred, Responder, application, error_response, json_response
from turnward.runtime.observe.metrics import Metrics
from turnward.runtime.settings import sources

EVENT_INTERVAL = 0.2
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class _Watch(Struct, forbid_unknown_fields=True):
    session: Name
    watched: bool


class _Which(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=10_000)] | None = None


class _Turn(Struct, forbid_unknown_fields=True):
    session: Name
    turn: Name


async def _body(request: Request, kind: Any) -> Any:
    return codec.decode(await request.body() or b"{}", kind)


class _Api:
    def __init__(self, node: Node, access: Access) -> None:
        self._node, self._access, self._metrics = node, access, Metrics(node.engine.live)
        node.observers.add(self._metrics.note)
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
                "sessions": await node.peers.sessions(),
                "hits": await node.crew.alarm.ask(ListHits(), None),
                "problems": node.problems(),
            }
        )

    async def config(self, request: Request) -> Response:
        if request.method in ("POST", "PATCH"):
            self._node.configure(await _body(request, dict[str, Any]))
        return await self._saved(settings=sources.shown(self._node.settings))

    async def monitor(self, request: Request) -> Response:
        wish = await _body(request, _Watch)
        await self._node.crew.guard.ask(Monitor(wish.session, wish.watched), None)
        return await self._saved(session=wish.session, watched=wish.watched)

    async def hits(self, request: Request) -> Response:
        return json_response({"hits": await self._node.crew.alarm.ask(ListHits(), None)})

    async def acknowledge(self, request: Request) -> Response:
        ids = (await _body(request, _Which)).ids
        await self._node.flush()  # They may be another node's, and newer than our copy.
        return await self._saved(acknowledged=await self._node.crew.alarm.ask(Acknowledge(ids), None))

    async def clear(self, request: Request) -> Response:
        ids = (await _body(request, _Which)).ids
        await self._node.flush()
        return await self._saved(cleared=await self._node.crew.alarm.ask(Clear(ids), None))

    async def cancel(self, request: Request) -> Response:
        which = await _body(request, _Turn)
        self._node.peers.cancel(which.session, which.turn)
        return await self._saved()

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
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in self._page:
            return error_response(Failure("not_found", "There is no such file."))
        return Response(self._page[name], headers=_PAGE_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    async def login(self, request: Request) -> Response:
        form = parse_qs((await request.body())[:4_096].decode(errors="replace"))
        if not self._access.accepts(form.get("token", [""])[0].strip()):
            return RedirectResponse("/#refused", 303)
        response = RedirectResponse("/", 303)
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(COOKIE, self._access.cookie, httponly=True, samesite="strict", secure=secure)
        return response

    async def _saved(self, **result: object) -> Response:
        """A change is in force at once. `problems` says if it could not be stored."""
        await self._node.flush()
        return json_response({**result, "problems": self._node.problems()})


def build_app(node: Node, access: Access, proxy: Proxy) -> Starlette:
    api = _Api(node, access)
    routes = [
        *proxy_paths(proxy, SideRoutes(node.upstream, node.overrides.settings)),
        Route("/api/health", api.health),
        Route("/api/state", api.state),
        Route("/api/config", api.config, methods=["GET", "POST", "PATCH"]),
        Route("/api/monitor", api.monitor, methods=["POST"]),
        Route("/api/hits", api.hits),
        Route("/api/hits/acknowledge", api.acknowledge, methods=["POST"]),
        Route("/api/hits/clear", api.clear, methods=["POST"]),
        Route("/api/cancel", api.cancel, methods=["POST"]),
        Route("/api/events", api.events),
        Route("/metrics", api.metrics),
        Route("/login", api.login, methods=["POST"]),
        Route("/", api.page),
        Route("/page/{name}", api.page),
    ]
    return application(routes)
