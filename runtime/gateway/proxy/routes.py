"""`/v1/chat/completions` and `/v1/models`."""

import math
from contextlib import suppress

import msgspec
import trio
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from turnward.protocol import codec
from turnward.protocol.chat import Opaque
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Ended
from turnward.runtime.api import TurnHandle
from turnward.runtime.chat import is_verified
from turnward.runtime.engine import Engine
from turnward.runtime.gateway.proxy.answer import Answer
from turnward.runtime.gateway.proxy.request import Asked, parse
from turnward.runtime.gateway.responses import Deferred, Responder, error_body, json_response
from turnward.runtime.job import Extras, Job
from turnward.runtime.owner import owned

KEEP_ALIVE_SECONDS = 2.0
_STATUSES = {
    "bad_message": 400,
    "busy": 503,
    "shutdown": 503,
    "no_model": 503,
    "timeout": 504,
    "deadline": 504,
    "internal": 500,
    "actor_crashed": 500,
    "actor_stopped": 500,
    "cancelled": 499,  # Not one that clients retry: someone meant this turn to stop.
}


class Proxy:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def models(self, request: Request) -> Response:
        try:
            route = replace(self._engine.settings, model="any").generator_route()
            return Response(await self._engine.upstream.models(route), media_type="application/json")
        except TurnwardError as error:
            return _error_response(error.failure, 502)

    async def completions(self, request: Request) -> Response:
        asked = parse(await request.body(), request.headers.get("x-turnward-session"))
        return Deferred(lambda reply: self._serve(asked, reply))

    async def _serve(self, asked: Asked, reply: Responder) -> None:
        """The door cancels this when the client leaves, and leaving `owned` stops the turn."""
        extras = Extras(relay=asked.relay, foreign_agent=True)
        try:
            job = self._engine.launch(asked.command, asked.command.session or "", extras)
        except TurnwardError as error:
            return await reply.whole(_error_response(error.failure, 400))
        answer = Answer(asked, job.settings.model or "")
        try:
            async with owned(job) as turn:
                waits = asked.relay.streamed and is_verified(job.settings, asked.command)
                ended = await _follow(turn, answer, reply, waits)
            _raise_failure(job, ended)
        except TurnwardError as error:
            if not reply.begun:
                return await reply.whole(_error_response(error.failure, 502))
            return await reply.stream(_events([_error_in_stream(error.failure)]), last=True)
        if asked.relay.streamed:
            await reply.stream(_events(answer.last_chunks(ended)) + b"data: [DONE]\n\n", last=True)
        else:
            await reply.whole(json_response(answer.whole(ended)))


async def _follow(turn: TurnHandle, answer: Answer, reply: Responder, waits: bool) -> Ended:
    """Nothing is sent before there is something to say, so an early error keeps its status."""
    sent_at = trio.current_time()
    while not turn.ended:
        data = b": keep-alive\n\n"
        with trio.move_on_at(sent_at + KEEP_ALIVE_SECONDS if waits or answer.flowing else math.inf):
            data = _events(answer.take(await anext(turn)))
        if data:
            await reply.stream(data)
            sent_at = trio.current_time()
    return turn.ended


def _raise_failure(job: Job, ended: Ended) -> None:
    """A hit or a budget only shortens the reply. Any other stop is an error."""
    if ended.outcome not in ("completed", "guarded", "over_budget"):
        assert job.turn.stopped
        raise TurnwardError.of(job.turn.stopped.error or Failure("cancelled", "The turn was stopped."))


def _events(chunks: list[Opaque]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


def _error_in_stream(failure: Failure) -> Opaque:
    with suppress(TurnwardError):
        if (theirs := codec.decode(failure.body or "", Opaque)).get("error"):
            return {"error": theirs["error"]}
    return error_body(failure.code, failure.message)


def _error_response(failure: Failure, otherwise: int) -> Response:
    if failure.status and failure.status >= 400:
        response = Response(failure.body, failure.status, media_type="application/json")
    else:
        response = json_response(_error_in_stream(failure), _STATUSES.get(failure.code, otherwise))
    if failure.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(failure.retry_after))
    response.headers["x-content-type-options"] = "nosniff"
    return response
