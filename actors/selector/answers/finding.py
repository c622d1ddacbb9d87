"""Where in a text its final answer is looked for, and in what order."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from turnward.actors.selector.answers import kinds
from turnward.actors.selector.answers.blocks import (
    Fenced,
    canonical_json,
    defines_something,
    fenced_in,
    is_a_program,
    last_json_in,
)
from turnward.actors.selector.answers.conclusion import FEW_WORDS, concluded
from turnward.actors.selector.answers.marked import answer_after_a_marker, marked_answer
from turnward.actors.selector.answers.passages import (
    MAX_SENTENCE_CHARS,
    sentences_of,
    without_asides,
    without_thinking,
)
from turnward.actors.selector.answers.spelling import plain
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

TAIL = 8_000
"""Unless it is code or JSON, an answer is looked for only this near the end."""
MAX_CHARS = 1_000_000
"""Of a longer text only the end is read, unless all of it is JSON."""
_BEGINS_AS_CODE = re.compile(r"def \w+\(|class \w+[:(]|import \w|from \S+ import |function \w+\(|#include")


def final_answer(text: str, after: str | None = None, kind: AnswerKind = "auto") -> FinalAnswer | None:
    """The answer that a text comes to. None if none stands out, or if the text lacks the marker `after`.

    For `math` it is what `auto` gives, and Math-Verify goes on from there.
    """
    kind = "auto" if kind == "math" else kind
    if after is None and kind in ("auto", "json") and (whole := canonical_json(text)):
        return FinalAnswer.of(whole)
    if after is not None:
        _, marker, text = text.rpartition(after)
        if not marker:
            return None
    text = without_thinking(text[-MAX_CHARS:])
    if kind == "code":
        return kinds.code_of(text)
    if kind == "json":
        return _json_of(text)
    if after is not None:
        return answer_after_a_marker(text[:TAIL], kind)
    blocks = fenced_in(text)
    prose = _without_programs(text, blocks)[-TAIL:]
    if answer := marked_answer(text[-TAIL:], prose, kind):
        return answer
    if kind == "auto" and (blocks or _BEGINS_AS_CODE.match(text) or re.search(r'\{\s*"', prose)):
        return _code_or_json_of(text, blocks, prose)
    introduction, _, last_line = prose.rpartition("\n")
    if kind == "auto" and introduction.rstrip().endswith(":") and (value := canonical_json(last_line)):
        return FinalAnswer.of(value)
    return concluded(without_asides(sentences_of(prose)), kind)


def expected_answers(text: str, kind: AnswerKind = "auto") -> list[FinalAnswer]:
    """The readings of an answer that is known to be right. It may be bare, or end a worked solution."""
    kind = "auto" if kind == "math" else kind
    text = text.strip()
    if kind in ("code", "json") or canonical_json(text) or fenced_in(text):
        return _distinct([final_answer(text, kind=kind)])
    if marked := marked_answer(text[-TAIL:], text[-TAIL:], kind):
        return [marked]
    if len(text) > MAX_SENTENCE_CHARS:
        return _distinct([final_answer(text, kind=kind) or kinds.in_full(text, "text")])
    readings = [kinds.as_it_stands(plain(text), kind), kinds.in_a_box(text, kind)]
    if len(text.split()) > FEW_WORDS or "\n" in text:
        readings.insert(0, final_answer(text, kind=kind))
    if len(sentences_of(text)) == 1:  # As a reply that gave these very words would be read.
        readings.append(answer_after_a_marker(text, kind))
    return _distinct(readings)


def answer_as_given(text: str, kind: AnswerKind) -> FinalAnswer | None:
    """What a caller's own function has found. Nothing more is looked for in it."""
    return kinds.in_full(text[:MAX_CHARS], "auto" if kind == "math" else kind)


def last_sentence(text: str) -> str:
    """Before the sign-off, if there is one."""
    sentences = without_asides(sentences_of(without_thinking(text[-TAIL:])))
    return sentences[-1] if sentences else ""


def _distinct(answers: Iterable[FinalAnswer | None]) -> list[FinalAnswer]:
    return list(dict.fromkeys(filter(None, answers)))


def _without_programs(text: str, blocks: list[Fenced]) -> str:
    """The text with spaces where its code was, so that all else keeps its place."""
    pieces = []
    position = 0
    for block in blocks:
        if block.language == "json" or (
            is_a_program(block) and (block.language or block.content.count("\n") > 1)
        ):
            pieces += [text[position : block.start], " " * (block.end - block.start)]
            position = block.end
    return "".join([*pieces, text[position:]])


def _code_or_json_of(text: str, blocks: list[Fenced], prose: str) -> FinalAnswer | None:
    """A program comes before what it prints."""
    if not blocks:
        return kinds.code_of(text) if _BEGINS_AS_CODE.match(text) else _json_of(text)
    programs = [block for block in blocks if is_a_program(block) and not canonical_json(block.content)]
    telling = max(programs, key=lambda block: len(block.content)) if programs else blocks[-1]
    answer = kinds.in_a_block(telling, text, "auto")
    result = kinds.stated_in(last_sentence(prose)[:MAX_SENTENCE_CHARS], "number")
    if answer and answer.form == "code" and result and not defines_something(text):  # It is the working.
        return replace(answer, detail=frozenset([result.value]), also=result.value)
    return answer


def _json_of(text: str) -> FinalAnswer | None:
    fenced = (canonical_json(block.content) for block in reversed(fenced_in(text)))
    value = canonical_json(text) or next(filter(None, fenced), None) or last_json_in(text)
    return FinalAnswer.of(value) if value else None
