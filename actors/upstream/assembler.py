"""Turns the chunks of a streamed chat completion into deltas, and at last into a Completion."""

from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from turnward.actors.upstream.failures import failure_of
from turnward.actors.upstream.sse import SseParser
from turnward.actors.upstream.think import ThinkSplitter
from turnward.protocol import codec
from turnward.protocol.chat import Completion, Function, Opaque, Stream, Token, ToolCall
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Spend

GOOD_FINISH = {"stop", "length", "tool_calls"}
MAX_TOOL_CALLS = 128
MAX_LOGPROB_TOKENS = 4_096
"""A score is at the end of its reply, so earlier tokens can go."""
_Tokens = Annotated[int, Meta(ge=-(2**53), le=2**53)]


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallFragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Opaque | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Opaque] | None = None
    tool_calls: list[_CallFragment] | None = None


class _Logprobs(Struct):
    content: list[Token] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: _Tokens | None = None
    reasoning_tokens: _Tokens | None = None


class _Usage(Struct):
    prompt_tokens: _Tokens | None = None
    completion_tokens: _Tokens | None = None
    prompt_cache_hit_tokens: _Tokens | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Piece(NamedTuple):
    """The text of one chunk, and the chunk as it came."""

    texts: list[tuple[Stream, str]]
    raw: bytes


class Assembler:
    def __init__(self, max_chars: int) -> None:
        self.finish_reason: str | None = None
        self.spend: Spend | None = None
        self.done = False
        self.error: TurnwardError | None = None
        """Kept, not raised, so that the text before it in the same read is still delivered."""
        self._max_chars, self._chars = max_chars, 0
        self._head = b""
        self._sse, self._think = SseParser(), ThinkSplitter()
        # As UTF-8: a string for each token would take ten times the memory.
        self._texts: dict[Stream, bytearray] = {"answer": bytearray(), "reasoning": bytearray()}
        self._details: list[Opaque] = []
        self._calls: list[ToolCall] = []
        self._open: dict[int | None, ToolCall] = {}
        self._tokens: list[Token] = []

    def feed(self, data: bytes) -> list[Piece]:
        pieces, self._head = [], self._head or data[:64]
        try:
            for payload in self._sse.feed(data):
                if payload == b"[DONE]":
                    self.done = True
                elif not self.done:
                    pieces.append(Piece(self._keep(self._read(payload)), payload))
        except TurnwardError as error:
            self.error = error
        return pieces

    def flush(self) -> list[Piece]:
        """At the end of the body: a last line with no newline, and text held back as a possible tag."""
        return [*self.feed(b"\n"), Piece(self._keep(self._think.flush()), b"")]

    def completion(self, *, any_finish: bool = False) -> Completion:
        reason = self.finish_reason
        if reason is None and self._head.lstrip().startswith(b"<"):
            raise TurnwardError("bad_response", "The server sent a web page. Should `base_url` end in /v1?")
        if reason is None:
            raise TurnwardError("upstream_unavailable", "The stream ended with no finish_reason.")
        if reason not in GOOD_FINISH and not (any_finish and reason != "error"):
            raise TurnwardError("bad_finish", f"The server ended the reply with finish_reason {reason!r}.")
        whole = reason in ("stop", "tool_calls")
        if self._calls and not whole and not any_finish:
            raise TurnwardError("cut_tool_call", "The output limit cut a tool call, so it was not run.")
        return Completion(
            text=self._texts["answer"].decode(),
            reasoning=self._texts["reasoning"].decode(),
            reasoning_details=self._details,
            tool_calls=self._calls if whole else [],
            tokens=self._tokens,
            finish_reason=reason,
        )

    def _keep(self, texts: list[tuple[Stream, str]]) -> list[tuple[Stream, str]]:
        for stream, text in texts:
            if stream != "tool":
                self._texts[stream] += text.encode()
            self._chars += len(text)
        if self._chars > self._max_chars:
            raise TurnwardError("too_large", f"The reply passed limits.reply_chars ({self._max_chars}).")
        return texts

    def _read(self, payload: bytes) -> list[tuple[Stream, str]]:
        try:
            chunk = _decode(payload)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise TurnwardError("bad_response", f"The server sent an unreadable chunk: {error}") from None
        if chunk.error or chunk.object == "error":
            raise TurnwardError.of(failure_of(None, payload.decode(errors="replace"), {}, 0))
        if chunk.usage:
            self.spend = _spend(chunk.usage) or self.spend
        if not chunk.choices:
            return []
        choice = chunk.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        if choice.logprobs and choice.logprobs.content:
            self._tokens += choice.logprobs.content
            del self._tokens[:-MAX_LOGPROB_TOKENS]
        texts: list[tuple[Stream, str]] = []
        if delta := choice.delta:
            if thought := delta.reasoning_content or delta.reasoning:
                texts.append(("reasoning", thought))
            if delta.reasoning_details:
                self._details += delta.reasoning_details
                self._chars += sum(len(str(v)) for part in delta.reasoning_details for v in part.values())
            if delta.content:
                texts += self._think.feed(delta.content)
            for fragment in delta.tool_calls or ():
                texts.append(("tool", self._add(fragment)))
        return texts

    def _add(self, fragment: _CallFragment) -> str:
        function, call = fragment.function or _Function(), self._open.get(fragment.index)
        if not call or _starts_another(fragment, call):
            call = self._open[fragment.index] = ToolCall(f"call_{len(self._calls)}", Function("", ""))
            self._calls.append(call)
            self._open[None] = call
        if len(self._calls) > MAX_TOOL_CALLS:
            raise TurnwardError("too_large", f"The reply has more than {MAX_TOOL_CALLS} tool calls.")
        call.id = fragment.id or call.id
        call.extra_content = fragment.extra_content or call.extra_content
        call.function.name = function.name or call.function.name
        call.function.arguments += function.arguments or ""
        return function.arguments or ""


def _starts_another(fragment: _CallFragment, call: ToolCall) -> bool:
    """Gemini sends no index, and some servers give every call the same one, or every fragment a new id."""
    new_id = bool(fragment.id) and fragment.id != call.id
    if fragment.index is None and fragment.id:
        return new_id
    if not (fragment.function and fragment.function.name and (new_id or fragment.index is None)):
        return False
    with suppress(TurnwardError):
        return (
            call.function.arguments.rstrip().endswith("}")
            and codec.decode(call.function.arguments, Any) is not None
        )
    return False


def _spend(usage: _Usage) -> Spend | None:
    if usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    if min(usage.prompt_tokens, usage.completion_tokens) < 0:
        return None
    cached = usage.prompt_cache_hit_tokens or (usage.prompt_tokens_details or _Details()).cached_tokens
    reasoning = (usage.completion_tokens_details or _Details()).reasoning_tokens
    return Spend(1, usage.prompt_tokens, usage.completion_tokens, cached or 0, reasoning or 0)
