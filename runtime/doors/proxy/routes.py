"""The proxy's URLs, and what it answers besides completions: models, token counts and stored responses."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.actors.turn.meter import estimate_prompt
from turnward.actors.upstream.bodies import MAX_BODY_BYTES, HttpRequest, read_body
from turnward.actors.upstream.client import Upstream
from turnward.actors.upstream.pool import Payload
from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.conversation import ModelRequest, Original
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats import FORMATS, headers_for
from turnward.protocol.formats.base import field_of, untranslatable
from turnward.protocol.formats.failures import more_telling, passed_on
from turnward.protocol.message import Opaque
from turnward.protocol.settings import FormatName, Settings, Target, VerifierSettings
from turnward.protocol.tenancy import Grant
from turnward.runtime.doors.proxy.completions import Proxy
from turnward.runtime.doors.proxy.intake import name_as_the_server_does, original_of
from turnward.runtime.doors.web import (
    Deferred,
    Responder,
    grant_of,
    json_body,
    json_response,
    operators,
    refusal_in,
)
from turnward.runtime.runs.side_requests import SideRequests
from turnward.runtime.settings.routing import Routing
from turnward.runtime.state.aliases import Aliases

LISTING_SECONDS = 30


class _Listing(Struct):
    data: list[Opaque]


class SideRoutes:
    """The proxy's routes that start no turn."""

    def __init__(
        self, upstream: Upstream | SideRequests, settings: Callable[[], Settings], aliases: Aliases
    ) -> None:
        self._aliases = aliases
        self._upstream = upstream
        self._settings = settings

    async def models(self, request: Request) -> Response:
        """The list of models, or one of them, in a shape that the clients of all three formats read."""
        format: FormatName = "messages" if "anthropic-version" in request.headers else "chat"
        grant = grant_of(request)
        try:
            listed = await self._all_models(Original(format, {}, dict(request.headers)), grant)
        except TurnwardError as error:
            return refusal_in(format, error.failure)
        routing = Routing(self._settings(), grant=grant)
        models = [model for model in map(_model, listed) if routing.allows(str(model["id"]))]
        if (wanted := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": models, "has_more": False})
        found = next((model for model in models if model["id"] == wanted), None)
        if not found:
            return refusal_in(format, Failure("not_found", "There is no such model."))
        return json_response(found)

    async def count_tokens(self, format: FormatName, request: Request) -> Response:
        """The server's own count if it can give one, and otherwise our estimate."""
        try:
            original = original_of(format, await json_body(request), request, self._settings().proxy)
            FORMATS[format].admit(original)
            grant = grant_of(request)
            grant.require_request(original)
            target = self._target(original, request)
            try:
                if target.api == format and grant.may_ask_directly(format):
                    await name_as_the_server_does(original, self._aliases)
                    counted = await self._fetch(target, partial(_as_asked, request, original), grant)
                    return Response(counted, media_type="application/json")
            except TurnwardError as error:
                if error.failure.status not in (404, 405, 501):
                    raise
            return json_response({"input_tokens": estimate_prompt(ModelRequest(original=original))})
        except TurnwardError as error:
            return refusal_in(format, error.failure)

    async def stored_response(self, request: Request) -> Response:
        body = await json_body(request) or b"{}"
        original = original_of("responses", body, request, self._settings().proxy)
        target = self._target(original, request)
        if target.api != "responses":
            raise untranslatable(f"a request to /responses/{request.path_params['rest'][:80]}")
        if ".." in request.path_params["rest"].split("/"):
            raise TurnwardError("not_found", "There is no such route.")
        await name_as_the_server_does(original, self._aliases)
        asked = _as_asked(request, original, target)
        given, slash, rest = request.path_params["rest"].partition("/")
        asked.path = f"/responses/{await self._aliases.real(given)}{slash}{rest}"
        return self.passed_through(target, asked)

    def passed_through(self, target: Target, request: HttpRequest) -> Response:
        async def write(client: Responder) -> None:
            try:
                async with self._upstream.call(target, request) as body:
                    content_type = body.headers.get("content-type", "application/json")
                    client.headers = passed_on(body.headers) | {"content-type": content_type}
                    async for chunk in body.chunks:
                        await client.stream(chunk, status=body.status)
                await client.stream(b"", last=True, status=body.status)
            except TurnwardError as error:
                if not client.begun:  # Otherwise the connection closes with the body unfinished.
                    await client.whole(refusal_in(target.api, error.failure))

        return Deferred(write)

    def _target(self, original: Original, request: Request) -> Target:
        settings = self._settings()
        model = (field_of(original, "model", str) or settings.model or "any").partition("+verify")[0]
        return Routing(settings, original, grant_of(request), settings.model).generator(model)[0]

    async def _all_models(self, client: Original, grant: Grant) -> list[Opaque]:
        settings = self._settings()
        named: list[Opaque] = [{"id": name} for name in settings.routes]
        try:
            top_level = replace(settings, routes={}, fallbacks=(), verifier=VerifierSettings())
            target = Routing(top_level, client).generator("any")[0]
            listing = codec.decode(await self._fetch(target, _for_models, grant), _Listing)
            return named + [model for model in listing.data if model.get("id") not in settings.routes]
        except TurnwardError:
            if named:  # They work without the top-level server.
                return named
            raise

    async def _fetch(
        self, target: Target, request_to: Callable[[Target], HttpRequest], grant: Grant
    ) -> bytes:
        """A server that refuses our key in one header is tried with the other, as for a completion."""
        try:
            return await self._fetch_once(target, request_to(target), grant)
        except TurnwardError as error:
            if not (error.code == "upstream_unauthorized" and target.api == "messages" and target.api_key):
                raise
            denial = error.failure
        target = replace(target, quirks=frozenset({"bearer_key"}))
        try:
            return await self._fetch_once(target, request_to(target), grant)
        except TurnwardError as error:
            raise TurnwardError.of(more_telling(denial, error.failure)) from None

    async def _fetch_once(self, target: Target, request: HttpRequest, grant: Grant) -> bytes:
        with trio.move_on_after(LISTING_SECONDS):
            async with self._upstream.call(target, request, grant.tenant) as body:
                return await read_body(body.chunks, MAX_BODY_BYTES)
        raise TurnwardError("timeout", f"The server did not answer within {LISTING_SECONDS} s.")


def _for_models(target: Target) -> HttpRequest:
    return HttpRequest("GET", "/models", headers_for(ModelRequest(), target))


def _as_asked(request: Request, original: Original, target: Target) -> HttpRequest:
    fields: Opaque = without(FORMATS[original.format].restored(original, target), "turnward")
    if "model" in fields:
        fields["model"] = target.model
    headers = {"content-type": "application/json"} | headers_for(ModelRequest(original=original), target)
    known = FORMATS[original.format].path
    path = known + request.url.path.partition(known)[2]
    content = Payload.of(msgspec.json.encode(fields) if fields else b"")
    return HttpRequest(request.method, path, headers, content, original.query)


def _model(known: Opaque) -> Opaque:
    defaults = {
        "object": "model",
        "type": "model",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "turnward",
    }
    return defaults | {"id": None, "display_name": known.get("id")} | known


def proxy_paths(proxy: Proxy, side: SideRoutes, root: str = "/v1") -> list[routing.Route]:
    def post(path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> routing.Route:
        return routing.Route(f"{root}{path}", endpoint, methods=["POST"])

    return [
        *(post(known.path, partial(proxy.complete, name)) for name, known in FORMATS.items()),
        post("/messages/count_tokens", partial(side.count_tokens, "messages")),
        post("/responses/input_tokens", partial(side.count_tokens, "responses")),
        routing.Route(
            f"{root}/responses/{{rest:path}}",
            operators(side.stored_response),
            methods=["GET", "POST", "DELETE"],
        ),
        routing.Route(f"{root}/models", side.models),
        routing.Route(f"{root}/models/{{name:path}}", side.models),
    ]
