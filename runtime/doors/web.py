"""Responses that the routes share."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnward.protocol.errors import Failure
from turnward.protocol.formats.failures import openai_error

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS, "application/json")


def error_response(failure: Failure) -> Response:
    return json_response(openai_error(failure), failure.consequences.status)


class Responder:
    """One response, which can wait until its first event to choose between a stream and a whole."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.begun = False
        self.headers: Mapping[str, str] = {}
        self._scope, self._receive, self._send = scope, receive, send

    async def whole(self, response: Response) -> None:
        response.headers.update(self.headers)
        await response(self._scope, self._receive, self._send)

    async def stream(self, data: bytes, *, last: bool = False) -> None:
        if not self.begun:
            self.begun = True
            headers = {
                **self.headers,
                **_HEADERS,
                "content-type": "text/event-stream",
                "x-accel-buffering": "no",
            }
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class Deferred(Response):
    """Starlette streams from a generator, which cannot safely hold a turn open. This runs a function."""

    def __init__(self, write: Callable[[Responder], Awaitable[None]]) -> None:
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write(Responder(scope, receive, send))
