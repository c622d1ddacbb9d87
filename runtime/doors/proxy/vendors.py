"""For `turnward run`: each of a child's base URLs is pointed at us, and leads on to where it led before."""

from collections.abc import Mapping

from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.actors.upstream.bodies import HttpRequest
from turnward.actors.upstream.pool import Payload
from turnward.protocol.codec import drop_none
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS
from turnward.protocol.settings import FormatName, Route, Target
from turnward.runtime.doors.proxy.endpoints import Proxy
from turnward.runtime.doors.proxy.side_routes import SideRoutes
from turnward.runtime.settings.routing import end_to_end

OWN_URLS = {
    "OPENAI_BASE_URL": "https://api.openai.com/v1",
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
    "DEEPSEEK_BASE_URL": "https://api.deepseek.com",
}
_CHATGPT = "https://chatgpt.com/backend-api/codex"
"""Where Codex goes when it is signed in with an account, not a key."""


class Vendors:
    """For `turnward run`: each base URL of a child's points at us, and leads on to where it led before."""

    def __init__(self, before: Mapping[str, str]) -> None:
        """`before` has each variable's URL."""
        self._before = {name.lower(): url.strip().rstrip("/") for name, url in before.items()}
        for name, url in before.items():
            try:
                Route(base_url=url.strip())
            except ValueError as error:
                raise TurnwardError("bad_setting", f"In {name}: {error}") from None

    def path_for(self, variable: str) -> str:
        """Our path for a variable. It ends in /v1 only if its URL did, because some clients go by that."""
        name = variable.lower()
        return f"/{name}/v1" if self._before[name].endswith("/v1") else f"/{name}"

    def path(self, prefix: str, proxy: Proxy, side: SideRoutes) -> routing.Route:
        async def endpoint(request: Request) -> Response:
            rest = "/" + request.path_params["rest"]
            format = next((name for name, known in FORMATS.items() if rest.endswith(known.path)), None)
            if format is None or request.method != "POST":
                base, rest = self._destination(request, rest, None)
                of_the_body = {
                    name: request.headers.get(name) for name in ("content-type", "content-encoding")
                }
                headers = end_to_end(request.headers) | drop_none(**of_the_body)
                content = Payload.of(await request.body())
                asked = HttpRequest(request.method, rest, headers, content, request.url.query)
                return side.passed_through(Target(base_url=base, model="", headers=headers), asked)
            base, rest = self._destination(request, rest.removesuffix(FORMATS[format].path), format)
            root, mark, query = base.partition("?")
            route = Route(base_url=f"{root}{rest}{mark}{query}", api="client", client_credentials=True)
            return await proxy.complete(format, request, route)

        methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
        return routing.Route(f"{prefix}/{{variable}}/{{rest:path}}", endpoint, methods=methods)

    def _destination(self, request: Request, rest: str, format: FormatName | None) -> tuple[str, str]:
        before = self._before.get(request.path_params["variable"])
        if before is None:
            raise TurnwardError("not_found", "There is no such route.")
        if before == OWN_URLS["OPENAI_BASE_URL"] and "chatgpt-account-id" in request.headers:
            return _CHATGPT, rest.removeprefix("/v1")
        if before == OWN_URLS["DEEPSEEK_BASE_URL"] and format == "messages":
            return f"{before}/anthropic", rest.removeprefix("/anthropic")
        return before.removesuffix("/v1"), rest
