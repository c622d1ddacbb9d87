"""One request for a stream, with its deadlines and its cost."""

import math
from collections.abc import AsyncIterator

import trio
from msgspec.structs import replace

from turnward.actors.turn.budget import Amount, Bill, Claim
from turnward.actors.turn.meter import JUDGEMENT_TOKENS, estimate_tokens
from turnward.actors.turn.model_turn import CompletionJob
from turnward.actors.upstream.bodies import (
    MAX_ERROR_BYTES,
    Body,
    HttpRequest,
    Unanswered,
    open_body,
    read_body,
)
from turnward.actors.upstream.direct import READ_BYTES
from turnward.actors.upstream.health import Silence, is_servers_fault
from turnward.actors.upstream.pacer import Pacer
from turnward.actors.upstream.pool import Pool
from turnward.actors.upstream.prices import Rate, Tariff
from turnward.protocol.conversation import AnyBlock, Completion, Foreign
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS, body_for, headers_for, used_call_ids
from turnward.protocol.formats.base import Frame, has_tools, sse_event
from turnward.protocol.formats.call_ids import rename_repeats
from turnward.protocol.formats.charges import charges_asked_for
from turnward.protocol.formats.chat.dialects import dialect_of
from turnward.protocol.formats.failures import passed_on, stream_failure
from turnward.protocol.formats.messages.request import warms_the_cache
from turnward.protocol.records import Span
from turnward.protocol.results import Spend
from turnward.protocol.settings import Target

USAGE_WAIT = 3.0
"""How long after the finish reason the usage chunk may take."""
EOF_WAIT = 0.1
"""How long after `[DONE]` the end of the body may take, for the connection to be used again."""
IDLE_SLACK = 0.05
"""The idle deadline may come this share late, so that it need not be moved for every delta."""


class Attempt:
    """One request to one server. Whatever becomes of it, its cost reaches the turn's meter."""

    def __init__(self, target: Target, job: CompletionJob, tariff: Tariff) -> None:
        self._target = target
        self._tariff = tariff
        self._job = job
        self._reader = FORMATS[target.api].reader(target)
        self._prompt_tokens = job.prompt_tokens
        self._output_tokens = 0
        self._reasoning_tokens = 0
        self._prompt = Spend(1, job.prompt_tokens)
        """As it is claimed: our estimate, until the server has told its count."""
        self._asked_for = charges_asked_for(job.request, target)
        self._rate = Rate()
        self._broke_off = False
        self._claim = Claim(())
        self._hides_calls = dialect_of(target).hides_calls and has_tools(job.request)
        self._calling_since: float | None = None
        """When the model last added to a tool call, if it is writing one."""
        self._silence_ms = job.deadlines.first_delta_timeout_ms

    async def run(self, pool: Pool, pacer: Pacer) -> Completion:
        target = self._target
        with self._job.timeline.during("attempt", target.model) as attempt:
            attempt.span.facts |= {"route": target.name, "api": target.api, "purpose": self._job.purpose}
            try:
                reply = await self._run(pool, pacer, attempt.span)
            except TurnwardError as error:
                if error.failure.status:
                    attempt.span.facts["status"] = error.failure.status
                raise
            attempt.span.facts["finish"] = reply.finish or ""
            return reply

    async def _run(self, pool: Pool, pacer: Pacer, span: Span) -> Completion:
        job = self._job
        reader = self._reader
        reply = self._reader.reply
        request = self._http_request(pool)
        used_ids = used_call_ids(job.request, self._target)  # Now, since the request may be let go.
        opening = open_body(pool, self._target, request, self._count_again)
        await trio.lowlevel.checkpoint_if_cancelled()
        if job.deadlines.timeout_ms:  # From the first attempt. Our own queue does not count.
            job.deadline = min(job.deadline, trio.current_time() + job.deadlines.timeout_ms / 1000)
        self._claim = await self._admit()
        accepted = False
        refused = False
        try:
            silent_until = trio.current_time() + self._silence_ms / 1000
            with trio.move_on_at(min(job.deadline, silent_until)) as scope:
                async with opening as body:
                    whole = await self._unstreamed(body)
                    accepted = True
                    reply.headers = passed_on(body.headers)
                    reply.route = self._target.name
                    job.listener.begin(reply)
                    if whole:
                        self._hand_on(reader.feed(whole))
                    else:
                        with pacer.streaming():
                            await self._stream(body.chunks, scope, pacer)
        except TurnwardError as error:
            self._broke_off = is_servers_fault(error)
            refused = not (accepted or isinstance(error, Unanswered))
            hung_up = error.code == "upstream_unavailable" and error is not reader.error
            if not (hung_up and reply.finish):
                raise
        finally:
            taken = accepted or (request.content.has_gone_out and not refused)
            reply.spend = self._spend() if taken else Spend(1)
            bill = self._bill(reply.spend) if taken else self._bill_of_nothing()
            span.spend = bill.spend
            job.meter.settle(bill, self._claim)
        if scope.cancelled_caught and not (reply.finish or reader.done):
            raise self._timeout()
        self._hand_on(reader.flush())
        if used_ids is not None:
            rename_repeats(reply.calls, used_ids)
        return reply

    async def _unstreamed(self, body: Body) -> bytes:
        """The events of a reply that came whole, which only one that warms a cache may. Otherwise none."""
        if "json" not in body.headers.get("content-type", ""):
            return b""
        content = await read_body(body.chunks, MAX_ERROR_BYTES)
        if b'"error"' in content:
            raise stream_failure(content)
        if not (self._target.api == "messages" and warms_the_cache(self._job.request)):
            raise TurnwardError(
                "bad_response", "The server did not stream its reply. turnward needs streaming."
            )
        return sse_event(b'{"type":"message_start","message":%b}' % b"".join(content.splitlines()))

    def _count_again(self) -> None:
        """The request is being sent a second time, and the server dropped the first at once."""
        meter = self._job.meter
        meter.settle(self._bill_of_nothing(), meter.admit(Amount(calls=1)))

    async def _admit(self) -> Claim:
        """Claim the prompt from the budgets, or raise if it does not fit."""
        job = self._job
        job.meter.require_a_price(self._target.model, self._tariff.prospect(self._target))
        self._expect(self._tariff.expected_prompt(self._prompt_tokens))
        claim = Claim(job.meter.budgets)
        await claim.grow_to(self._rate.for_request(self._prompt_tokens, 0))
        if job.purpose == "verifier":  # Or many at once would spend it all on prompts, and then be cut.
            claim.set_aside(min(job.request.max_output_tokens or JUDGEMENT_TOKENS, JUDGEMENT_TOKENS))
        return claim

    def _expect(self, prompt: Spend) -> None:
        self._prompt = prompt
        if self._job.meter.limits_cost:
            self._rate = self._tariff.rate(self._target, prompt, self._asked_for)

    def _spend(self) -> Spend:
        """What the server has reported, and an estimate of the rest if the reply was cut."""
        reply = self._reader.reply
        if reply.spend and (reply.finish or self._reader.done):
            return reply.spend
        known = reply.spend or self._reader.opening_spend or Spend(1, self._prompt_tokens)
        return replace(
            known,
            output_tokens=max(known.output_tokens, self._output_tokens),
            reasoning_tokens=max(known.reasoning_tokens, self._reasoning_tokens),
            estimated=True,
        )

    def _bill(self, spend: Spend) -> Bill:
        """For the reply's own tokens, and those of the server's work beside it."""
        reader = self._reader
        total = replace(spend)
        total.add(reader.side_spend)
        charges = reader.charges._replace(
            service_tier=reader.charges.service_tier or self._asked_for.service_tier,
            speed=reader.charges.speed or self._asked_for.speed,
            is_final=reader.done and not reader.error,
            broke_off=self._broke_off,
        )
        return self._tariff.bill(self._job.purpose, self._target, total, charges)

    def _bill_of_nothing(self) -> Bill:
        return Bill(self._job.purpose, self._target.model, Spend(1))

    def _http_request(self, pool: Pool) -> HttpRequest:
        request = self._job.request
        target = self._target
        headers = {"content-type": "application/json", "x-turnward-purpose": self._job.purpose}
        query = request.original.query if request.original and request.original.format == target.api else ""
        return HttpRequest(
            "POST",
            FORMATS[target.api].path,
            headers | headers_for(request, target),
            pool.pieces.payload(body_for(request, target)),
            query,
        )

    def _timeout(self) -> TurnwardError:
        deadlines = self._job.deadlines
        if trio.current_time() >= self._job.deadline:
            return TurnwardError("timeout", f"The request passed timeout_ms ({deadlines.timeout_ms}).")
        if self._calling_since is not None and self._silence_ms != deadlines.idle_timeout_ms:
            waited = trio.current_time() - self._calling_since
            message = f"The model added nothing to its tool call for {waited:.0f} s (first_delta_timeout_ms)."
            return Silence("timeout", message)
        if self._silence_ms == deadlines.idle_timeout_ms:
            setting = "idle_timeout_ms"
        else:
            setting = "first_delta_timeout_ms, by default five times idle_timeout_ms"
        return Silence("timeout", f"The model sent nothing for {self._silence_ms / 1000:g} s ({setting}).")

    async def _stream(self, chunks: AsyncIterator[bytes], scope: trio.CancelScope, pacer: Pacer) -> None:
        """Read to the end, and move the deadline of `scope` on as the model shows life."""
        job = self._job
        reader = self._reader
        reply = self._reader.reply
        renew_at = -math.inf
        async for data in chunks:
            was_done = reader.done
            was_finished = reply.finish
            allowed_before = self._silence_ms
            frames = reader.feed(data)
            crowded = self._hand_on(frames)
            if job.meter.budgets and not reply.finish:  # A finished reply is paid for, so it is kept.
                await self._claim_the_output()
            if crowded:
                scope.deadline = job.deadline  # A slow owner is not an idle model.
                await job.listener.room()
            now = trio.current_time()
            alive = now > renew_at and self._shows_life(frames, now)
            if reader.done and not was_done:
                scope.deadline = now + EOF_WAIT
            elif reply.finish and not was_finished:
                scope.deadline = now + USAGE_WAIT
            elif not reply.finish and (crowded or alive or self._silence_ms != allowed_before):
                renew_at = now + job.deadlines.idle_timeout_ms / 1000 * IDLE_SLACK
                scope.deadline = min(job.deadline, renew_at + self._silence_ms / 1000)
            if job.published and not reply.finish:  # The first token never waits.
                behind = 2 * len(data) > READ_BYTES
                # So that a stream which waits does not hold its last read.
                data = b""
                frames = []
                await pacer.next_read(behind=behind)

    def _shows_life(self, frames: list[Frame], now: float) -> bool:
        """A keep-alive does only in a tool call: Claude sends nothing of an argument until it is whole."""
        if any(frame.parts for frame in frames):
            return True
        if self._calling_since is None:
            return False
        waited_ms = 1000 * (now - self._calling_since)
        return waited_ms + self._silence_ms < self._job.deadlines.call_timeout_ms

    async def _claim_the_output(self) -> None:
        """Raises, and so cuts the reply, once it no longer fits."""
        told = self._reader.opening_spend
        if told and told is not self._prompt:
            self._expect(told)
        await self._claim.grow_to(self._rate.for_request(self._prompt.input_tokens, self._output_tokens))

    def _hand_on(self, frames: list[Frame]) -> bool:
        """Count the frames and give them to the listener. True if it asks for a pause."""
        job = self._job
        tokens_before = self._output_tokens
        for frame in frames:
            for block, text in frame.parts:
                if text:
                    self._count(block, text)
                    job.published = True
                self._expect_more(block, text)
        if self._output_tokens > tokens_before:
            job.heard_at = trio.current_time()
        if job.meter.first_output_at is None and job.published and job.purpose == "generator":
            job.meter.first_output_at = trio.current_time()
        try:
            crowded = job.listener.take(frames)
        except RecursionError:  # JSON can be just shallow enough to read, and too deep to write.
            raise TurnwardError("bad_response", "The server sent JSON that is nested too deeply.") from None
        if self._reader.error:
            raise self._reader.error
        return crowded

    def _count(self, block: AnyBlock, text: str) -> None:
        tokens = max(1, estimate_tokens(text) - 1)
        self._output_tokens += tokens
        if block.stream == "reasoning":
            self._reasoning_tokens += tokens

    def _expect_more(self, block: AnyBlock, text: str) -> None:
        """Set how long the model may be silent after this part. It may work unseen for minutes."""
        deadlines = self._job.deadlines
        is_a_call = block.stream == "tool" or isinstance(block, Foreign)
        self._calling_since = trio.current_time() if is_a_call else None
        if is_a_call or self._hides_calls:
            self._silence_ms = max(deadlines.first_delta_timeout_ms, deadlines.idle_timeout_ms)
        elif block.stream == "reasoning" and not text:
            self._silence_ms = deadlines.first_delta_timeout_ms
        elif text:
            self._silence_ms = deadlines.idle_timeout_ms
