"""A run's requests that are no turn, such as for embeddings or a compaction. They count, and stop with it."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec
import trio

from turnward.actors.turn.budget import Bill, Claim
from turnward.actors.upstream.bodies import Body, HttpRequest
from turnward.actors.upstream.client import Upstream
from turnward.protocol.codec import drop_none
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.charges import charges_in
from turnward.protocol.formats.chat import reader as chat
from turnward.protocol.formats.responses import reader as responses
from turnward.protocol.results import Spend
from turnward.protocol.settings import Target
from turnward.runtime.flows.live_run import RunPart

TAIL_BYTES = 8_192
"""A response has its `usage` at its end, and may be far too long to keep."""
_FREE = ("/count_tokens", "/input_tokens", "/cancel", "/moderations", "/tokenize")


class SideRequests:
    """It stands in for the upstream, for a run's proxy."""

    def __init__(self, upstream: Upstream, part: RunPart) -> None:
        self._upstream = upstream
        self._part = part

    @asynccontextmanager
    async def call(
        self, target: Target, request: HttpRequest, tenant: str | None = None
    ) -> AsyncIterator[Body]:
        is_a_post = request.method == "POST"
        if is_a_post and request.path.endswith("/batches") and self._part.run.budget.is_limited:
            raise TurnwardError(
                "unsupported", "A batch is billed later, so a run with a limit cannot send one."
            )
        is_paid = is_a_post and target.model and not request.path.endswith(_FREE)
        send = self._paid_call if is_paid else self._upstream.call
        self._part.require_running()
        with trio.CancelScope() as scope, self._part.work.linked(scope):
            try:
                async with send(target, request) as body:
                    yield body
            except TurnwardError:
                self._part.require_running()  # `over_budget` has the status of a reply, and this has none.
                raise
        if scope.cancelled_caught:
            self._part.require_running()

    @asynccontextmanager
    async def _paid_call(self, target: Target, request: HttpRequest) -> AsyncIterator[Body]:
        tariff = self._upstream.tariff(target)
        prompt = tariff.expected_prompt(request.content.size // 4)
        rate = tariff.rate(target, prompt)
        claim = Claim(self._part.budgets)

        def claim_with(output_tokens: int) -> None:
            claim.raise_to(rate.for_request(prompt.input_tokens, output_tokens))

        claim_with(0)
        response = _Response(claim_with)
        refused = False
        try:
            async with self._upstream.call(target, request) as body:
                response.begin(body)
                yield body._replace(chunks=response)
        except TurnwardError as error:
            refused = error.failure.status is not None
            raise
        finally:
            usage = response.usage()
            spend = _spend_in(usage) or Spend(1)
            if not spend.input_tokens:  # A server that does not count a prompt gives 0.
                spend = Spend(1, prompt.input_tokens, spend.output_tokens or response.events, estimated=True)
            charges = charges_in(usage)._replace(is_final=response.is_whole)
            if request.content.has_gone_out and not refused:
                claim.settle(tariff.bill("generator", target, spend, charges))
            else:
                claim.settle(Bill("generator", target.model, Spend(1)))


class _Response:
    """The chunks of a response in any format. Each event of a stream is taken for a token."""

    def __init__(self, claim: Callable[[int], None]) -> None:
        self.events = 0
        self.is_whole = False
        self._claim = claim
        self._tail = b""

    def begin(self, body: Body) -> None:
        self._chunks = body.chunks
        self._is_a_stream = "event-stream" in body.headers.get("content-type", "")

    def __aiter__(self) -> "_Response":
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks, None)
        if chunk is None:
            self.is_whole = True
            raise StopAsyncIteration
        self._tail = (self._tail + chunk)[-TAIL_BYTES:]
        if self._is_a_stream:
            self.events += chunk.count(b"data:")
            self._claim(self.events)
        return chunk

    def usage(self) -> object:
        _, found, rest = self._tail.decode(errors="replace").rpartition('"usage"')
        try:
            return json.JSONDecoder().raw_decode(rest.lstrip(": \t\r\n"))[0] if found else None
        except (ValueError, RecursionError):
            return None


def _spend_in(usage: object) -> Spend | None:
    """By the names of Chat Completions, or else of Responses. Embeddings tell of no output."""
    if not isinstance(usage, dict):
        return None
    names = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens")
    counts = dict.fromkeys(names, 0) | drop_none(**usage)
    is_of_chat = counts["prompt_tokens"] or counts["completion_tokens"]
    try:
        return chat.spend_in(counts) if is_of_chat else responses.spend_in(counts)
    except msgspec.ValidationError:
        return None
