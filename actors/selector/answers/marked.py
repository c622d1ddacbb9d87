"""The answer that a text marks as its answer: in a box, after a label, or after `the answer is`."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from turnward.actors.selector.answers import kinds
from turnward.actors.selector.answers.agreement import agree
from turnward.actors.selector.answers.blocks import canonical_json, fenced_in
from turnward.actors.selector.answers.passages import (
    CONCLUDES,
    GIVES_UP,
    MAX_SENTENCE_CHARS,
    is_a_statement,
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
    r"(?:\b(?:this|that|your|an|other|remaining|wrong|incorrect|previous|intuitive|tempting|naive|common"
    r'|(?:if|whether|suppose|assume|in|of|glance,?|(?:people|might|may) think) the) |")\Z',
    re.IGNORECASE,
)
_DOUBTS_IT = re.compile(r"^\W*(?:wait|actually|oops)\b|\blet me (?:recheck|reconsider)", re.I | re.MULTILINE)
_ADMITS_AN_ERROR = re.compile(
    r"\bi made an? (?:error|mistake)|\bthat(?:'s| is| was) (?:wrong|incorrect)", re.I
)
_IN_A_LATER_PART = re.compile(r"^\W{0,3}(?:\(?[b-f]\)|(?i:part) [b-fB-F2-9]\b)", re.MULTILINE)
_TAKES_IT_BACK = re.compile(
    r"\b(?:wait|actually|mistake|error|oops|correct(?:ion|ed)?|final|instead|sorry)\b", re.I
)
_OF_THE_ANSWER = re.compile(
    r"(?:(?:\w+ly|also|now|still|quite|very) )?"
    r"(?:not|correct|right|wrong|incorrect|valid|consistent|reasonable|accurate|clear|helpful|unique|verified"
    r"|confirmed|plausible|obvious|simple|straightforward|based|derived|obtained|found|given|shown|rounded"
    r"|expressed|calculated|supported|tricky|in the|above|below|what|complete)\b|正确|对的",
    re.IGNORECASE,
)
"""What follows `the answer is` may only describe it."""
_CORRECTION = re.compile(r"not [^\n]{1,40}?(?:,? but|[,;] it(?:'s| is)) ")
_LEAD_IN = re.compile(
    r"^(?:[\s:：_,]|(?<=\n)> |\*(?! \S.*\n\* ))*"
    r"(?:(?:as follows|the following|therefore|thus|indeed)\b[\s:.,]*)?"
)
_BEGINS_THE_WORK = re.compile(
    r"(?:let(?:'s| us| me)|to (?:find|solve|determine|answer)|first,|we need|step \d|here)\b", re.IGNORECASE
)
_GIVES_A_REASON = re.compile(
    r",? (?:because|since|which|as (?=it|the|we|shown))\b|[,;] (?:as|so|not|and not) "
    r"| \((?!or )(?=\w[^()]*\)\W*\Z)"
)
_LIST = re.compile(r"(?:(?:[-*•]|\d+[.)]|\(?[a-f]\)|\w{1,9} ?=) [^\n]{1,100}(?:\n[ \n]{0,8}|\Z)){2,}")
_ANOTHER_PART = re.compile(r"(?:^|\s)\W{0,3}(?:\([b-f]\)|[b-f]\)|(?i:part) \w)")
_MOVES_ON = re.compile(
    r"wait|actually|mistake|final|correct|answer|\bso\b|thus|therefore|hence|then|but", re.I
)


class _Mark(NamedTuple):
    start: int
    how: Literal["box", "label", "said"]
    rest: str
    """What it marks. After a label, that runs to the end of the text."""


def marked_answer(text: str, prose: str, kind: AnswerKind) -> FinalAnswer | None:
    """That of the last mark which is more than a remark. `prose` is the text with its code blanked out."""
    standing: tuple[_Mark, FinalAnswer] | None = None
    for mark in sorted(_marks_in(text, prose)):
        answer = _answer_at(mark, kind)
        if not answer or (standing and _is_only_a_remark(mark, answer, *standing, prose)):
            continue
        if standing and _are_parts(standing[0], mark, prose) and not agree(standing[1], answer):
            answer = FinalAnswer.of(f"{standing[1].shown}; {answer.shown}")
        standing = (mark, answer)
    return _unless_taken_back(standing[1], prose[standing[0].start :], kind) if standing else None


def _are_parts(earlier: _Mark, mark: _Mark, prose: str) -> bool:
    """Boxes are joined as they are found."""
    return mark.how == earlier.how != "box" and bool(
        _IN_A_LATER_PART.search(prose, earlier.start, mark.start)
    )


def _unless_taken_back(answer: FinalAnswer, rest: str, kind: AnswerKind) -> FinalAnswer | None:
    """A text may doubt its answer, and come to another that it does not mark."""
    has_erred = _ADMITS_AN_ERROR.search(rest)
    if not (has_erred or _DOUBTS_IT.search(rest)):
        return answer
    sentences = without_asides(sentences_of(rest))
    later = kinds.stated_in(sentences[-1][:MAX_SENTENCE_CHARS], kind) if len(sentences) > 1 else None
    if has_erred:
        return later
    return None if later and later.form == answer.form and not agree(later, answer) else answer


def _is_only_a_remark(
    mark: _Mark, answer: FinalAnswer, earlier: _Mark, first: FinalAnswer, prose: str
) -> bool:
    """As `the answer is positive` is after a box, and a boxed formula after an option's letter."""
    if _TAKES_IT_BACK.search(prose[earlier.start + 8 : mark.start + 8]):
        return False
    if mark.how != "said":
        return mark.how == "box" and answer.form == "formula" and first.form == "option"
    leading_up = re.split(r"[.!?\n]", prose[: mark.start][-200:])[-1]
    if re.match(r"\w+ would be", prose[mark.start :]) or (answer.form == "words" and first.form != "words"):
        return True
    return earlier.how != "said" and not CONCLUDES.match(leading_up)


def answer_after_a_marker(rest: str, kind: AnswerKind) -> FinalAnswer | None:
    """What follows the caller's own marker."""
    return _answer_at(_last_boxes(rest) or _Mark(0, "label", _LEAD_IN.sub("", rest)), kind)


def _marks_in(text: str, prose: str) -> Iterator[_Mark]:
    for found in list(_TAG.finditer(prose))[-MOST_MARKS:]:
        yield _Mark(found.start(), "label", text[found.start(2) : found.end(2)].strip())
    for found in _own(_LABEL, prose):
        yield _Mark(found.start(), "label", _LEAD_IN.sub("", text[found.end() :]))
    for found in _own(_SAID, prose):
        rest = _LEAD_IN.sub("", text[found.end() :])
        if correction := _CORRECTION.match(rest):
            rest = rest[correction.end() :]
        if not _OF_THE_ANSWER.match(rest[:80]):
            yield _Mark(found.start(), "said", rest)
    if box := _last_boxes(prose):
        yield box


def _own(pattern: re.Pattern[str], prose: str) -> list[re.Match[str]]:
    """The last places where the text speaks of its own answer, and not of some other."""
    places = list(pattern.finditer(prose))[-MOST_MARKS:]
    return [found for found in places if not _NOT_ITS_OWN.search(prose[: found.start()][-20:])]


def _answer_at(mark: _Mark, kind: AnswerKind) -> FinalAnswer | None:
    rest = mark.rest
    if mark.how == "box":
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
    """All its items are the answer. Unless they have bullets, so is their order."""
    lines = [line.strip() for line in listed.splitlines() if line.strip()]
    if listed[0] in "-*•":
        return kinds.as_it_stands(", ".join(plain(line[1:]) for line in lines)[:MAX_SENTENCE_CHARS], kind)
    if len({line.partition("=")[0].strip() for line in lines}) == 1:  # They are steps to one value.
        return kinds.as_it_stands(plain(lines[-1]), kind)
    return (
        FinalAnswer.of("; ".join(as_words(plain(line)) for line in lines))
        if kind in ("auto", "text")
        else None
    )


def _in_the_first_of(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    """The sentence after a label, unless the label only heads the working."""
    first, *rest = without_asides(sentences) or sentences
    if box := _last_boxes(first):
        return kinds.in_a_box(box.rest, kind)
    if first.rstrip("*").endswith((":", "：")) or _BEGINS_THE_WORK.match(first) or GIVES_UP.search(first):
        return None
    if kind == "text":
        return kinds.as_it_stands(plain(first), kind)
    clause = plain(_GIVES_A_REASON.split(first)[0]) or plain(first)
    if answer := kinds.exactly(plain(first), kind) or kinds.exactly(clause, kind):
        return answer
    is_a_sentence = kind != "auto" or not is_a_formula(clause)
    answer = (kinds.stated_in(first, kind) if is_a_sentence else None) or kinds.as_it_stands(clause, kind)
    goes_on_working = (
        is_a_sentence and is_a_statement(clause) and any(re.search(r"\d", later) for later in rest)
    )
    if not answer or (answer.form != "option" and "**" not in first[1:-2] and goes_on_working):
        return None
    return None if rest and len(clause.split()) > _FEW_WORDS else answer.written_as(first)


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
    return _Mark(last_start, "box", joined) if len(joined) <= _LONGEST_BOX else None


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
