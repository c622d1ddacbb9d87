"""The test double. It enters where the network would, so everything above it really runs."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import chain, repeat

import h11
import httpx
import msgspec
import trio

from turnward.actors.kernel.tasks import background
from turnward.actors.upstream.script import Reply, Request, grades

Script = str | Reply | Callable[[Request], str | Reply]
_MODELS = '{"object":"list","data":[{"id":"scripted","object":"model","created":0,"owned_by":"test"}]}'


class ScriptedUpstream(httpx.AsyncBaseTransport):
    """A model server that follows a script, in whichever of the three formats it is asked.

    The generator's requests get `replies` in order, and the last one from then on. The verifier scores
    each candidate with `judge`, from 0 to 1, unless `verifier` scripts its replies too.
    """

    def __init__(
        self,
        *replies: Script,
        judge: Callable[[str], float] = lambda text: 0.9,
        verifier: Script | None = None,
    ) -> None:
        self.requests: list[Request] = []
        self._replies: Iterator[Script] = chain(replies, repeat(replies[-1] if replies else "ok"))
        self._verifier = verifier or (lambda request: grades(request, judge))
        self._waiters = trio.lowlevel.ParkingLot()

    @property
    def open(self) -> int:
        """How many replies are still being sent."""
        return len([request for request in self.requests if not request.closed])

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, which is tried whenever a request arrives, gets a chunk or closes."""
        while not condition():
            await self._waiters.park()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Answer one request. httpx calls this."""
        await trio.lowlevel.checkpoint()
        body = self._answer(request.url.path, await request.aread(), dict(request.headers))
        return httpx.Response(body.reply.status, headers=body.headers, stream=body)

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Listen on a free loopback port, and yield the base URL."""
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with background() as nursery:
            await nursery.start(trio.serve_listeners, self._connection, listeners)
            yield f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/v1"

    def _answer(self, path: str, content: bytes, headers: Mapping[str, str]) -> "_Body":
        if not content or path.endswith(("/count_tokens", "/input_tokens")):
            text = '{"input_tokens":10}' if content else _MODELS
            fixed = Reply(raw=[text.encode()], headers={"content-type": "application/json"})
            return _Body(Request({}, headers), fixed, self._waiters)
        request = Request(msgspec.json.decode(content), headers, path=path)
        self.requests.append(request)
        self._waiters.unpark_all()
        script = self._verifier if request.purpose == "verifier" else next(self._replies)
        reply = script(request) if callable(script) else script
        return _Body(request, Reply(reply) if isinstance(reply, str) else reply, self._waiters)

    async def _connection(self, stream: trio.SocketStream) -> None:
        http = h11.Connection(h11.SERVER)
        headers = {}
        content = b""
        path = ""
        with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while not isinstance(event := http.next_event(), h11.ConnectionClosed):
                if isinstance(event, h11.Request):
                    headers = {name.decode(): value.decode() for name, value in event.headers}
                    content = b""
                    path = event.target.decode().partition("?")[0]
                elif isinstance(event, h11.Data):
                    content += event.data
                elif not isinstance(event, h11.EndOfMessage):
                    http.receive_data(await stream.receive_some())
                elif await _send(self._answer(path, content, headers), http, stream):
                    http.start_next_cycle()
                else:
                    return


class _Body(httpx.AsyncByteStream):
    def __init__(self, request: Request, reply: Reply, waiters: trio.lowlevel.ParkingLot) -> None:
        self.reply = reply
        kind = "text/event-stream" if reply.status == 200 else "application/json"
        self.headers = {"content-type": kind, **reply.headers}
        self.request = request
        self._waiters = waiters

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        for chunk in self.reply.chunks(self.request):
            await trio.sleep(self.reply.delay)
            self.request.chunks_sent += 1
            self._waiters.unpark_all()
            yield chunk
        if self.reply.hang:
            await trio.sleep_forever()
        self.request.finished = True

    async def aclose(self) -> None:
        self.request.closed = True
        self._waiters.unpark_all()


async def _send(body: _Body, http: h11.Connection, stream: trio.SocketStream) -> bool:
    """True if the reply went out whole, and the connection can be used again."""

    async def until_gone() -> None:
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
        nursery.cancel_scope.cancel()

    chunks = body.__aiter__()
    try:
        async with background() as nursery:
            nursery.start_soon(until_gone)
            head = h11.Response(status_code=body.reply.status, headers=list(body.headers.items()))
            await stream.send_all(http.send(head))
            async for chunk in chunks:
                await stream.send_all(http.send(h11.Data(chunk)))
        if body.request.finished:
            await stream.send_all(http.send(h11.EndOfMessage()))
        return http.our_state is h11.DONE
    finally:
        await chunks.aclose()
        await body.aclose()
