"""Grader: one prompt, one distribution. It keeps the cache, and what it has learnt of each server."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from turnward.actors.grader.placeholder import placeholder
from turnward.actors.grader.prompts import Prompt, prompt_for
from turnward.actors.grader.replies import judgement_of
from turnward.actors.guard.watch import Watch
from turnward.actors.model_turn import ModelTurn
from turnward.actors.upstream.assembler import Piece
from turnward.actors.upstream.breaker import Breaker
from turnward.actors.upstream.client import Upstream
from turnward.actors.upstream.dialects import dialect_of
from turnward.protocol.calls import Judge, Judgement
from turnward.protocol.chat import ChatRequest, Message, Stream
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import GuardSettings, Route

K = TypeVar("K")
V = TypeVar("V")

Accepts = Judge
MAX_SERVERS = 256
_REFUSED = re.compile("logprob|can handle the requested parameters", re.IGNORECASE)
"""The second is OpenRouter's answer when none of a model's providers gives logprobs."""
_OWN_GUARD = GuardSettings(profile="patient")
"""A verifier quotes and tabulates what it checks, so it gets the benefit of the doubt."""


@dataclass
class _Server:
    breaker: Breaker = field(default_factory=Breaker)
    top_logprobs: int = 20


class Grader:
    def __init__(self, upstream: Upstream, cache_size: int) -> None:
        self._upstream, self._cache_size = upstream, cache_size
        # Only finished judgements: a call shared between turns could not stop with either.
        self._cache: dict[bytes, Judgement] = {}
        self._servers: dict[Route, _Server] = {}

    async def handle(self, call: Judge, turn: ModelTurn) -> Judgement:
        verifier = call.case.verifier
        prompt = prompt_for(call, can_prefill=dialect_of(verifier).prefill is not None)
        if call.case.dry_run:
            return placeholder(call, prompt, turn.meter)
        key = hashlib.sha256(msgspec.msgpack.encode((prompt, call.mode, call.repeat, verifier))).digest()
        judgement = self._cache.get(key) or await self._judge(call, prompt, turn)
        if not judgement.sampled:
            _remember(self._cache, key, replace(judgement, cached=True), self._cache_size)
        return judgement

    async def _judge(self, call: Judge, prompt: Prompt, turn: ModelTurn) -> Judgement:
        verifier = call.case.verifier
        route = Route(**{name: getattr(verifier, name) for name in Route.__struct_fields__})
        server = _remember(self._servers, route, self._servers.get(route) or _Server(), MAX_SERVERS)
        while True:
            top = server.top_logprobs if call.mode in ("grade", "progress") else 0
            request = ChatRequest(
                route=route,
                purpose="verifier",
                messages=[Message("user", prompt.text)],
                temperature=1,  # The one value at which every server reports the raw distribution.
                max_output_tokens=verifier.max_output_tokens or prompt.max_tokens,
                top_logprobs=top,
                prefill=prompt.prefill,
                brief=not verifier.reasoning,
                timeout_ms=verifier.timeout_ms,
                idle_timeout_ms=call.case.idle_timeout_ms,
            )
            try:
                completion = await self._upstream.complete(request, turn.meter, _Watched(), server.breaker)
            except TurnwardError as error:
                if not (top and error.failure.status in (400, 403, 404, 422) and _REFUSED.search(str(error))):
                    raise
                # Some servers cap the alternatives at 5, and some refuse logprobs altogether.
                server.top_logprobs = min(server.top_logprobs, 5 if top > 5 else 0)
            else:
                return judgement_of(call, prompt, completion)


class _Watched:
    """The verifier's stream goes to nobody, but it can loop like any other."""

    published = False

    def __init__(self) -> None:
        self._watches: dict[Stream, Watch] = {}

    def take(self, pieces: list[Piece]) -> bool:
        for piece in pieces:
            for stream, text in piece.texts:
                self.published = True
                if stream not in self._watches:
                    self._watches[stream] = Watch(_OWN_GUARD, stream)
                if finding := self._watches[stream].feed(text):
                    raise TurnwardError("verifier_loop", f"The verifier began to loop ({finding.rule}).")
        return False

    async def room(self) -> None:
        """Never asked for."""


def _remember(table: dict[K, V], key: K, value: V, limit: int) -> V:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
    return value
