"""The routes that a tenant may use for what is its own, and those with which the operator manages tenants."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.protocol import codec
from turnward.protocol.calls import Acknowledge, Clear, ListHits
from turnward.protocol.commands import Name
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.chat.history import messages_of
from turnward.protocol.message import MAX_MESSAGES, Message
from turnward.protocol.tenancy import Grant, TenantName
from turnward.runtime.core.wiring import Node
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.tokens import TokenRequest
from turnward.runtime.doors.web import body_of, grant_of, json_response, operators


class _Which(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=10_000)] | None = None


class _Turn(Struct, forbid_unknown_fields=True):
    session: Name
    turn: Name
    keep: Annotated[int, Meta(ge=0, le=2**53)] | None = None


class _Messages(Struct, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(max_length=MAX_MESSAGES)]


class _Tenant(Struct, forbid_unknown_fields=True):
    tenant: TenantName


def acting_as(request: Request) -> Grant:
    """The operator may act for a tenant, with `?tenant=`."""
    grant, named = grant_of(request), request.query_params.get("tenant")
    if grant.tenant and named not in (None, grant.tenant):
        raise TurnwardError("forbidden", "This token is another tenant's.")
    return (
        Grant(tenant=codec.validated({"tenant": named}, _Tenant).tenant)
        if named and not grant.tenant
        else grant
    )


async def saved(node: Node, request: Request, **result: object) -> Response:
    """A change is in force at once. `problems` tells the operator if it could not be stored."""
    await node.flush()
    return json_response({**result, "problems": [] if grant_of(request).tenant else node.problems()})


class TenantsApi:
    def __init__(self, node: Node, access: Access) -> None:
        self._node, self._access = node, access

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
        self._node.revoke((await body_of(request, _Tenant)).tenant)
        return await saved(self._node, request)

    async def usage(self, request: Request) -> Response:
        accounts = await self._node.accounts.read(acting_as(request).tenant)
        shown = {name: asdict(one) | {"running": len(one.running)} for name, one in accounts.items()}
        return json_response({"tenants": shown})

    async def messages(self, request: Request) -> Response:
        named = codec.validated({"session": request.path_params["session"], "turn": "-"}, _Turn).session
        session, conversations = acting_as(request).session_of(named), self._node.conversations
        if request.method == "PUT":
            await conversations.replace(session, (await body_of(request, _Messages)).messages)
        elif request.method == "DELETE":
            await self._node.delete_session(session)
        return json_response({"messages": messages_of(await conversations.entries(session))})

    async def hits(self, request: Request) -> Response:
        return json_response({"hits": await self._node.crew.alarm.ask(ListHits(acting_as(request)), None)})

    async def acknowledge(self, request: Request) -> Response:
        call = Acknowledge((await body_of(request, _Which)).ids, acting_as(request))
        await self._node.flush()  # They may be another node's, and newer than our copy.
        return await saved(self._node, request, acknowledged=await self._node.crew.alarm.ask(call, None))

    async def clear(self, request: Request) -> Response:
        call = Clear((await body_of(request, _Which)).ids, acting_as(request))
        await self._node.flush()
        return await saved(self._node, request, cleared=await self._node.crew.alarm.ask(call, None))

    async def cancel(self, request: Request) -> Response:
        which = await body_of(request, _Turn)
        self._node.peers.cancel(acting_as(request).session_of(which.session), which.turn, which.keep)
        return await saved(self._node, request)
