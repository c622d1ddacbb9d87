"""The route of a run's own proxy that leads on to where the command's base URLs led before."""

from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.actors.upstream.bodies import HttpRequest
from turnward.actors.upstream.pool import Payload
from turnward.protocol.codec import drop_none, require_few_values, validated
from turnward.protocol.formats import FORMATS, signatures
from turnward.protocol.formats.responses import compaction
from turnward.protocol.settings import FormatName, ProxySettings, Route, Settings, Target
from turnward.runtime.doors.proxy.completions import Proxy
from turnward.runtime.doors.proxy.intake import original_of
from turnward.runtime.doors.proxy.routes import SideRoutes
from turnward.runtime.runs.destinations import Destinations
from turnward.runtime.runs.ways import OWN_URLS
from turnward.runtime.settings.routing import NoServers, end_to_end, key_in

_CHATGPT = "https://chatgpt.com/backend-api/codex"
"""Where Codex goes when it is signed in with an account, not a key."""


class _NamesAModel(Struct):
    model: str = ""


class Vendors:
    """Passes each request on to the command's own server, with its own key."""

    def __init__(
        self, proxy: Proxy, side: SideRoutes, destinations: Destinations, settings: Settings
    ) -> None:
        self._proxy = proxy
        self._side = side
        self._destinations = destinations
        self._settings = settings

    def route(self, prefix: str) -> routing.Route:
        methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
        return routing.Route(f"{prefix}/{{way}}/{{rest:path}}", self._answer, methods=methods)

    async def _answer(self, request: Request) -> Response:
        key = key_in(request.headers)
        before = self._destinations.onward(request.path_params["way"], key)
        rest = "/" + request.path_params["rest"]
        format = next((name for name, known in FORMATS.items() if rest.endswith(known.path)), None)
        if format is None or request.method != "POST":
            return await self._pass_through(request, *_destination(before, request, rest, None))
        base, rest = _destination(before, request, rest, format)
        root, mark, query = base.partition("?")
        server = {
            "base_url": f"{root}{rest.removesuffix(FORMATS[format].path)}{mark}{query}",
            "api": "client",
            "client_credentials": True,
        }
        route = replace(validated(server, Route, "bad_setting"), prices=self._settings.prices)
        return await self._proxy.complete(format, request, route)

    async def _pass_through(self, request: Request, base: str, path: str) -> Response:
        of_the_body = {name: request.headers.get(name) for name in ("content-type", "content-encoding")}
        headers = end_to_end(request.headers) | drop_none(**of_the_body)
        body = await _less_our_seals(request, path)
        target = Target(base_url=base, model="", headers=headers)
        if model := _model_in(body):
            priced = NoServers(self._settings, priced_model=self._settings.model).generator(model)[0]
            target = replace(target, model=model, prices=priced.prices)
        asked = HttpRequest(request.method, path, headers, Payload.of(body), request.url.query)
        return self._side.passed_through(target, asked)


def _destination(before: str, request: Request, rest: str, format: FormatName | None) -> tuple[str, str]:
    """A base URL, and the path after it."""
    if before == OWN_URLS["OPENAI"] and "chatgpt-account-id" in request.headers:
        return _CHATGPT, rest.removeprefix("/v1")
    if before == OWN_URLS["DEEPSEEK"] and format == "messages":
        return f"{before}/anthropic", rest.removeprefix("/anthropic")
    if rest.startswith(FORMATS["messages"].path) and not urlsplit(before).path:
        return before, f"/v1{rest}"  # opencode takes Anthropic's base URL to have the version in it.
    return before.removesuffix("/v1"), rest


def _model_in(body: bytes) -> str:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return msgspec.json.decode(body, type=_NamesAModel).model[:200]
    return ""


async def _less_our_seals(request: Request, path: str) -> bytes:
    """The body of a request that takes a conversation but starts no turn, such as to count its tokens."""
    body = await request.body()
    format = next((name for name, known in FORMATS.items() if f"{known.path}/" in path), None)
    if not (format and any(mark.encode() in body for mark in (signatures.PREFIX, compaction.PREFIX))):
        return body
    require_few_values(body)
    original = original_of(format, body, request, ProxySettings())
    return msgspec.json.encode(FORMATS[format].restored(original, Target(base_url="", model="")))
