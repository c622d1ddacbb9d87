"""A run's requests that are no turn, such as for embeddings or a compaction. They count, and stop with it."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnward.actors.turn.budget import Bill
from turnward.actors.turn.meter import Meter
from turnward.actors.upstream.bodies import Body, HttpRequest
from turnward.actors.upstream.client import Upstream
from turnward.protocol.results import Spend
from turnward.protocol.settings import Target
from turnward.runtime.flows.live_run import LiveRun

TAIL_BYTES = 8_192
"""A response has its `usage` at its end, and may be far too long to keep."""
_FREE = ("/count_tokens", "/input_tokens", "/cancel", "/moderations", "/tokenize")


class SideRequests:
    """It stands in for the upstream, for a run's proxy."""

    def __init__(self, upstream: Upstream, run: LiveRun) -> None:
        self._upstream = upstream
        self._run = run

    @asynccontextmanager
    async def call(
        self, target: Target, request: HttpRequest, tenant: str | None = None
    ) -> AsyncIterator[Body]:
        is_paid = request.method == "POST" and target.model and not request.path.endswith(_FREE)
        send = self._paid_call if is_paid else self._upstream.call
        self._run.require_running()
        with trio.CancelScope() as scope, self._run.work.linked(scope):
            async with send(target, request) as body:
                yield body
        if scope.cancelled_caught:
            self._run.require_running()

    @asynccontextmanager
    async def _paid_call(self, target: Target, request: HttpRequest) -> AsyncIterator[Body]:
        meter = Meter()
        meter.budgets.append(self._run.budget)
        tariff = self._upstream.tariff(target)
        estimate = Spend(1, request.content.size // 4, estimated=True)
        prompt = tariff.expected_prompt(estimate.input_tokens)
        claim = meter.admit(tariff.rate(target, prompt).for_request(prompt.input_tokens, 0))
        bill = Bill("generator", target.model, Spend(1))
        try:
            async with self._upstream.call(target, request) as body:
                chunks = _KeepingTheTail(body.chunks)
                try:
                    yield body._replace(chunks=chunks)
                finally:
                    bill = tariff.bill("generator", target, _spend_in(chunks.tail) or estimate)
        finally:
            meter.settle(bill, claim)


class _KeepingTheTail:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self.tail = b""
        self._chunks = chunks

    def __aiter__(self) -> "_KeepingTheTail":
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        self.tail = (self.tail + chunk)[-TAIL_BYTES:]
        return chunk


def _spend_in(tail: bytes) -> Spend | None:
    _, found, usage = tail.rpartition(b'"usage"')

    def count(names: bytes) -> int:
        number = re.search(rb'"(?:%b)_tokens"\s*:\s*(\d{1,12})' % names, usage)
        return int(number[1]) if number else 0

    spend = Spend(1, count(b"prompt|input"), count(b"completion|output"), count(b"cached"))
    return spend if found and spend.input_tokens else None
