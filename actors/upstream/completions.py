"""Streamed completions, with retries and fallbacks."""

import logging
import math
import random
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count

import trio
from cachetools import LRUCache
from msgspec.structs import replace

from turnward.actors.upstream.attempt import Attempt, Order
from turnward.actors.upstream.bodies import Body, HttpRequest, open_body
from turnward.actors.upstream.breaker import Breaker, is_servers_fault
from turnward.actors.upstream.contexts import Contexts
from turnward.actors.upstream.pacer import Pacer
from turnward.actors.upstream.pool import Pool, Transport
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats import body_for
from turnward.protocol.formats.failures import MAX_RETRY_AFTER, without_key
from turnward.protocol.formats.lessons import lessons_from
from turnward.protocol.settings import Limits, Target

log = logging.getLogger("turnward")

MAX_SERVERS = 256
DOWN_SECONDS = 5.0
"""How long a server that failed is skipped, if there is another to ask. Then one request tries it."""


@dataclass
class Server:
    """What has been learnt of one model on one server."""

    name: str
    breaker: Breaker = field(default_factory=Breaker)
    lessons: frozenset[str] = frozenset()
    down_until: float = -math.inf
    failure: Failure | None = None
    """Of its latest request."""


class Upstream:
    def __init__(self, nursery: trio.Nursery, limits: Limits, transport: Transport | None = None) -> None:
        self.servers: LRUCache[tuple[str, ...], Server] = LRUCache(MAX_SERVERS)
        self._pool = Pool(nursery, transport)
        self.pacer = Pacer(nursery)
        self._slots = trio.Semaphore(limits.requests)
        self.contexts = Contexts(self._pool, self.pacer)

    async def complete(self, route: list[Target], order: Order) -> None:
        """Each of the route's servers in turn, and then all again, for as long as nothing has gone out."""
        for retried in count():
            failure = await self._ask_each(route, order)
            if not failure:
                return
            wait = failure.retry_after
            if wait is None:
                wait = min(0.5 * 2**retried, 8) * random.uniform(0.75, 1)
            in_time = wait <= MAX_RETRY_AFTER and trio.current_time() + wait < order.deadline
            if failure.consequences.retry != "automatic" or retried >= order.deadlines.retries or not in_time:
                raise TurnwardError.of(failure)
            await trio.sleep(wait)

    @asynccontextmanager
    async def call(self, target: Target, request: HttpRequest) -> AsyncIterator[Body]:
        """A request that is no completion, such as for the list of models."""
        try:
            async with self._slots, open_body(self._pool, target, request) as body:
                yield body
        except TurnwardError as error:
            raise TurnwardError.of(_as_told(error, target)) from None

    async def _ask_each(self, route: list[Target], order: Order) -> Failure | None:
        """The last failure, if every server failed and another try could mend it."""
        failure, now = None, trio.current_time()
        for target in [target for target in route if self._server(target).down_until <= now] or route:
            server = self._server(target)
            if server.failure:
                server.down_until = trio.current_time() + DOWN_SECONDS  # The others skip it meanwhile.
            try:
                await self._ask(
                    target, server, order, server.breaker if order.purpose == "verifier" else None
                )
            except TurnwardError as error:
                if failure and error.code == "unsupported":  # It could not stand in for this request.
                    continue
                failure = _as_told(error, target)
                if is_servers_fault(error):
                    wait = min(max(failure.retry_after or 0, DOWN_SECONDS), MAX_RETRY_AFTER)
                    server.failure, server.down_until = failure.brief(), trio.current_time() + wait
                if order.published or not is_servers_fault(error):
                    raise TurnwardError.of(failure) from None
                if len(route) > 1:
                    log.warning("a route failed", extra={"route": target.name, "error": failure.code})
            else:
                server.failure, server.down_until = None, -math.inf
                return None
        return failure

    async def _ask(self, target: Target, server: Server, order: Order, breaker: Breaker | None) -> None:
        while True:
            taught = replace(target, lessons=server.lessons)
            try:
                async with breaker.attempt() if breaker else nullcontext(), self._slots:
                    reply = await Attempt(taught, order).run(self._pool, self.pacer)
                    return await self.contexts.check(taught, order, reply)
            except TurnwardError as error:
                server.lessons |= lessons_from(error.failure)
                if order.published or not _would_differ(order.request, taught, server.lessons):
                    raise

    def _server(self, target: Target) -> Server:
        """One client's bad key says nothing of another's."""
        return self.servers.setdefault(
            (target.name, target.base_url, target.model, *target.secrets), Server(target.name)
        )


def _would_differ(request: ModelRequest, asked: Target, lessons: frozenset[str]) -> bool:
    return lessons != asked.lessons and body_for(request, replace(asked, lessons=lessons)) != body_for(
        request, asked
    )


def _as_told(error: TurnwardError, target: Target) -> Failure:
    failure = replace(error.failure, api=target.api)
    if target.api == "chat" and re.search(
        "reasoning_effort.*(none|tools)|tools.*reasoning_effort", failure.message
    ):
        advice = 'With tools, this model needs the Responses API: set `api = "responses"`.'
        failure = replace(failure, message=f"{advice} {failure.message}")
    return without_key(failure, target.secrets)
