"""The page's files, the browser client, and logging in."""

from importlib.resources import files
from urllib.parse import parse_qs

from starlette import routing
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.gateway.access import COOKIE, Access
from turnward.runtime.doors.web import operators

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

    def __init__(self, access: Access) -> None:
        folder = files("turnward.runtime.doors.gateway") / "page"
        self._access = access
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
        response.set_cookie(COOKIE, self._access.cookie, httponly=True, samesite="strict", secure=secure)
        return response

    async def logout(self, request: Request) -> Response:
        response = RedirectResponse("/", 303)
        response.delete_cookie(COOKIE)
        return response

    def _file(self, name: str) -> Response:
        if name not in self._files:
            raise TurnwardError("not_found", "There is no such file.")
        return Response(self._files[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])
