"""The routes of the proxy."""

import math
from collections.abc import Callable
from functools import partial

import trio
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from turnward.actors.upstream.completions import Upstream
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats import FORMATS
from turnward.protocol.settings import FormatName, Settings
from turnward.runtime.core.engine import Engine
from turnward.runtime.doors.proxy.ending import closing_of
from turnward.runtime.doors.proxy.intake import Intake, take_in
from turnward.runtime.doors.proxy.reply import ProxyReply, StreamedReply
from turnward.runtime.doors.web import Deferred, Responder, json_response
from turnward.runtime.flows.answer import is_verified
from turnward.runtime.flows.live import Caller

KEEP_ALIVE_SECONDS = 2.0


class Proxy:
    def __init__(self, engine: Engine, upstream: Upstream, settings: Callable[[], Settings]) -> None:
        self.replying = 0
        self._engine, self._upstream, self._settings = engine, upstream, settings

    async def models(self, request: Request) -> Response:
        try:
            route = replace(self._settings(), model="any").generator_route()
            return Response(await self._upstream.models(route), media_type="application/json")
        except TurnwardError as error:
            return _refusal("chat", error.failure)

    async def complete(self, format: FormatName, request: Request) -> Response:
        try:
            intake = take_in(format, await request.body(), request.headers)
        except TurnwardError as error:
            return _refusal(format, error.failure)
        return Deferred(partial(self._reply, intake))

    async def _reply(self, intake: Intake, client: Responder) -> None:
        """The gateway cancels this when the client leaves."""
        command, format, settings = intake.command, intake.original.format, self._settings()
        writer = FORMATS[format].writer(intake.original, command.turn, command.model or settings.model or "")
        sink = (StreamedReply if intake.streamed else ProxyReply)(writer, settings.limits)
        self.replying += 1
        try:
            live = self._engine.launch(command, command.session or "", Caller(), sink)
            try:
                await _follow(sink, client, intake.streamed and is_verified(live.settings, command))
            finally:
                await live.stop_and_wait()
            closing = closing_of(live, sink.hit)
            client.headers = closing.reply.headers
            if intake.streamed:
                await client.stream(writer.end(closing), last=True)
            else:
                await client.whole(json_response(writer.whole(closing)))
        except TurnwardError as error:
            if client.begun:
                await client.stream(writer.fail(error.failure), last=True)
            else:
                await client.whole(_refusal(format, error.failure))
        finally:
            self.replying -= 1


async def _follow(sink: ProxyReply, client: Responder, waits: bool) -> None:
    """Nothing is sent before there is something to say, so an early error keeps its status."""
    while True:
        with trio.move_on_after(KEEP_ALIVE_SECONDS if waits or client.begun else math.inf) as quiet:
            data = await sink.take()
        if quiet.cancelled_caught:
            data = sink.writer.keep_alive()
        elif not data:
            return
        client.headers = sink.headers
        await client.stream(data)


def _refusal(format: FormatName, failure: Failure) -> Response:
    if failure.status and failure.status >= 400:
        response = Response(failure.body, failure.status, media_type="application/json")
    else:
        response = json_response(FORMATS[format].error(failure), failure.consequences.status)
    response.headers.update({**dict(failure.headers), "x-content-type-options": "nosniff"})
    if failure.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(failure.retry_after))
    return response
