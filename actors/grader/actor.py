"""Grader: one prompt, one distribution. It keeps the cache, and what it has learnt of each server."""

import hashlib
import re
import sys
from dataclasses import dataclass

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from turnward.actors.grader.budget import ByteBudget
from turnward.actors.grader.placeholder import placeholder
from turnward.actors.grader.prompts import Prompt, prompt_for
from turnward.actors.grader.replies import judgement_of
from turnward.actors.guard.watch import Watch
from turnward.actors.turn.meter import Meter
from turnward.actors.turn.model_turn import ModelTurn
from turnward.actors.turn.timeline import Timeline
from turnward.actors.upstream.attempt import Order
from turnward.actors.upstream.completions import Upstream
from turnward.protocol.calls import Judge, Judgement
from turnward.protocol.codec import packed
from turnward.protocol.conversation import Completion, Entry, Image, ModelRequest, Stream, Text
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.assembler import Assembler
from turnward.protocol.formats.base import Frame
from turnward.protocol.formats.chat.dialects import dialect_of
from turnward.protocol.settings import GuardSettings, Limits
from turnward.protocol.tenancy import tenant_of

Accepts = Judge
MAX_SERVERS = 256
_REFUSED = re.compile("logprob|can handle the requested parameters", re.IGNORECASE)
"""The second is OpenRouter's answer when none of a model's providers gives logprobs."""
_NO_IMAGES = re.compile(
    r"(?=.*(image|vision|multi-?modal))(?=.*(support|not a |unknown variant))", re.I | re.S
)
_OWN_GUARD = GuardSettings(profile="patient")
"""A verifier quotes and tabulates what it checks, so it gets the benefit of the doubt."""


@dataclass
class _Server:
    top_logprobs: int = 20
    sees_images: bool = True
    thinks_first: bool = False
    """A limit of a few tokens would all go on that."""


class Grader:
    def __init__(self, upstream: Upstream, limits: Limits) -> None:
        self._upstream, self._max_chars = upstream, limits.reply_chars
        # Only finished judgements: a call shared between turns could not stop with either.
        self._cache: LRUCache[bytes, Judgement] = LRUCache(limits.cached_judgements)
        self._budget = ByteBudget(limits.judgement_bytes)
        self._servers: LRUCache[tuple[str, str], _Server] = LRUCache(MAX_SERVERS)

    async def handle(self, call: Judge, turn: ModelTurn) -> Judgement:
        case = call.case.value
        images = [block.url for block in case.attachments if isinstance(block, Image)]
        size = sum(map(sys.getsizeof, [case.problem, case.context, *call.slots.value, *images]))
        async with self._budget.holding(size):
            return await self._answer(call, turn)

    async def _answer(self, call: Judge, turn: ModelTurn) -> Judgement:
        case = call.case.value
        if case.dry_run:
            return placeholder(call, prompt_for(call, can_prefill=False), turn.meter)
        prompt = prompt_for(
            call, can_prefill=all(t.api == "chat" and dialect_of(t).prefill is not None for t in case.route)
        )
        tenant = tenant_of(turn.context.session)
        identity = (tenant, prompt, call.mode, call.repeat, case.verifier, case.route, case.attachments)
        key = hashlib.sha256(packed(identity, msgspec.json.encode)).digest()
        with turn.timeline.during(
            "judgement", ", ".join(c.id for c in call.criteria) or call.mode
        ) as judging:
            judgement = self._cache.get(key) or await self._judge(call, prompt, turn.meter, judging)
            scores = [score for score in judgement.scores if score is not None]
            judging.span.facts |= {"scores": scores, "cached": judgement.cached}
        if not judgement.sampled:
            self._cache[key] = replace(judgement, cached=True)
        return judgement

    async def _judge(self, call: Judge, prompt: Prompt, meter: Meter, timeline: Timeline) -> Judgement:
        case = call.case.value
        server = self._servers.setdefault((case.route[0].base_url, case.route[0].model), _Server())
        while True:
            top = server.top_logprobs if call.mode in ("grade", "progress") else 0
            short = None if server.thinks_first else prompt.max_tokens
            sees = server.sees_images and case.verifier.images
            images = [block for block in case.attachments if sees and isinstance(block, Image)]
            request = ModelRequest(
                entries=[Entry("user", [*images, Text(text=prompt.text)])],
                temperature=1,  # The one value at which every server reports the raw distribution.
                max_output_tokens=case.verifier.max_output_tokens or short,
                top_logprobs=top,
                prefill=prompt.prefill,
                brief=not case.verifier.reasoning,
            )
            listener = _Watched(self._max_chars)
            try:
                await self._upstream.complete(
                    case.route, Order(request, case.deadlines, "verifier", meter, timeline, listener)
                )
            except TurnwardError as error:
                refused = error.failure.status in (400, 403, 404, 422)
                if refused and top and _REFUSED.search(str(error)):
                    # Some servers cap the alternatives at 5, and some refuse logprobs altogether.
                    server.top_logprobs = min(server.top_logprobs, 5 if top > 5 else 0)
                elif images and _NO_IMAGES.search(str(error)):
                    server.sees_images = False
                else:
                    raise
            else:
                reply = listener.assembler.reply().checked()
                if short and reply.finish == "length" and not reply.text and not prompt.prefill:
                    server.thinks_first = True
                    continue
                judgement = judgement_of(call, prompt, reply)
                return replace(judgement, blind=len(images) < len(case.attachments))


class _Watched:
    """The verifier's stream goes to nobody, but it can loop like any other."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._watches: dict[Stream, Watch] = {}

    def begin(self, reply: Completion) -> None:
        self.assembler = Assembler(reply, self._max_chars)

    def take(self, frames: list[Frame]) -> bool:
        for frame in frames:
            self.assembler.add(frame.parts)
            for block, text in frame.parts:
                if block.stream and (finding := self._watch(block.stream).feed(text)):
                    raise TurnwardError("verifier_loop", f"The verifier began to loop ({finding.rule}).")
        return False

    async def room(self) -> None:
        """Never asked for."""

    def _watch(self, stream: Stream) -> Watch:
        if stream not in self._watches:
            self._watches[stream] = Watch(_OWN_GUARD, stream)
        return self._watches[stream]
