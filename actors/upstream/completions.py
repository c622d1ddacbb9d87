"""Streamed completions, with retries and fallbacks."""

import logging
import random
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import count
from typing import NamedTuple

import trio
from msgspec.structs import replace

from turnward.actors.kernel.shares import FairCache, FairLimiter
from turnward.actors.turn.order import Order
from turnward.actors.upstream.attempt import Attempt
from turnward.actors.upstream.bodies import Body, HttpRequest, open_body
from turnward.actors.upstream.contexts import Contexts
from turnward.actors.upstream.health import ServerHealth, is_for_everyone, is_servers_fault
from turnward.actors.upstream.pacer import Pacer
from turnward.actors.upstream.pool import Pool, Transport
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats import body_for
from turnward.protocol.formats.failures import MAX_RETRY_AFTER, without_key
from turnward.protocol.formats.quirks import suggested_by
from turnward.protocol.settings import Settings, Target

log = logging.getLogger("turnward")

MAX_SERVERS = 256
_NO_TEMPERATURE = "The server refused `temperature` or `top_p`, so the request was sent without them."


class _Server(NamedTuple):
    route: str
    base_url: str
    model: str
    secrets: tuple[str, ...]
    """One client's bad key says nothing of another's."""


class Upstream:
    """The client of all the model servers. It retries, falls back, and learns how each must be asked."""

    is_dry_run = False

    def __init__(self, nursery: trio.Nursery, settings: Settings, transport: Transport | None = None) -> None:
        routes = [settings, settings.verifier, *settings.routes.values()]
        configured = {*settings.routes, *(route.model for route in routes)}
        # Callers can invent models without end, which must not push out the records of the real ones.
        self._servers = FairCache[_Server, ServerHealth](
            lambda key: (key.route, key.model in configured), MAX_SERVERS
        )
        self._pool = Pool(nursery, transport)
        self.pacer = Pacer(nursery)
        self._slots = trio.Semaphore(settings.limits.requests)
        self.shares = FairLimiter.within(settings.limits.requests)
        """A tenant's request holds a place here before it takes a slot, whichever door it came by."""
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
    async def call(
        self, target: Target, request: HttpRequest, tenant: str | None = None
    ) -> AsyncIterator[Body]:
        """A request that is no completion, such as for the list of models."""
        share = self.shares.place_for(tenant) if tenant else nullcontext()
        try:
            async with share, self._slots, open_body(self._pool, target, request) as body:
                yield body
        except TurnwardError as error:
            raise TurnwardError.of(_as_told(error, target)) from None

    async def _ask_each(self, route: list[Target], order: Order) -> Failure | None:
        """The last failure, if every server failed and another try could mend it."""
        failure = None
        up = [target for target in route if not self._health(target).is_down_for(order.session)]
        down = [target for target in route if target not in up]
        for target in [*up, *down]:
            if failure and up and target in down:  # One that is down only stands in for those that cannot.
                break
            health = self._health(target)
            health.note_trying(order.session)
            try:
                async with _breaker(health, order):
                    await self._ask(target, health, order)
            except TurnwardError as error:
                if error.code == "unsupported" and target is not route[0]:  # It cannot carry this request.
                    continue
                failure = error.failure
                if is_servers_fault(error) and error.code != "breaker_open":
                    health.note_failure(order.session, failure)
                if order.published or not is_servers_fault(error):
                    raise
                if len(route) > 1:
                    log.warning("a route failed", extra={"route": target.name, "error": failure.code})
            else:
                health.note_success()
                return None
        return failure

    async def _ask(self, target: Target, health: ServerHealth, order: Order) -> None:
        """A refusal is met with one quirk at a time, so that those which mend it are known."""
        tried = set(order.quirks_to_try)
        asked = replace(target, quirks=health.quirks_for(order) | order.quirks_to_try)
        answered = False
        try:
            while not answered:
                try:
                    async with self._slots:
                        reply = await Attempt(asked, order).run(self._pool, self.pacer)
                        await self.contexts.check(asked, order, reply)
                    answered = True
                except TurnwardError as error:
                    suggested = _suggested_quirks(error.failure, order)
                    quirk = _first_that_matters(suggested, asked, order)
                    if not quirk:
                        error.failure = _as_told(error, target)
                        raise
                    tried = _still_worth_learning(tried, suggested, order) | {quirk}
                    asked = replace(asked, quirks=asked.quirks | {quirk})
                    order.meter.allow_another_call()
        finally:
            if answered or order.published:  # A reply that was cut shows as much as a whole one.
                _note_quirks(health, order, asked.quirks, tried)

    def health(self) -> list[ServerHealth]:
        return [health for _, health in self._servers.items()]

    def _health(self, target: Target) -> ServerHealth:
        key = _Server(target.name, target.base_url, target.model, tuple(target.secrets))
        health = self._servers.get(key)
        if not health:
            health = ServerHealth(target.name)
            self._servers.put(key, health)
        return health


def _still_worth_learning(tried: set[str], suggested: list[str], order: Order) -> set[str]:
    """The quirks to remember, after another refusal. One that is suggested again mended nothing.

    One that is not may only have changed what the refusal quotes, which is too little to hold everyone to.
    """
    return {quirk for quirk in tried if quirk not in suggested and not is_for_everyone(quirk, order)}


def _note_quirks(health: ServerHealth, order: Order, in_force: frozenset[str], new: set[str]) -> None:
    for quirk in new:
        health.learn(quirk, order)
    order.answered_with = in_force
    if "no_temperature" in in_force and order.purpose == "generator":
        order.meter.warn(_NO_TEMPERATURE)


def _breaker(health: ServerHealth, order: Order) -> AbstractAsyncContextManager[None]:
    """Only grading comes in such bursts that a failing server must be spared."""
    if order.purpose == "verifier":
        return health.breaker_for(order.session).attempt(order.session)
    return nullcontext()


def _suggested_quirks(failure: Failure, order: Order) -> list[str]:
    if order.published:  # Asking again would repeat it.
        return []
    return suggested_by(failure, grading=order.purpose == "verifier")


def _first_that_matters(quirks: list[str], asked: Target, order: Order) -> str | None:
    """The first of these quirks that would change the request."""
    for quirk in quirks:
        changed = replace(asked, quirks=asked.quirks | {quirk})
        if quirk not in asked.quirks and body_for(order.request, changed) != body_for(order.request, asked):
            return quirk
    return None


def _as_told(error: TurnwardError, target: Target) -> Failure:
    """The failure as a caller may see it: without our key, and with advice where we have some."""
    failure = replace(error.failure, api=target.api)
    needs_responses = re.search("reasoning_effort.*(none|tools)|tools.*reasoning_effort", failure.message)
    if target.api == "chat" and needs_responses:
        advice = 'With tools, this model needs the Responses API: set `api = "responses"`.'
        failure = replace(failure, message=f"{advice} {failure.message}")
    return without_key(failure, target.secrets)
