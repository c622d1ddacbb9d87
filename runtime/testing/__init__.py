"""The scripted model server. It enters where the network would, so everything above it really runs."""

import math
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import get_args

import h11
import httpx
import msgspec
import trio
from msgspec import Raw

from turnward.actors.kernel.tasks import background
from turnward.protocol.conversation import Original
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.chat.history import messages_of
from turnward.protocol.message import Message, Opaque
from turnward.protocol.settings import FormatName
from turnward.runtime.testing.streams import STREAMS, Passage, ScriptedLines
from turnward.runtime.testing.strict import Rules, Vendor


@dataclass(eq=False)
class Request:
    """A request that the scripted server got, and how far its reply has come."""

    body: Opaque
    headers: Mapping[str, str]
    chunks_sent: int = 0
    closed: bool = False
    finished: bool = False
    """The whole reply was sent. If it is `closed` without this, the client hung up."""
    path: str = "/v1/chat/completions"
    signature: str = "signed"
    """What the thinking of its reply is signed with."""
    vendor: Vendor | None = None
    """The vendor whose own rules the server enforces, if `strict` names one."""
    number: int = 0
    """How many requests came before it."""

    @property
    def api(self) -> FormatName:
        """The format that it came in."""
        return next((name for name, known in FORMATS.items() if self.path.endswith(known.path)), "chat")

    @property
    def messages(self) -> list[Message]:
        """The conversation, in whichever format it came."""
        fields = {name: Raw(msgspec.json.encode(value)) for name, value in self.body.items()}
        return messages_of(FORMATS[self.api].entries(Original(self.api, fields, {}), slice(None)))

    @property
    def purpose(self) -> str | None:
        """`generator` or `verifier`."""
        return self.headers.get("x-turnward-purpose")

    @property
    def prompt(self) -> str:
        """The last user message."""
        return next((message.text for message in reversed(self.messages) if message.role == "user"), "")

    @property
    def candidates(self) -> list[str]:
        """In a verifier's request, the texts to be judged, in slot order."""
        fenced = re.findall(
            r"==== [^\n]* \[(\d+)\] ====\n(.*?)\n==== end \[\1\] ====", self.prompt, re.DOTALL
        )
        if fenced:
            return [text for _, text in fenced]
        return re.findall(r"(?:Proposed answer|Steps so far): (.*)", self.prompt)


@dataclass(kw_only=True)
class Reply:
    """What the scripted server answers to one request, and how."""

    text: str = field(default="", kw_only=False)
    reasoning: str = ""
    tool_calls: Sequence[tuple[str, Opaque | str]] = ()
    """Each a name and its arguments."""
    forever: str = ""
    """Repeated after the rest, until the client hangs up."""
    hang: bool = False
    """Go silent instead of finishing."""
    finish_reason: str | None = "stop"
    delay: float = 0
    """Seconds before each chunk."""
    chunk: int = 4
    status: int = 200
    """With any other than 200, `text` is the body."""
    headers: Mapping[str, str] = field(default_factory=dict)
    tokens: Sequence[Opaque] = ()
    """Entries of `logprobs.content`, sent if the request asks for logprobs."""
    raw: Sequence[bytes] | None = None
    """The bytes of the stream, in place of all that would be made from the above."""

    def chunks(self, request: Request) -> Iterator[bytes]:
        """The bytes of the response's body, in the request's format."""
        if self.raw is not None:
            yield from self.raw
        elif self.status != 200:
            yield self.text.encode()
        else:
            yield from STREAMS[request.api](self._lines(request))

    def _lines(self, request: Request) -> ScriptedLines:
        history = request.body.get(FORMATS[request.api].history, ())
        passages = [Passage("reasoning", self._split(self.reasoning))] if self.reasoning else []
        text = self._split(self.text)
        endless = (part for _ in repeat(None) for part in self._split(self.forever))
        if self.forever and not self.tool_calls:
            text = chain(text, endless)
        if self.text or (self.forever and not self.tool_calls):
            passages.append(Passage("answer", text))
        for index, (name, arguments) in enumerate(self.tool_calls):
            pieces = self._split(arguments if isinstance(arguments, str) else _json(arguments))
            passages.append(Passage("tool", pieces, _call_id(request, len(history), index), name))
        if self.forever and self.tool_calls:
            passages.append(Passage("answer", endless))
        finish = "tool_calls" if self.tool_calls and self.finish_reason == "stop" else self.finish_reason
        wants_logprobs = request.body.get("logprobs") or request.body.get("top_logprobs")
        return ScriptedLines(
            passages,
            finish=None if self.hang else finish,
            logprobs=self.tokens if wants_logprobs else (),
            name=_reply_name(request),
            signature=request.signature,
            signs_calls=request.vendor == "gemini",
        )

    def _split(self, text: str) -> Iterator[str]:
        return (text[at : at + self.chunk] for at in range(0, len(text), self.chunk))


def _reply_name(request: Request) -> str:
    """No two are alike, since Claude Code takes replies that have one id for one reply."""
    if request.signature == "signed" and request.number:
        return f"scripted-{request.number}"
    return request.signature.replace("signed", "scripted")


def _call_id(request: Request, step: int, index: int) -> str:
    if request.vendor == "mistral":
        return f"{step:06}{index:03}"
    return "" if request.vendor == "gemini" else f"call_{step}_{index}"


def grades(request: Request, judge: Callable[[str], float]) -> Reply:
    """A verifier's reply, on the default scale or yes/no, that scores each candidate as `judge` does."""
    scores = [judge(candidate) for candidate in request.candidates]
    if request.prompt.endswith("Reply Yes or No."):
        token = _token({"Yes": scores[0], "No": 1 - scores[0]})
        return Reply(token["token"], tokens=[token])
    if request.prompt.endswith('"}'):
        best = max(scores)
        return Reply(
            _json({"index": scores.index(best) + 1, "confidence": best, "reason": "It scored highest."})
        )
    reasons = []
    marks = []
    for slot, score in enumerate(scores, 1):
        label = f"Reason {slot}" if len(scores) > 1 else "Reason"
        tag = f"score_{slot}" if len(scores) > 1 else "score"
        low = min(int(score * 19), 18)  # The two letters beside the score share its probability.
        letters = {chr(65 + low): low + 1 - score * 19, chr(66 + low): score * 19 - low}
        reasons.append(_token({f"{label}: It earns {score:.2f}.\n": 1}))
        marks += [_token({f"<{tag}>": 1}), _token(letters), _token({f"</{tag}>": 1})]
    tokens = reasons + marks
    return Reply("".join(token["token"] for token in tokens), tokens=tokens, chunk=64)


def _token(chances: Mapping[str, float]) -> Opaque:
    ranked = sorted(chances.items(), key=lambda chance: -chance[1])
    top = [{"token": text, "logprob": math.log(chance)} for text, chance in ranked if chance > 0]
    return {**top[0], "top_logprobs": top}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


Script = str | Reply | Callable[[Request], str | Reply]
_MODELS = '{"object":"list","data":[{"id":"scripted","object":"model","created":0,"owned_by":"test"}]}'


class ScriptedUpstream(httpx.AsyncBaseTransport):
    """A model server that follows a script, in whichever of the three formats it is asked.

    The generator's requests get `replies` in order, and the last one from then on. The verifier scores
    each candidate with `judge`, from 0 to 1, unless `verifier` scripts its replies too.

    With `strict`, it answers 400 to a request that a real server of that format would refuse, and notes why
    in `refusals`. Such a request takes no reply from the script. `"gemini"` and `"mistral"` add the rules
    that only those vendors have.
    """

    def __init__(
        self,
        *replies: Script,
        judge: Callable[[str], float] = lambda text: 0.9,
        verifier: Script | None = None,
        strict: bool | Vendor = False,
    ) -> None:
        if strict not in (True, False, *get_args(Vendor)):
            raise ValueError(f"`strict` is True, False, 'gemini' or 'mistral', not {strict!r}.")
        self.requests: list[Request] = []
        self.refusals: list[str] = []
        vendor = None if isinstance(strict, bool) else strict
        self._rules = Rules(vendor) if strict else None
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
        reply = self._strictly(request, self._rules) if self._rules else self._scripted(request)
        return _Body(request, reply, self._waiters)

    def _scripted(self, request: Request) -> Reply:
        request.number = len(self.requests)
        self.requests.append(request)
        self._waiters.unpark_all()
        script = self._verifier if request.purpose == "verifier" else next(self._replies)
        reply = script(request) if callable(script) else script
        return Reply(reply) if isinstance(reply, str) else reply

    def _strictly(self, request: Request, rules: Rules) -> Reply:
        if why := rules.refusal(request.api, request.body, request.headers):
            self.refusals.append(why)
            error = {"type": "invalid_request_error", "message": why}
            return Reply(_json({"type": "error", "error": error}), status=400)
        request.vendor = rules.vendor
        request.signature = rules.signer.sign(request.api, request.body)
        reply = self._scripted(request)
        rules.signer.note_reply(request.signature, reply.reasoning, reply.raw)
        return reply

    async def _connection(self, stream: trio.SocketStream) -> None:
        http = h11.Connection(h11.SERVER)
        headers = {}
        content = bytearray()
        path = ""
        with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while not isinstance(event := http.next_event(), h11.ConnectionClosed):
                if isinstance(event, h11.Request):
                    headers = {name.decode(): value.decode() for name, value in event.headers}
                    content.clear()
                    path = event.target.decode().partition("?")[0]
                elif isinstance(event, h11.Data):
                    content += event.data
                elif not isinstance(event, h11.EndOfMessage):
                    http.receive_data(await stream.receive_some())
                elif await _send(self._answer(path, bytes(content), headers), http, stream):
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
