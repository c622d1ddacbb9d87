"""The answer that a text marks as its answer: in a box, after a label, or after `the answer is`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from turnward.actors.selector.answers import kinds
from turnward.actors.selector.answers.blocks import canonical_json, fenced_in
from turnward.actors.selector.answers.passages import (
    GIVES_UP,
    MAX_SENTENCE_CHARS,
    sentences_of,
    without_asides,
)
from turnward.actors.selector.answers.spelling import as_words, is_a_formula, plain
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

MOST_MARKS = 12
"""Only the last so many of each sort are read."""
_LONGEST_BOX = 2_000
_FEW_WORDS = 10

_TAG = re.compile(r"<((?:final_?)?answer)>([^<]{0,2000}(?:<[^<]{0,200}){0,8}?)</\1>", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"(?<!\\)[{}]")
_LABEL = re.compile(
    r"\banswers?\W{0,3}[:：]|\bfinal answer\W{0,5}\n|^[#* ]{0,9}answer[* ]{0,5}\n|答案\W{0,3}[:：]|答[:：]"
    r"|\b(?:(?:correct|right|best) (?:option|choice)|antwort|réponse|respuesta|resposta|ответ)\W{0,3}:"
    r"|^(?:####|A:) (?=\W?\d\S*\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_SAID = re.compile(
    r"\b(?:answers?|(?:correct|right|best) (?:option|choice))(?: to (?:the|this|your) \w+)?"
    r"[*_ ]{1,3}(?:is|are|(?:would|should|must) be)\b"
    r"|答案\W{0,3}[是为]|答え\s?は|\b(?:antwort (?:ist|lautet)|réponse est|respuesta es|resposta é)\b",
    re.IGNORECASE,
)
_NOT_ITS_OWN = re.compile(
    r"\b(?:this|that|your|an|wrong|incorrect|previous|(?:if|whether|suppose|assume) the) \Z", re.IGNORECASE
)
_OF_THE_ANSWER = re.compile(
    r"(?:(?:\w+ly|also|now|still|quite|very) )?"
    r"(?:not|correct|right|wrong|incorrect|valid|consistent|reasonable|accurate|clear|helpful|unique|verified"
    r"|confirmed|plausible|obvious|simple|straightforward|based|derived|obtained|found|given|shown|rounded"
    r"|expressed|calculated|supported|in the|above|below|what|complete)\b|正确|对的",
    re.IGNORECASE,
)
"""What follows `the answer is` may only describe it."""
_CORRECTION = re.compile(r"not [^\n]{1,40}?(?:,? but|[,;] it(?:'s| is)) ")
_LEAD_IN = re.compile(
    r"^(?:[\s:：_,]|\*(?! \S.*\n\* ))*(?:(?:as follows|the following|therefore|thus|indeed)\b[\s:.,]*)?"
)
_BEGINS_THE_WORK = re.compile(
    r"(?:let(?:'s| us| me)|to (?:find|solve|determine|answer)|first,|we need|step \d|here)\b", re.IGNORECASE
)
_GIVES_A_REASON = re.compile(
    r",? (?:because|since|which|as (?=it|the|we|shown))\b|[,;] (?:as|so|not|and not) | \((?=[a-z]+ )"
)
_LIST = re.compile(r"(?:(?:[-*•]|\d+[.)]) [^\n]{1,100}(?:\n[ \n]{0,8}|\Z)){2,}")
_ANOTHER_PART = re.compile(r"(?:^|\s)\W{0,3}(?:\([b-f]\)|[b-f]\)|(?i:part) \w)")
_MOVES_ON = re.compile(
    r"wait|actually|mistake|final|correct|answer|\bso\b|thus|therefore|hence|then|but", re.I
)


class _Mark(NamedTuple):
    start: int
    is_a_box: bool
    rest: str
    """What it marks. After a label, that runs to the end of the text."""


def marked_answer(text: str, prose: str, kind: AnswerKind) -> FinalAnswer | None:
    """That of the last mark which gives one. `prose` is the text with its code blanked out."""
    marks = sorted(_marks_in(text, prose), reverse=True)
    read = ((mark, _answer_at(mark, kind)) for mark in marks)
    found = ((mark, answer) for mark, answer in read if answer)
    for mark, answer in found:
        if mark.is_a_box and answer.form == "formula":  # After an option's letter, it is only working.
            return next((earlier for _, earlier in found if earlier.form == "option"), answer)
        return answer
    return None


def answer_after_a_marker(rest: str, kind: AnswerKind) -> FinalAnswer | None:
    """What follows the caller's own marker."""
    return _answer_at(_last_boxes(rest) or _Mark(0, False, _LEAD_IN.sub("", rest)), kind)


def _marks_in(text: str, prose: str) -> Iterator[_Mark]:
    for found in list(_TAG.finditer(prose))[-MOST_MARKS:]:
        yield _Mark(found.start(), False, text[found.start(2) : found.end(2)].strip())
    for found in list(_LABEL.finditer(prose))[-MOST_MARKS:]:
        yield _Mark(found.start(), False, _LEAD_IN.sub("", text[found.end() :]))
    for found in list(_SAID.finditer(prose))[-MOST_MARKS:]:
        rest = _LEAD_IN.sub("", text[found.end() :])
        if correction := _CORRECTION.match(rest):
            rest = rest[correction.end() :]
        if not (_NOT_ITS_OWN.search(prose[: found.start()][-20:]) or _OF_THE_ANSWER.match(rest[:80])):
            yield _Mark(found.start(), False, rest)
    if box := _last_boxes(prose):
        yield box


def _answer_at(mark: _Mark, kind: AnswerKind) -> FinalAnswer | None:
    rest = mark.rest
    if mark.is_a_box:
        return kinds.in_a_box(rest, kind)
    if kind == "auto" and (value := canonical_json(rest) or canonical_json(rest.partition("\n")[0])):
        return FinalAnswer.of(value)
    if rest.startswith(("```", "~~~")) and (blocks := fenced_in(rest)):
        return kinds.in_a_block(blocks[0], rest, kind)
    if listed := _LIST.match(rest):
        return _in_a_list(listed[0], kind)
    sentences = sentences_of(rest[: 2 * MAX_SENTENCE_CHARS])
    if not sentences or len(sentences[0]) > MAX_SENTENCE_CHARS:
        return None
    return _in_the_first_of(sentences, kind)


def _in_a_list(listed: str, kind: AnswerKind) -> FinalAnswer | None:
    """All its items are the answer. If they are numbered, so is their order."""
    items = [plain(item) for item in re.findall(r"^ *\S+ (.+)", listed, re.MULTILINE)]
    if listed[0].isdigit():
        return FinalAnswer.of("; ".join(map(as_words, items))) if kind in ("auto", "text") else None
    return kinds.as_it_stands(", ".join(items)[:MAX_SENTENCE_CHARS], kind)


def _in_the_first_of(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    """The sentence after a label, unless the label only heads the working."""
    first = sentences[0]
    if box := _last_boxes(first):
        return kinds.in_a_box(box.rest, kind)
    if first.rstrip("*").endswith((":", "：")) or _BEGINS_THE_WORK.match(first) or GIVES_UP.search(first):
        return None
    if kind == "text":
        return kinds.as_it_stands(plain(first), kind)
    clause = plain(_GIVES_A_REASON.split(first)[0]) or plain(first)
    if answer := kinds.exactly(plain(first), kind) or kinds.exactly(clause, kind):
        return answer
    if len(without_asides(sentences)) > 1 and len(clause.split()) > _FEW_WORDS:
        return None
    is_a_sentence = kind != "auto" or not is_a_formula(clause)
    answer = (kinds.stated_in(first, kind) if is_a_sentence else None) or kinds.as_it_stands(clause, kind)
    return answer and answer.written_as(first)


def _last_boxes(text: str) -> _Mark | None:
    """The last box, with those before it that are parts of one answer: two roots, or parts (a) and (b)."""
    boxes = list(_boxes(text))
    if not boxes:
        return None
    last_start, _, joined = boxes.pop()
    start = last_start
    seen = {joined}
    for earlier_start, earlier_end, content in reversed(boxes):
        gap = text[earlier_end:start]
        is_beside = len(gap) < 80 and not _MOVES_ON.search(gap)
        if not (is_beside or _ANOTHER_PART.search(gap)):
            break
        word = re.search(r" (?:or|and)\b", gap.replace("{", " "))
        variables = set(re.findall(r"(\w) ?=", text[max(0, earlier_start - 8) : start]))
        joint = word[0] if word and len(variables) < 2 else ","
        if content not in seen:
            joined = f"{content}{joint} {joined}"
        seen.add(content)
        start = earlier_start
    return _Mark(last_start, True, joined) if len(joined) <= _LONGEST_BOX else None


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each begins and ends, and what is in it."""
    for opening in list(_BOX.finditer(text))[-MOST_MARKS:]:
        depth = 1
        for brace in _BRACE.finditer(text, opening.end(), opening.end() + _LONGEST_BOX):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                if content := text[opening.end() : brace.start()].strip():
                    yield opening.start(), brace.end(), content
                break
