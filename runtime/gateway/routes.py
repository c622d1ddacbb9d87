"""The HTTP routes."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from turnward.runtime.engine import Engine
from turnward.runtime.gateway.access import Access


def build_app(engine: Engine, access: Access) -> Starlette:
    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    return Starlette(routes=[Route("/api/health", health)])
