"""Grader: buys single judgements, of one prompt and one distribution each. Finished ones are cached."""

import hashlib
import random
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
import trio
from msgspec.structs import replace

from turnward.actors.grader.prompts import Prompt, prompt_for
from turnward.actors.grader.scores import judgement_of
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.shares import FairCache, FairLimiter
from turnward.actors.turn.model_turn import CompletionJob, ModelTurn, Timeline
from turnward.protocol.actor_messages import Judge, Judgement
from turnward.protocol.codec import packed
from turnward.protocol.conversation import Completion, Entry, Image, ModelRequest, Stream, Text
from turnward.protocol.draft import Assembler
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import Frame
from turnward.protocol.formats.chat.dialects import dialect_of
from turnward.protocol.settings import GuardSettings

SMALL = 64 * 2**10
"""These never wait behind large ones. `limits.requests` bounds them."""


class ByteBudget:
    """A bound on the bytes of the large prompts that are in flight."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._used = 0
        self._one_each = FairLimiter(1)
        """A tenant has one place in the queue, so the others wait behind no more than that."""
        self._queue = trio.StrictFIFOLock()
        self._freed = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def holding(self, size: int, tenant: str | None) -> AsyncIterator[None]:
        """Wait for room, and hold it for the block. A prompt that is over the whole budget runs alone."""
        size = 0 if size < SMALL else min(size, self._most)
        if size:
            async with self._one_each.place_for(tenant), self._queue:
                while self._used + size > self._most:
                    await self._freed.park()
        self._used += size
        try:
            yield
        finally:
            self._used -= size
            self._freed.unpark()


REASON = "Dry run: a placeholder, not a judgement."


def placeholder(call: Judge, prompt: Prompt) -> Judgement:
    """A dry run's judgement. It is the same for the same input, and means nothing."""
    noise = random.Random(f"{call.repeat}{prompt.text}")
    values = [random.Random(slot).uniform(0.2, 0.65) + noise.uniform(-0.1, 0.1) for slot in call.slots.value]
    scores: list[float | None] = [*values]
    if call.mode == "pick":
        chosen = values.index(max(values))
        scores = [value if slot == chosen else None for slot, value in enumerate(values)]
    return Judgement(scores=scores, reasons=[REASON] * len(scores))


Accepts = Judge
Judgements = FairCache[tuple[str | None, bytes], Judgement]
"""By tenant and prompt. Only finished ones: a call shared between turns could not stop with either."""

TOP_LOGPROBS = 20
_OWN_GUARD = GuardSettings(profile="patient")
"""A verifier quotes and tabulates what it checks, so it gets the benefit of the doubt."""


class Grader:
    """Each job is one request to the verifier, unless the cache has its judgement."""

    def __init__(self, cache: Judgements, budget: ByteBudget, max_chars: int) -> None:
        """The cache and the budget outlive a restart, so one turn's crash costs the others nothing."""
        self._cache = cache
        self._budget = budget
        self._max_chars = max_chars

    async def handle(self, call: Judge, turn: ModelTurn) -> Judgement:
        case = call.case.value
        images = [block.url for block in case.attachments if isinstance(block, Image)]
        size = sum(map(sys.getsizeof, [case.problem, case.context, *call.slots.value, *images]))
        async with self._budget.holding(size, turn.context.grant.tenant):
            try:
                return await self._answer(call, turn)
            except TurnwardError as error:
                if error.failure.consequences.outcome != "over_budget":
                    error.failure = replace(error.failure, of_the_verifier=True)
                raise

    async def _answer(self, call: Judge, turn: ModelTurn) -> Judgement:
        case = call.case.value
        prefills = [
            target.api == "chat" and dialect_of(target).prefill is not None for target in case.targets
        ]
        prompt = prompt_for(call, can_prefill=bool(prefills) and all(prefills))
        identity = (prompt, call.mode, call.repeat, case.verifier, case.targets, case.attachments)
        key = (turn.context.grant.tenant, hashlib.sha256(packed(identity, msgspec.json.encode)).digest())
        name = ", ".join(criterion.id for criterion in call.criteria) or call.mode
        with turn.timeline.during("judgement", name) as judging:
            cached = None if turn.upstream.is_dry_run else self._cache.get(key)
            judgement = cached or await self._judge(call, prompt, turn, judging)
            scores = [score for score in judgement.scores if score is not None]
            judging.span.facts |= {"scores": scores, "cached": judgement.cached}
        if not (judgement.sampled or turn.upstream.is_dry_run):
            self._cache.put(key, replace(judgement, cached=True))
        return judgement

    async def _judge(self, call: Judge, prompt: Prompt, turn: ModelTurn, timeline: Timeline) -> Judgement:
        case = call.case.value
        images = [block for block in case.attachments if case.verifier.images and isinstance(block, Image)]
        request = ModelRequest(
            entries=[Entry("user", [*images, Text(text=prompt.text)])],
            temperature=1,  # The one value at which every server reports the raw distribution.
            max_output_tokens=case.verifier.max_output_tokens or prompt.max_tokens,
            terse=bool(prompt.max_tokens) and not case.verifier.max_output_tokens,
            top_logprobs=TOP_LOGPROBS if call.mode in ("grade", "progress") else 0,
            prefill=prompt.prefill,
            no_thinking=not case.verifier.reasoning,
        )

        async def ask(*to_try: str) -> tuple[Completion, frozenset[str]]:
            listener = _Watched(self._max_chars)
            session = turn.context.session
            job = CompletionJob(request, case.deadlines, "verifier", session, turn.meter, timeline, listener)
            job.quirks_to_try = frozenset(to_try)
            await turn.upstream.complete(case.targets, job)
            return listener.assembler.reply().checked(), job.answered_with

        reply, quirks = await ask()
        if turn.upstream.is_dry_run:
            return placeholder(call, prompt)
        only_thought = reply.finish == "length" and not reply.text and not prompt.prefill
        if only_thought and request.terse and "thinks_first" not in quirks:
            reply, quirks = await ask("thinks_first")
        seen = [] if "no_images" in quirks else images
        return replace(judgement_of(call, prompt, reply), blind=len(seen) < len(case.attachments))


class _Watched:
    """Listens to the verifier's stream, which goes to nobody but can loop like any other."""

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
