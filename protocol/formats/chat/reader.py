"""Reads a server's stream in Chat Completions: text, reasoning, tool calls and unknown fields."""

import re
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from turnward.protocol import codec
from turnward.protocol.codec import drop_none, without
from turnward.protocol.conversation import Declined, Stream, Text, Thought, ToolUse
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import Frame, Part, Reader, TokenCount
from turnward.protocol.formats.call_ids import new_id
from turnward.protocol.formats.charges import charges_in
from turnward.protocol.formats.failures import stream_failure
from turnward.protocol.message import Opaque
from turnward.protocol.results import Spend

_MARKS = re.compile(rb'\\.|["{}]', re.DOTALL)
_NESTING = {b"{": 1, b"}": -1}


class _Function(Struct):
    name: str | None = None
    arguments: str | Opaque | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Open:
    """A call whose arguments are arriving. Each byte is scanned once to learn whether they have closed."""

    def __init__(self, call: ToolUse) -> None:
        self.call = call
        self.arguments = bytearray()
        self._scanned = 0
        self._depth = 0
        self._in_string = False

    def has_closed(self) -> bool:
        for mark in _MARKS.finditer(self.arguments, self._scanned):
            self._scanned = mark.end()
            if mark[0] == b'"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += _NESTING.get(mark[0], 0)
        if not self.arguments.endswith(b"\\"):  # Otherwise what it escapes is still to come.
            self._scanned = len(self.arguments)
        return self._depth == 0 and not self._in_string


class Fragments:
    """Puts tool calls together from their fragments, which servers number and label in every way."""

    def __init__(self) -> None:
        self._open: dict[int | None, _Open] = {}

    def all_whole(self) -> bool:
        return all(_is_json(held.arguments) for held in self._open.values())

    def add(self, fields: Opaque) -> Part:
        fragment = msgspec.convert(fields, _Fragment)
        function = fragment.function or _Function()
        text = function.arguments
        if isinstance(text, dict):
            text = msgspec.json.encode(text).decode()
        held = self._open.get(fragment.index)
        if not held or _starts_another(fragment, text or "", held):
            held = _Open(ToolUse(id=new_id(), name="", origin="chat"))
            self._open[fragment.index] = held
            self._open[None] = held  # A fragment with no index belongs to the latest call.
        call = held.call
        call.id = fragment.id or call.id
        call.name = function.name or call.name
        call.native |= drop_none(**without(fields, "index", "id", "type", "function"))
        held.arguments.extend((text or "").encode())
        return Part(call, text or "")


def _starts_another(fragment: _Fragment, text: str, held: _Open) -> bool:
    """Gemini sends no index, and some servers give every call the same one, or every fragment a new id."""
    new_id = bool(fragment.id) and fragment.id != held.call.id
    if fragment.index is None and fragment.id:
        return new_id
    if not (fragment.function and fragment.function.name):
        return False
    if not (new_id or fragment.index is None or text.lstrip().startswith("{")):
        return False
    return held.arguments[-64:].rstrip().endswith(b"}") and held.has_closed() and _is_json(held.arguments)


def _is_json(text: bytearray) -> bool:
    with suppress(TurnwardError):
        return bool(codec.decode(text, Raw))
    return False


class _Pieces(list[str]):
    """Not yet known to be text in pieces, or a label that each chunk repeats."""


def absorb(whole: Opaque, part: Opaque) -> None:
    """Add a delta's fields that we do not know to `whole`, for a client that wants the reply whole."""
    for key, value in part.items():
        held = whole.get(key)
        if isinstance(value, str):
            if not isinstance(held, _Pieces):
                held = _Pieces()
                whole[key] = held
            if value:
                held.append(value)
        elif isinstance(value, dict):
            if not isinstance(held, dict):
                held = {}
                whole[key] = held
            absorb(held, value)
        elif type(value) is list and type(held) is list:
            held += value
        elif value is not None:
            whole[key] = value


def settled(whole: Any) -> Any:
    """What `absorb` has gathered, as plain values."""
    if isinstance(whole, _Pieces):
        return whole[0] if len(set(whole)) == 1 else "".join(whole)
    if isinstance(whole, dict):
        return {key: settled(value) for key, value in whole.items()}
    return whole


OPEN = "<think>"
CLOSE = "</think>"
_MAX_LEADING_SPACE = 64


class ThinkSplitter:
    """Parts the reasoning that a server left in the answer. Only a `<think>` that opens the reply counts."""

    def __init__(self, opened: bool = False) -> None:
        """`opened` is for a model whose prompt ends with the opening tag."""
        self._state: Literal["start", "reasoning", "answer"] = "start"
        self._opened = opened
        self._held = ""

    def feed(self, text: str) -> list[tuple[Stream, str]]:
        if self._state == "answer":
            return [("answer", text)]
        text = self._held + text
        self._held = ""
        if self._state == "start":
            head = text[:_MAX_LEADING_SPACE].lstrip() + text[_MAX_LEADING_SPACE:]
            if head.startswith(OPEN):
                self._state = "reasoning"
                text = head.removeprefix(OPEN)
            elif OPEN.startswith(head):
                self._held = text
                return []
            elif self._opened:
                self._state = "reasoning"
            else:
                self._state = "answer"
                return [("answer", text)]
        thought, closed, answer = text.partition(CLOSE)
        if closed:
            self._state = "answer"
        elif (cut := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[cut:]):
            self._held = thought[cut:]
            thought = thought[:cut]
        pieces: list[tuple[Stream, str]] = [("reasoning", thought), ("answer", answer)]
        return [piece for piece in pieces if piece[1]]

    def flush(self) -> list[tuple[Stream, str]]:
        held = self._held
        self._held = ""
        stream: Stream = "reasoning" if self._state == "reasoning" else "answer"
        return [(stream, held)] if held else []


_FINISHES = {"eos": "stop", "eos_token": "stop"}
_THOUGHT_FIELDS = ("reasoning_content", "reasoning")
_KNOWN = {"role", "content", "refusal", "tool_calls", "reasoning_details", *_THOUGHT_FIELDS}


class _ContentPart(Struct):
    """A part of a delta's content, which Mistral sends as a list."""

    type: str
    text: str = ""
    thinking: "list[_ContentPart]" = []


class _Groq(Struct):
    error: str | None = None


class _Delta(Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Opaque] | None = None
    tool_calls: list[Opaque] | None = None


class _Choice(Struct):
    delta: Opaque | None = None
    logprobs: dict[str, Raw] | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None


class _Usage(Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    total_tokens: TokenCount | None = None
    prompt_cache_hit_tokens: TokenCount | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    x_groq: _Groq | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class ChatReader(Reader):
    """Reads a stream of chunks.

    A frame that is only text has the kind `content`, and is passed on untouched.
    """

    format = "chat"

    def __init__(self, opens_thinking: bool = False) -> None:
        super().__init__()
        self.reply.native = {"head": {}, "choice": {}, "message": {}, "logprobs": {}, "usage": None}
        self._text = Text()
        self._thought = Thought(origin="chat")
        self._declined = Declined()
        self._think = ThinkSplitter(opens_thinking)
        self._fragments = Fragments()
        self._first = True
        self._said = False

    def read(self, name: str, payload: bytes) -> Frame | None:
        if payload == b"[DONE]":
            self.done = True
            if not self.reply.finish and self._said and self._fragments.all_whole():
                self.reply.finish = "stop"
            return None
        chunk = _decode(payload)
        if chunk.error or chunk.object == "error":
            raise stream_failure(payload)
        if chunk.x_groq and chunk.x_groq.error:
            raise stream_failure(msgspec.json.encode({"error": {"message": chunk.x_groq.error}}))
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if choice.finish_reason == "error":
            raise TurnwardError("bad_finish", "The server ended the reply with finish_reason 'error'.")
        plain = choice.delta and not (chunk.usage or choice.finish_reason)
        if self._first or not plain:
            self._note_the_rest(chunk, payload)
        if choice.finish_reason:
            self.reply.finish = _FINISHES.get(choice.finish_reason, choice.finish_reason)
        if choice.logprobs:
            self._note_logprobs(choice.logprobs)
        fields = choice.delta or {}
        if not fields.keys() <= _KNOWN and (unknown := drop_none(**without(fields, *_KNOWN))):
            absorb(self.reply.native["message"], unknown)
        delta = msgspec.convert(fields, _Delta)
        if delta.content or delta.tool_calls:
            self._said = True
        kind = "content" if plain and delta.content and not delta.tool_calls else ""
        return Frame(self._parts(delta), payload, kind)

    def flush(self) -> list[Frame]:
        """Also the text that was held back as a possible tag."""
        frames = [*super().flush(), Frame(self._split(self._think.flush()), kind="held")]
        if details := self._thought.native.get("reasoning_details"):
            details[:] = _joined_details(details)
        return frames

    def _parts(self, delta: _Delta) -> list[Part]:
        parts = []
        if thought := delta.reasoning_content or delta.reasoning:
            self._thought.native["field"] = "reasoning_content" if delta.reasoning_content else "reasoning"
            parts.append(Part(self._thought, thought))
        if delta.reasoning_details:
            self._thought.native.setdefault("reasoning_details", []).extend(delta.reasoning_details)
            parts.append(Part(self._thought, ""))
        if isinstance(delta.content, list):
            for part in delta.content:
                parts += [Part(self._thought, inner.text) for inner in part.thinking]
                if part.type == "text":
                    parts.append(Part(self._text, part.text))
        elif delta.content:
            parts += self._split(self._think.feed(delta.content))
        if delta.refusal:
            parts.append(Part(self._declined, delta.refusal))
        for fragment in delta.tool_calls or ():
            parts.append(self._fragments.add(fragment))
        return parts

    def _split(self, pieces: list[tuple[Stream, str]]) -> list[Part]:
        parts = []
        for stream, text in pieces:
            if stream == "reasoning":
                self._thought.native["field"] = "content"
            parts.append(Part(self._text if stream == "answer" else self._thought, text))
        return parts

    def _note_the_rest(self, chunk: _Chunk, payload: bytes) -> None:
        fields = msgspec.json.decode(payload)
        native = self.reply.native
        self._first = False
        native["head"] |= {key: value for key, value in without(fields, "choices", "usage").items() if value}
        if chunk.choices:
            native["choice"] |= without(fields["choices"][0], "delta", "logprobs")
        if chunk.usage:
            native["usage"] = fields["usage"]
            self.reply.spend = _spend(chunk.usage) or self.reply.spend
            self.charges = charges_in(fields["usage"], native["head"].get("service_tier"))

    def _note_logprobs(self, logprobs: dict[str, Raw]) -> None:
        for name, raw in logprobs.items():
            if name == "content":
                self.reply.logprobs += msgspec.json.decode(raw, type=list[Raw] | None) or ()
            else:
                absorb(self.reply.native["logprobs"], {name: msgspec.json.decode(raw)})


def _joined_details(pieces: list[Opaque]) -> list[Opaque]:
    """OpenRouter streams a block in pieces, and its signature holds only for the whole."""
    blocks: list[Opaque] = []
    for (kind, _), group in groupby(pieces, lambda piece: (piece.get("type"), piece.get("index"))):
        first, *rest = group
        if kind == "reasoning.text" and rest:
            later = {key: value for piece in rest for key, value in piece.items() if value}
            text = "".join(str(piece.get("text") or "") for piece in (first, *rest))
            blocks.append(first | later | {"text": text})
        else:
            blocks += [first, *rest]
    return blocks


def spend_in(usage: Opaque) -> Spend | None:
    return _spend(msgspec.convert(usage, _Usage))


def _spend(usage: _Usage) -> Spend | None:
    prompt = usage.prompt_tokens
    completion = usage.completion_tokens
    if prompt is None or completion is None or min(prompt, completion) < 0:
        return None
    read = usage.prompt_tokens_details or _Details()
    written = usage.completion_tokens_details or _Details()
    # Gemini and xAI count their thinking only in the total.
    output = max(completion, (usage.total_tokens or 0) - prompt)
    return Spend(
        calls=1,
        input_tokens=prompt,
        output_tokens=output,
        cached_tokens=usage.prompt_cache_hit_tokens or read.cached_tokens or 0,
        reasoning_tokens=written.reasoning_tokens or output - completion,
        cache_write_tokens=read.cache_write_tokens or 0,
    )
