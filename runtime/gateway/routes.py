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
from turnward.protocol.errors import TurnwardError
from turnward.runtime import config
from turnward.runtime.engine import Engine
from turnward.runtime.gateway.access import COOKIE, Access
from turnward.runtime.gateway.metrics import Metrics
from turnward.runtime.gateway.proxy.routes import Proxy
from turnward.runtime.gateway.responses import Deferred, Responder, error_body, json_response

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
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine, self._access, self._metrics = engine, access, Metrics(engine)
        folder = files("turnward.runtime.gateway") / "page"
        self._page = {file.name: file.read_bytes() for file in folder.iterdir()}

    async def health(self, request: Request) -> Response:
        """It needs no token, so it says that something is wrong, and `state` says what."""
        engine, store = self._engine, self._engine.store
        status = "draining" if engine.draining else "degraded" if engine.problems() else "ok"
        parts = (
            {store.backend.name: "down" if store.problem else "damaged" if store.backend.notice else "ok"}
            if store
            else {}
        )
        return json_response({"status": status, **parts}, 503 if engine.draining else 200)

    async def state(self, request: Request) -> Response:
        engine = self._engine
        return json_response(
            {
                "settings": config.shown(engine.settings),
                "changed": engine.ledger.rows("config"),
                "sessions": await engine.peers.sessions(),
                "hits": await engine.crew.alarm.ask(ListHits(), None),
                "problems": engine.problems(),
            }
        )

    async def config(self, request: Request) -> Response:
        if request.method in ("POST", "PATCH"):
            self._engine.configure(await _body(request, dict[str, Any]))
        return await self._saved(settings=config.shown(self._engine.settings))

    async def monitor(self, request: Request) -> Response:
        wish = await _body(request, _Watch)
        await self._engine.crew.guard.ask(Monitor(wish.session, wish.watched), None)
        return await self._saved(session=wish.session, watched=wish.watched)

    async def hits(self, request: Request) -> Response:
        return json_response({"hits": await self._engine.crew.alarm.ask(ListHits(), None)})

    async def acknowledge(self, request: Request) -> Response:
        ids = (await _body(request, _Which)).ids
        await self._engine.flush()  # They may be another node's, and newer than our copy.
        return await self._saved(acknowledged=await self._engine.crew.alarm.ask(Acknowledge(ids), None))

    async def clear(self, request: Request) -> Response:
        ids = (await _body(request, _Which)).ids
        await self._engine.flush()
        return await self._saved(cleared=await self._engine.crew.alarm.ask(Clear(ids), None))

    async def cancel(self, request: Request) -> Response:
        which = await _body(request, _Turn)
        self._engine.peers.cancel(which.session, which.turn)
        return await self._saved()

    async def events(self, request: Request) -> Response:
        async def write(reply: Responder) -> None:
            while True:
                with self._engine.bus.subscribe(1) as notices:  # Before the send, so no change is missed.
                    await reply.stream(b"data: read again\n\n")
                    await trio.sleep(EVENT_INTERVAL)
                    with trio.move_on_after(self._engine.settings.limits.heartbeat_ms / 1000):
                        await anext(notices)

        return Deferred(write)

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in self._page:
            return json_response(error_body("not_found", "There is no such file."), 404)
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
        await self._engine.flush()
        return json_response({**result, "problems": self._engine.problems()})


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, TurnwardError)
    return json_response(error_body(error.code, str(error)), 500 if error.code.startswith("actor_") else 400)


def build_app(engine: Engine, access: Access) -> Starlette:
    api, proxy = _Api(engine, access), Proxy(engine)
    routes = [
        Route("/v1/chat/completions", proxy.completions, methods=["POST"]),
        Route("/v1/models", proxy.models),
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
    app = Starlette(routes=routes, exception_handlers={TurnwardError: _refuse})
    app.router.redirect_slashes = False
    return app
