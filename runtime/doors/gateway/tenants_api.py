"""The routes that a tenant may use for what is its own, and those with which the operator manages tenants."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.protocol import codec
from turnward.protocol.commands import Name
from turnward.protocol.conversation import MAX_MESSAGES, Message
from turnward.protocol.errors import TurnwardError
from turnward.protocol.tenancy import Grant, NamedTenant, TurnKey
from turnward.runtime.core.admin import Admin
from turnward.runtime.core.sessions import Sessions
from turnward.runtime.core.turns import Turns
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.tokens import TokenRequest
from turnward.runtime.doors.web import body_of, grant_of, json_response, operators
from turnward.runtime.state.accounts import Account


class _Which(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=10_000)] | None = None


class _Turn(Struct, forbid_unknown_fields=True):
    session: Name
    turn: Name
    keep: Annotated[int, Meta(ge=0, le=2**53)] | None = None


class _Messages(Struct, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(max_length=MAX_MESSAGES)]


def acting_as(request: Request) -> Grant:
    """The grant that a request acts with. The operator may act for a tenant, with `?tenant=`."""
    return grant_of(request).acting_for(request.query_params.get("tenant"))


async def saved(admin: Admin, request: Request, **result: object) -> Response:
    """The response to a change, which is in force at once. `problems` says if it could not be stored."""
    await admin.flush()
    return json_response({**result, "problems": [] if grant_of(request).tenant else admin.problems()})


class TenantsApi:
    """The routes for tokens, usage, histories, hits and cancels."""

    def __init__(self, turns: Turns, sessions: Sessions, admin: Admin, access: Access) -> None:
        self._turns = turns
        self._sessions = sessions
        self._admin = admin
        self._access = access

    def routes(self) -> list[routing.Route]:
        return [
            routing.Route("/api/tokens", operators(self.mint), methods=["POST"]),
            routing.Route("/api/tokens/revoke", operators(self.revoke), methods=["POST"]),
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
        if not self._access.tokens:
            raise TurnwardError(
                "bad_setting", "Tenants need a master token to sign with. Set TURNWARD_TOKEN."
            )
        token, grant = self._access.tokens.mint(await body_of(request, TokenRequest))
        return json_response({"token": token, "expires": grant.expires})

    async def revoke(self, request: Request) -> Response:
        await self._admin.revocations.revoke((await body_of(request, NamedTenant)).tenant)
        return await saved(self._admin, request)

    async def usage(self, request: Request) -> Response:
        accounts = await self._admin.usage(acting_as(request).tenant)
        return json_response({"tenants": {name: _shown(account) for name, account in accounts.items()}})

    async def messages(self, request: Request) -> Response:
        named = codec.validated({"session": request.path_params["session"], "turn": "-"}, _Turn).session
        session = acting_as(request).session_of(named)
        if request.method == "PUT":
            await self._sessions.replace(session, (await body_of(request, _Messages)).messages)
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


def _shown(account: Account) -> dict[str, object]:
    return {
        "period_ends": account.period_ends,
        "period": account.period,
        "total": account.total,
        "running": len(account.running),
    }
