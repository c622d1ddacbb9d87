"""The proxy's URLs."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from turnward.protocol.formats import FORMATS
from turnward.runtime.doors.proxy.endpoints import Proxy
from turnward.runtime.doors.proxy.side_routes import SideRoutes
from turnward.runtime.doors.web import operators


def proxy_paths(proxy: Proxy, side: SideRoutes, prefix: str = "") -> list[routing.Route]:
    def post(path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> routing.Route:
        return routing.Route(f"{prefix}/v1{path}", endpoint, methods=["POST"])

    return [
        *(post(known.path, partial(proxy.complete, name)) for name, known in FORMATS.items()),
        post("/messages/count_tokens", partial(side.count_tokens, "messages")),
        post("/responses/input_tokens", partial(side.count_tokens, "responses")),
        routing.Route(
            f"{prefix}/v1/responses/{{rest:path}}",
            operators(side.stored_response),
            methods=["GET", "POST", "DELETE"],
        ),
        routing.Route(f"{prefix}/v1/models", side.models),
        routing.Route(f"{prefix}/v1/models/{{name:path}}", side.models),
    ]
