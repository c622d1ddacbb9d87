"""The gateway's HTTP routes, but for the proxy's and those that only the page reads."""

from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import parse_qs

import trio
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette import routing
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from turnward.protocol import codec
from turnward.protocol.commands import Name
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import MAX_MESSAGES, Message
from turnward.protocol.tenancy import Grant, NamedTenant, TokenRequest, TurnKey, tenant_named
from turnward.runtime.core.services import Admin, Sessions, Turns
from turnward.runtime.doors.gateway.access import COOKIE, Access
from turnward.runtime.doors.gateway.monitor.api import MonitorApi
from turnward.runtime.doors.web import (
    Deferred,
    Responder,
    body_of,
    grant_of,
    json_response,
    operators,
)
from turnward.runtime.observe.metrics import Metrics
from turnward.runtime.settings import sources


class _Which(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=10_000)] | None = None


class _Turn(Struct, forbid_unknown_fields=True):
    session: Name
    turn: Name
    keep: Annotated[int, Meta(ge=0, le=2**53)] | None = None


class _Call(Struct, forbid_unknown_fields=True):
    session: Name
    turn: Name
    id: str


class _Messages(Struct, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(max_length=MAX_MESSAGES)]


def acting_as(request: Request) -> Grant:
    """The grant that a request acts with. The operator may act for a tenant, with `?tenant=`."""
    return grant_of(request).acting_for(request.query_params.get("tenant") or None)


async def saved(admin: Admin, request: Request, **result: object) -> Response:
    """The response to a change, which is in force at once. `problems` says if it could not be stored."""
    await admin.flush()
    return json_response({**result, "problems": [] if grant_of(request).tenant else admin.problems()})


class TenantsApi:
    """The routes for tokens, usage, histories, hits and cancels."""

    def __init__(self, turns: Turns, sessions: Sessions, admin: Admin) -> None:
        self._turns = turns
        self._sessions = sessions
        self._admin = admin
        self._tenants = admin.tenants

    def routes(self) -> list[routing.Route]:
        return [
            routing.Route("/api/tokens", operators(self.mint), methods=["POST"]),
            routing.Route("/api/tokens/revoke", operators(self.revoke), methods=["POST"]),
            routing.Route("/api/tenants/{tenant:path}", operators(self.erase), methods=["DELETE"]),
            routing.Route("/api/calls/claim", operators(self.claim), methods=["POST"]),
            routing.Route("/api/usage", self.usage),
            routing.Route(
                "/api/sessions/{session:path}/messages", self.messages, methods=["GET", "PUT", "DELETE"]
            ),
            routing.Route("/api/hits", self.hits),
            routing.Route("/api/hits/acknowledge", self.acknowledge, methods=["POST"]),
            routing.Route("/api/hits/clear", self.clear, methods=["POST"]),
            routing.Route("/api/cancel", self.cancel, methods=["POST"]),
        ]

    async def mint(self, request: Request) -> Response:
        token, grant = self._tenants.tokens.mint(await body_of(request, TokenRequest))
        return json_response({"token": token, "expires": grant.expires})

    async def revoke(self, request: Request) -> Response:
        await self._tenants.revocations.revoke((await body_of(request, NamedTenant)).tenant)
        return await saved(self._admin, request)

    async def erase(self, request: Request) -> Response:
        await self._tenants.erase(tenant_named(request.path_params["tenant"]))
        return await saved(self._admin, request)

    async def claim(self, request: Request) -> Response:
        call = await body_of(request, _Call)
        key = TurnKey(acting_as(request).session_of(call.session), call.turn)
        return json_response(await self._turns.claim(key, call.id))

    async def usage(self, request: Request) -> Response:
        return json_response({"tenants": await self._tenants.usage(acting_as(request).tenant)})

    async def messages(self, request: Request) -> Response:
        named = codec.validated({"session": request.path_params["session"], "turn": "-"}, _Turn).session
        grant = acting_as(request)
        session = grant.session_of(named)
        if request.method == "PUT":
            messages = (await body_of(request, _Messages)).messages
            await self._sessions.replace(session, messages, grant, grant.quota_under(self._admin.settings()))
        elif request.method == "DELETE":
            await self._sessions.delete(session)
        return json_response({"messages": await self._sessions.messages(session)})

    async def hits(self, request: Request) -> Response:
        return json_response({"hits": await self._sessions.hits(acting_as(request))})

    async def acknowledge(self, request: Request) -> Response:
        ids = (await body_of(request, _Which)).ids
        await self._admin.flush()  # They may be another node's, and newer than our copy.
        acknowledged = await self._sessions.acknowledge(ids, acting_as(request))
        return await saved(self._admin, request, acknowledged=acknowledged)

    async def clear(self, request: Request) -> Response:
        ids = (await body_of(request, _Which)).ids
        await self._admin.flush()
        return await saved(self._admin, request, cleared=await self._sessions.clear(ids, acting_as(request)))

    async def cancel(self, request: Request) -> Response:
        which = await body_of(request, _Turn)
        grant = acting_as(request)
        self._turns.cancel(TurnKey(grant.session_of(which.session), which.turn), which.keep, grant)
        return await saved(self._admin, request)


_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "ts": "text/plain",
    "svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Pages:
    """The routes for the page's files, the browser client, and logging in."""

    def __init__(self, access: Access, admin: Admin) -> None:
        folder = files("turnward.runtime.doors.gateway") / "page"
        assert access.logins
        self._access = access
        self._logins = access.logins
        self._admin = admin
        self._files = {file.name: file.read_bytes() for file in folder.iterdir()}

    def routes(self) -> list[routing.Route]:
        return [
            routing.Route("/", operators(self.file)),
            routing.Route("/page/{name}", operators(self.file)),
            routing.Route("/turnward.js", self.client),
            routing.Route("/turnward.d.ts", self.client),
            routing.Route("/login", self.login, methods=["POST"]),
            routing.Route("/logout", self.logout, methods=["POST"]),
        ]

    async def file(self, request: Request) -> Response:
        return self._file(request.path_params.get("name", "index.html"))

    async def client(self, request: Request) -> Response:
        """The browser client or its types, which any page may load."""
        response = self._file(request.scope["path"].removeprefix("/"))
        response.headers["access-control-allow-origin"] = "*"
        return response

    async def login(self, request: Request) -> Response:
        form = parse_qs((await request.body())[:4_096].decode(errors="replace"))
        if not self._access.accepts(form.get("token", [""])[0].strip()):
            return RedirectResponse("/#refused", 303)
        response = RedirectResponse("/", 303)
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            COOKIE, self._logins.new_cookie(), httponly=True, samesite="strict", secure=secure
        )
        return response

    async def logout(self, request: Request) -> Response:
        if await self._logins.log_out(request.cookies.get(COOKIE, "")):
            await self._admin.flush()
        response = RedirectResponse("/", 303)
        response.delete_cookie(COOKIE)
        return response

    def _file(self, name: str) -> Response:
        if name not in self._files:
            raise TurnwardError("not_found", "There is no such file.")
        return Response(self._files[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


EVENT_INTERVAL = 0.2


class _Watch(Struct, forbid_unknown_fields=True):
    session: Name
    watched: bool


class _StopSession(Struct, forbid_unknown_fields=True):
    session: Name
    stopped: bool = True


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

    async def stop(self, request: Request) -> Response:
        choice = await body_of(request, _StopSession)
        session = acting_as(request).session_of(choice.session)
        if choice.stopped:
            self._turns.stops.stop(session)
        else:
            self._turns.stops.allow(session)
        return await saved(self._admin, request, stopped_until=self._turns.stops.stopped_until(session))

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
        *TenantsApi(turns, sessions, admin).routes(),
        Route("/api/state", operators(api.state)),
        Route("/api/config", operators(api.config), methods=["GET", "POST", "PATCH"]),
        Route("/api/monitor", operators(api.monitor), methods=["POST"]),
        Route("/api/stop", operators(api.stop), methods=["POST"]),
        Route("/api/events", operators(api.events)),
        Route("/metrics", operators(api.metrics)),
        *MonitorApi(turns, sessions, admin).routes(),
        *Pages(access, admin).routes(),
    ]
