"""Runs a proxied request as a turn, and writes its reply in the client's own format, however it ends."""

import math
from functools import partial

import trio
from starlette.requests import Request
from starlette.responses import Response

from turnward.actors.kernel.turn import failure_from
from turnward.protocol.codec import patched
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS
from turnward.protocol.settings import FormatName, Route
from turnward.runtime.core.services import Turns
from turnward.runtime.doors.proxy.endings import Endings
from turnward.runtime.doors.proxy.intake import Intake, name_as_the_server_does, original_of, take_in
from turnward.runtime.doors.proxy.sinks import HeldReply, ProxyReply, StreamedReply
from turnward.runtime.doors.web import Deferred, Responder, grant_of, json_body, json_response, refusal_in
from turnward.runtime.flows.answer import is_verified
from turnward.runtime.flows.live import Caller
from turnward.runtime.flows.live_run import RunPart
from turnward.runtime.settings.overrides import section_patch
from turnward.runtime.state.aliases import Aliases

KEEP_ALIVE_SECONDS = 2.0


class Proxy:
    """Runs each request for a completion as a turn."""

    def __init__(self, turns: Turns, aliases: Aliases, run_part: RunPart | None = None) -> None:
        """With a part of a run, all its turns are that part's."""
        self._run_part = run_part
        self._aliases = aliases
        self.replying = 0
        self._turns = turns
        self._settings = turns.settings
        self._endings = Endings(turns.settings().limits.sessions)

    async def complete(self, format: FormatName, request: Request, route: Route | None = None) -> Response:
        """Answer one request. `route` stands in for the top-level server."""
        proxy = self._settings().proxy
        grant = grant_of(request)
        try:
            self._turns.require_room()
            intake = take_in(original_of(format, await json_body(request), request, proxy), proxy, grant)
            await name_as_the_server_does(intake.original, self._aliases)
        except TurnwardError as error:
            return refusal_in(format, error.failure)
        if self._run_part:
            intake.session = self._run_part.session_for(intake.session)
        caller = Caller(grant=grant, route=route, run_part=self._run_part)
        return Deferred(partial(self._reply, intake, caller))

    async def _reply(self, intake: Intake, caller: Caller, client: Responder) -> None:
        """Run the turn and write its reply. The gateway cancels this when the client leaves."""
        command = intake.command
        format = intake.original.format
        settings = self._settings()
        self.replying += 1
        try:
            model = command.model or settings.model or ""
            writer = FORMATS[format].writer(intake.original, command.turn, model)
            sink = _kind_of_sink(intake)(writer, settings.limits, intake)
            live = self._turns.launch(command, intake.session, caller, sink)
            guard = patched(live.settings.guard, section_patch(command.guard))
            sink.may_be_retried = guard.action == "retry" or bool(guard.reasoning_chars)
            try:
                await _follow(sink, client, intake.streamed and is_verified(live.settings, command))
            finally:
                await live.stop_and_wait()
            if self._run_part and live.reply and live.reply.finish:
                self._run_part.note_reply(live.key, live.reply)
            closing = self._endings.closing(intake, live, sink.hit)
            client.headers = closing.reply.headers
            if intake.streamed:
                end = writer.end(closing)
                if writer.renamed and not caller.grant.tenant:  # Before the client can ask for it.
                    await self._aliases.note(*writer.renamed)
                await client.stream(end, last=True)
            else:
                await client.whole(json_response(writer.whole(closing)))
        except (trio.BrokenResourceError, trio.TooSlowError):  # The client has gone, or does not read.
            raise
        except Exception as raised:
            failure = failure_from(raised)
            if client.begun:
                await client.stream(writer.fail(failure), last=True)
            else:
                await client.whole(refusal_in(format, failure))
        finally:
            self.replying -= 1


def _kind_of_sink(intake: Intake) -> type[ProxyReply]:
    if not intake.streamed:
        return ProxyReply
    return HeldReply if intake.is_for_a_summary else StreamedReply


async def _follow(sink: ProxyReply, client: Responder, waits: bool) -> None:
    """Nothing is sent before there is something to say, so an early error keeps its status."""
    while True:
        keeps_alive = waits or client.begun or sink.working
        with trio.move_on_after(KEEP_ALIVE_SECONDS if keeps_alive else math.inf) as quiet:
            data = await sink.take()
        if quiet.cancelled_caught:
            data = sink.unsent() + sink.writer.keep_alive()
        elif sink.ended and not data:
            return
        if data:
            client.headers = sink.headers
            await client.stream(data)
