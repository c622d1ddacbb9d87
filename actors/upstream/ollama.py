"""Ollama cuts a prompt that is too long, and answers as if it had not. This finds it out."""

import dataclasses
from contextlib import suppress

import trio
from cachetools import TTLCache
from msgspec import Struct
from msgspec.structs import replace

from turnward.actors.turn.model_turn import CompletionJob
from turnward.actors.upstream.attempt import Attempt
from turnward.actors.upstream.bodies import MAX_BODY_BYTES, HttpRequest, open_body, read_body
from turnward.actors.upstream.pacer import Pacer
from turnward.actors.upstream.pool import Pool
from turnward.actors.upstream.prices import Tariff
from turnward.protocol import codec
from turnward.protocol.conversation import Completion, Entry, ModelRequest, Text
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import headers_for
from turnward.protocol.formats.base import Frame
from turnward.protocol.formats.chat.dialects import DIALECTS, dialect_of
from turnward.protocol.results import Spend
from turnward.protocol.settings import Target

KEEP_SECONDS = 30.0
LEAST_CONTEXT = 512


class _Loaded(Struct):
    name: str = ""
    context_length: int | None = None


class _Running(Struct):
    models: list[_Loaded] = []


class _Deaf:
    """A listener for a request whose reply nobody wants."""

    def begin(self, reply: Completion) -> None: ...

    def take(self, frames: list[Frame]) -> bool:
        return False

    async def room(self) -> None: ...


class OllamaContext:
    """Finds out whether Ollama has cut a prompt to fit its context."""

    def __init__(self, pool: Pool, pacer: Pacer) -> None:
        self._pool = pool
        self._pacer = pacer
        self._lengths: TTLCache[tuple[str, str], int | None] = TTLCache(256, KEEP_SECONDS)

    async def length(self, target: Target) -> int | None:
        """The context of a model that Ollama has loaded, in tokens."""
        key = target.base_url, target.model
        with suppress(KeyError):
            return self._lengths[key]
        root = replace(target, base_url=target.base_url.rstrip("/").removesuffix("/v1"))
        length = None
        with trio.move_on_after(5), suppress(TurnwardError):
            request = HttpRequest("GET", "/api/ps", headers_for(ModelRequest(), target))
            async with open_body(self._pool, root, request) as body:
                loaded = codec.decode(await read_body(body.chunks, MAX_BODY_BYTES), _Running).models
            ours = [model for model in loaded if model.name in (target.model, f"{target.model}:latest")]
            if not ours and len(loaded) == 1:  # It may be loaded under another name.
                ours = loaded
            length = ours[0].context_length if ours else None
        self._lengths[key] = length
        return length

    async def check(self, target: Target, job: CompletionJob, reply: Completion, tariff: Tariff) -> None:
        """A grade from a cut prompt is no grade. An answer from one is still given, with a warning."""
        fingerprint = reply.native_in("chat").get("head", {}).get("system_fingerprint")
        if not reply.spend or reply.spend.estimated:
            return
        if not (fingerprint == "fp_ollama" or dialect_of(target) is DIALECTS["ollama"]):
            return
        length = await self.length(target)
        sent = job.prompt_tokens
        size = f" of {length} tokens" if length else ""
        cure = (
            f"Ollama cuts a prompt to its context{size}. "
            "Raise it with OLLAMA_CONTEXT_LENGTH, or `num_ctx` in a Modelfile."
        )
        if job.purpose == "verifier" and await self._was_cut(target, job, reply.spend, length, tariff):
            raise TurnwardError("context_overflow", cure)
        if job.purpose == "generator" and length and max(sent, reply.spend.input_tokens + 1) >= length:
            job.meter.warn(f"The model may not have seen the start of the conversation. {cure}")

    async def _was_cut(
        self, target: Target, job: CompletionJob, spend: Spend, length: int | None, tariff: Tariff
    ) -> bool:
        """By version, a cut prompt counts as the context, one less, or just over half of it."""
        counted = spend.input_tokens
        far_fewer = job.prompt_tokens > 1.5 * spend.input_tokens
        if length and counted + spend.output_tokens >= length - 1:
            return True
        power_of_two_below = 2 ** ((counted + 1).bit_length() - 1)
        half = length // 2 if length else power_of_two_below
        telltale = half - 1 <= counted <= half + 3
        if counted < LEAST_CONTEXT or not (telltale or (far_fewer and not length)):
            return False
        if telltale and far_fewer:
            return True
        # With a few more words, a prompt that is cut counts the same.
        blocks = [*job.request.entries[-1].blocks, Text(text="Take your time, and be fair to all.")]
        longer = replace(job.request, entries=[Entry("user", blocks)], max_output_tokens=1, top_logprobs=0)
        probe = dataclasses.replace(job, request=longer, listener=_Deaf())
        again = await Attempt(target, probe, tariff).run(self._pool, self._pacer)
        return bool(again.spend and not again.spend.estimated and again.spend.input_tokens == counted)
