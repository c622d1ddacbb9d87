"""Gets a turn its completions: from the servers, with retries and fallbacks, or from a dry run's stand-in."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import trio
from msgspec.structs import replace

from turnward.actors.kernel.shares import FairCache, FairLimiter
from turnward.actors.turn.budget import Amount
from turnward.actors.turn.meter import JUDGEMENT_TOKENS
from turnward.actors.turn.model_turn import CompletionJob
from turnward.actors.upstream.attempt import Attempt
from turnward.actors.upstream.backoff import with_retries
from turnward.actors.upstream.bodies import Body, HttpRequest, open_body
from turnward.actors.upstream.health import ServerHealth, is_for_everyone, is_servers_fault
from turnward.actors.upstream.ollama import OllamaContext
from turnward.actors.upstream.pacer import Pacer
from turnward.actors.upstream.pool import Pool, Transport
from turnward.actors.upstream.prices import Pricing, Tariff
from turnward.actors.upstream.route_watch import RouteWatch
from turnward.protocol.conversation import Completion, Text
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats import body_for, headers_for
from turnward.protocol.formats.base import Frame, Part
from turnward.protocol.formats.failures import more_telling, without_key
from turnward.protocol.formats.quirks import suggested_by, warnings_of
from turnward.protocol.records import RouteHealth
from turnward.protocol.results import Spend
from turnward.protocol.settings import Settings, Target

log = logging.getLogger("turnward")

MAX_SERVERS = 256


class _Server(NamedTuple):
    route: str
    base_url: str
    model: str
    secrets: tuple[str, ...]
    """One client's bad key says nothing of another's."""


class _Known(NamedTuple):
    health: ServerHealth
    watch: RouteWatch


class Upstream:
    """The client of all the model servers. It retries, falls back, and learns how each must be asked."""

    is_dry_run = False

    def __init__(self, nursery: trio.Nursery, settings: Settings, transport: Transport | None = None) -> None:
        routes = [settings, settings.verifier, *settings.routes.values()]
        self._configured = {*settings.routes, *(route.model for route in routes)}
        # Callers can invent models without end, which must not push out the records of the real ones.
        self._servers = FairCache[_Server, _Known](
            lambda key: (key.route, key.model in self._configured), MAX_SERVERS
        )
        self.pricing = Pricing(settings)
        self._pool = Pool(nursery, transport)
        self.pacer = Pacer(nursery)
        self._slots = trio.Semaphore(settings.limits.requests)
        self.shares = FairLimiter.within(settings.limits.requests)
        """A tenant's request holds a place here before it takes a slot, whichever door it came by."""
        self.ollama = OllamaContext(self._pool, self.pacer)

    async def complete(self, targets: list[Target], job: CompletionJob) -> None:
        """Ask each server in turn, and then all again, for as long as nothing has gone out."""
        await with_retries(partial(self.ask_each, targets, job), job)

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

    async def ask_each(self, targets: list[Target], job: CompletionJob) -> Failure | None:
        """The last failure, if every server failed and another try could mend it."""
        failure = None
        up = [target for target in targets if not self._health(target).is_down_for(job.session)]
        down = [target for target in targets if target not in up]
        for target in [*up, *down]:
            if failure and up and target in down:  # One that is down only stands in for those that cannot.
                break
            if target in up:
                for skipped in _down_just_before(target, targets, down):
                    _note_a_skip(skipped, self._health(skipped).down_for, job)
            health = self._health(target)
            health.note_trying(job.session)
            try:
                async with _breaker(health, job):
                    await self._ask(target, health, job)
            except TurnwardError as error:
                if error.code == "unsupported" and target is not targets[0]:  # It cannot carry this request.
                    continue
                failure = error.failure
                if error.code == "breaker_open":
                    _note_a_skip(target, error.code, job)
                elif is_servers_fault(error):
                    health.note_failure(job.session, failure)
                if job.published or not is_servers_fault(error):
                    raise
                if len(targets) > 1:
                    log.warning("a route failed", extra={"route": target.name, "error": failure.code})
            else:
                health.note_success()
                return None
        return failure

    async def _ask(self, target: Target, health: ServerHealth, job: CompletionJob) -> None:
        """A refusal is met with one quirk at a time, so that those which mend it are known."""
        tried = set(job.quirks_to_try)
        asked = replace(target, quirks=health.quirks_for(job) | job.quirks_to_try)
        tariff = health.tariff_for(job.session.tenant)
        answered = False
        denial: Failure | None = None
        try:
            while not answered:
                try:
                    async with self._slots:
                        with self._known(target).watch.watching(job, partial(_as_told, target=target)):
                            reply = await Attempt(asked, job, tariff).run(self._pool, self.pacer)
                        await self.ollama.check(asked, job, reply, tariff)
                    answered = True
                except TurnwardError as error:
                    if error.code == "upstream_unauthorized":
                        denial = more_telling(denial or error.failure, error.failure)
                        error.failure = denial
                    suggested = _suggested_quirks(error.failure, job)
                    quirk = _first_that_matters(suggested, asked, job)
                    if not quirk:
                        error.failure = _as_told(error, target)
                        raise
                    tried = _still_worth_learning(tried, suggested, job) | {quirk}
                    asked = replace(asked, quirks=asked.quirks | {quirk})
                    job.meter.allow_another_call()
        finally:
            if answered or job.published:  # A reply that was cut shows as much as a whole one.
                _note_quirks(health, job, asked.quirks, tried)

    def tariff(self, target: Target) -> Tariff:
        """The operator's."""
        return self._health(target).tariff_for(None)

    def health(self) -> list[RouteHealth]:
        return [server.watch.health for _, server in self._servers.items() if server.watch.health]

    def _health(self, target: Target) -> ServerHealth:
        return self._known(target).health

    def _known(self, target: Target) -> _Known:
        key = _Server(target.name, target.base_url, target.model, tuple(target.secrets))
        known = self._servers.get(key)
        if not known:
            watch = RouteWatch(target.name, is_configured=target.model in self._configured)
            known = _Known(ServerHealth(self.pricing.tariff_maker(target)), watch)
            self._servers.put(key, known)
        return known


def _down_just_before(target: Target, targets: list[Target], down: list[Target]) -> list[Target]:
    """Those that are passed over to reach `target`, in their order."""
    earlier = targets[: targets.index(target)]
    return list(takewhile(lambda other: other in down, reversed(earlier)))[::-1]


def _note_a_skip(target: Target, why: str, job: CompletionJob) -> None:
    with job.timeline.during("skipped", target.model) as skip:
        skip.span.facts |= {"route": target.name, "purpose": job.purpose, "why": why}


def _still_worth_learning(tried: set[str], suggested: list[str], job: CompletionJob) -> set[str]:
    """The quirks to remember, after another refusal. One that is suggested again mended nothing.

    One that is not may only have changed what the refusal quotes, which is too little to hold everyone to.
    """
    return {quirk for quirk in tried if quirk not in suggested and not is_for_everyone(quirk, job)}


def _note_quirks(health: ServerHealth, job: CompletionJob, in_force: frozenset[str], new: set[str]) -> None:
    for quirk in new:
        health.learn(quirk, job)
    job.answered_with = in_force
    if job.purpose == "generator":
        for warning in warnings_of(in_force):
            job.meter.warn(warning)


def _breaker(health: ServerHealth, job: CompletionJob) -> AbstractAsyncContextManager[None]:
    """Only grading comes in such bursts that a failing server must be spared."""
    if job.purpose == "verifier":
        return health.breaker_for(job.session).attempt(job.session)
    return nullcontext()


def _suggested_quirks(failure: Failure, job: CompletionJob) -> list[str]:
    if job.published:  # Asking again would repeat it.
        return []
    return suggested_by(failure, grading=job.purpose == "verifier")


def _first_that_matters(quirks: list[str], asked: Target, job: CompletionJob) -> str | None:
    """The first of these quirks that would change the request."""

    def sent_to(target: Target) -> object:
        return headers_for(job.request, target), body_for(job.request, target)

    for quirk in quirks:
        changed = replace(asked, quirks=asked.quirks | {quirk})
        if quirk not in asked.quirks and sent_to(changed) != sent_to(asked):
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


class DryRun:
    """What a dry run has in place of the upstream. It counts each request, and makes none."""

    is_dry_run = True

    def __init__(self, pricing: Pricing) -> None:
        self._pricing = pricing
        self._tariffs: dict[tuple[str, str], Tariff] = {}

    async def complete(self, targets: list[Target], job: CompletionJob) -> None:
        await trio.lowlevel.checkpoint()
        request = job.request
        reply_tokens = min(request.max_output_tokens or JUDGEMENT_TOKENS, JUDGEMENT_TOKENS)
        target = targets[0]
        server = (target.base_url, target.model)
        if server not in self._tariffs:
            new_tariff = self._pricing.tariff_maker(target)
            self._tariffs[server] = new_tariff()
        spend = Spend(1, job.prompt_tokens, reply_tokens, estimated=True)
        claim = job.meter.admit(Amount(1, job.prompt_tokens))
        job.meter.settle(self._tariffs[server].bill(job.purpose, target, spend), claim)
        job.listener.begin(Completion(finish="stop", spend=Spend(1, job.prompt_tokens, reply_tokens)))
        job.listener.take([Frame([Part(Text(), f"[Dry run: placeholder {request.sample}]")])])
