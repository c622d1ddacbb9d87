"""Which of the things that a text says is its final answer."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from turnward.actors.selector.answers import reading
from turnward.actors.selector.answers.blocks import (
    Fenced,
    canonical_code,
    canonical_json,
    code_in,
    fenced_in,
    is_a_program,
    last_json_in,
)
from turnward.actors.selector.answers.passages import (
    MAX_SENTENCE_CHARS,
    AnswerClaim,
    after_the_lead_in,
    claims_in,
    last_boxes,
    sentences_of,
    without_asides,
    without_thinking,
)
from turnward.actors.selector.answers.spelling import as_words, plain
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

TAIL = 8_000
"""Unless it is code or JSON, an answer is looked for only this near the end."""
MAX_CHARS = 1_000_000
"""Of a longer text only the end is read, unless all of it is JSON."""
_FEW_WORDS = 5
_Reader = Callable[[str], FinalAnswer | None]

_OF_A_PHRASE: dict[AnswerKind, list[_Reader]] = {
    "auto": [reading.option_in_a_phrase, reading.number_in_a_phrase, reading.yes_or_no],
    "number": [reading.number_in_a_phrase],
    "choice": [reading.option_in_a_phrase],
}
_OF_A_SENTENCE: dict[AnswerKind, list[_Reader]] = {
    "auto": [reading.option_in_a_sentence, reading.number_in_a_sentence, reading.name_in_a_sentence],
    "number": [reading.number_in_a_sentence],
    "choice": [partial(reading.option_in_a_sentence, any_letter=True)],
}
_ABOUT_THE_ANSWER = re.compile(
    r"(?:(?:\w+ly|also|now|still|quite|very) )?(?:not|correct|right|wrong|incorrect|valid|consistent|reasonable|"
    r"accurate|clear|helpful|unique|verified|confirmed|plausible|obvious|simple|straightforward|based|derived|"
    r"obtained|found|given|shown|rounded|expressed|calculated|supported|in the|above|below|what|complete)\b|正确|对的",
    re.IGNORECASE,
)
_BEGINS_THE_WORK = re.compile(
    r"(?:let(?:'s| us| me)|to (?:find|solve|determine|answer)|first,|we need|step \d|here)\b", re.I
)
_GIVES_UP = re.compile(
    r"\bi (?:do not|don't|cannot|can't|am not|am unable|couldn't)|\bi'm (?:not|sorry|unable)|\bas an ai\b|"
    r"^(?:sorry|not sure|no idea)\b|不知道|抱歉",
    re.IGNORECASE,
)


def final_answer(text: str, after: str | None = None, kind: AnswerKind = "auto") -> FinalAnswer | None:
    """The answer that a text comes to. None if none stands out, or if the text lacks the marker `after`.

    For `math` it is what `auto` gives. `flows/answers.py` has Math-Verify go on from there.
    """
    kind = "auto" if kind == "math" else kind
    if after is None and kind in ("auto", "json") and (whole := canonical_json(text)):
        return FinalAnswer.of(whole)
    text = without_thinking(text[-MAX_CHARS:])
    if after is not None:
        _, marker, text = text.rpartition(after)
        if not marker:
            return None
    if kind == "code":
        return _code(text)
    if kind == "json":
        return _json(text)
    if after is not None:
        return _marked(text[:TAIL], kind)
    blocks = fenced_in(text)
    tail = text[-TAIL:]
    claimed = _claimed(claims_in(tail, _without_programs(text, blocks)[-TAIL:]), kind)
    return claimed or _unclaimed(text, blocks, kind)


def expected_answers(text: str, kind: AnswerKind = "auto") -> list[FinalAnswer]:
    """The readings of an answer that is known to be right. It may be bare, or the end of a worked solution."""
    kind = "auto" if kind == "math" else kind
    text = text.strip()
    if kind in ("code", "json") or canonical_json(text) or "```" in text:
        return _found([final_answer(text, kind=kind)])
    if claimed := _claimed(claims_in(text[-TAIL:], text[-TAIL:]), kind):
        return [claimed]
    if len(text) > MAX_SENTENCE_CHARS or "\n" in text:
        return _found([final_answer(text, kind=kind) or _words(plain(text[:TAIL]), kind)])
    readings = [_phrase(text, kind), _boxed(text, kind)]
    if len(text.split()) > _FEW_WORDS:
        readings.append(final_answer(text, kind=kind))
    return _found(readings)


def concluding_words(text: str, after: str | None) -> str:
    """The end of a text, without its sign-off. A formula in it may be an answer that nothing marks."""
    text = without_thinking(text[-TAIL:])
    if after is not None and after not in text:
        return ""
    sentences = without_asides(sentences_of(text))
    return sentences[-1] if sentences else ""


def _found(answers: Iterable[FinalAnswer | None]) -> list[FinalAnswer]:
    return list(dict.fromkeys(filter(None, answers)))


def _first(readers: Sequence[_Reader], text: str) -> FinalAnswer | None:
    return next(filter(None, (read(text) for read in readers)), None)


def _code(text: str) -> FinalAnswer | None:
    code = canonical_code(code_in(text))
    return FinalAnswer(code, code, "code") if code else None


def _json(text: str) -> FinalAnswer | None:
    fenced = (canonical_json(block.content) for block in reversed(fenced_in(text)))
    value = canonical_json(text) or next(filter(None, fenced), None) or last_json_in(text)
    return FinalAnswer.of(value) if value else None


def _without_programs(text: str, blocks: list[Fenced]) -> str:
    """The text with spaces where its code was, so that all else keeps its place."""
    pieces = []
    position = 0
    for block in blocks:
        if is_a_program(block) and (block.language or block.content.count("\n") > 1):
            pieces += [text[position : block.start], " " * (block.end - block.start)]
            position = block.end
    return "".join([*pieces, text[position:]])


def _claimed(claims: list[AnswerClaim], kind: AnswerKind) -> FinalAnswer | None:
    """The last claim that gives an answer. A box of working that follows an option's letter is an aside."""
    answers = ((claim, answer) for claim in claims if (answer := _of_a_claim(claim, kind)))
    last, answer = next(answers, (None, None))
    if last and answer and last.how == "box" and answer.form == "formula":
        _, earlier = next(answers, (None, None))
        return earlier if earlier and earlier.form == "option" else answer
    return answer


def _of_a_claim(claim: AnswerClaim, kind: AnswerKind) -> FinalAnswer | None:
    if claim.how == "box":
        return _boxed(claim.rest, kind)
    if claim.how == "said" and _ABOUT_THE_ANSWER.match(claim.rest):
        correction = re.search(r"^not [^\n]{1,40}?(?:,? but|[,;] it(?:'s| is)) ", claim.rest)
        return _after_a_label(claim.rest[correction.end() :], kind) if correction else None
    return _after_a_label(claim.rest, kind)


def _marked(rest: str, kind: AnswerKind) -> FinalAnswer | None:
    """What follows the caller's own marker."""
    box = last_boxes(rest)
    return _boxed(box.rest, kind) if box else _after_a_label(after_the_lead_in(rest), kind)


def _boxed(content: str, kind: AnswerKind) -> FinalAnswer | None:
    """In mathematics a comma is no decimal point, and an exclamation mark is a factorial."""
    if kind == "auto" and (value := canonical_json(content)):
        return FinalAnswer.of(value)
    phrase = re.sub(r"(?<=\d),(?=\d\d?\b)", ", ", plain(content))
    if content.endswith("!") and not phrase.endswith("!"):
        phrase += "!"
    answer = _first(_OF_A_PHRASE.get(kind, []), phrase) or _words(phrase, kind)
    return answer and answer.written_as(content)


def _after_a_label(rest: str, kind: AnswerKind) -> FinalAnswer | None:
    if kind == "auto" and (value := canonical_json(rest) or canonical_json(rest.partition("\n")[0])):
        return FinalAnswer.of(value)
    blocks = fenced_in(rest)
    if blocks and not rest[: blocks[0].start].strip():
        return _in_a_block(rest, blocks[0], kind)
    if items := _listed(rest):
        return _phrase(", ".join(items), kind)
    sentences = sentences_of(rest[: 4 * MAX_SENTENCE_CHARS])
    if not sentences or len(sentences[0]) > MAX_SENTENCE_CHARS:
        return None
    first = sentences[0]
    if box := last_boxes(first):
        return _boxed(box.rest, kind)
    if first.rstrip("*").endswith((":", "：")) or _BEGINS_THE_WORK.match(first) or _GIVES_UP.search(first):
        return None
    goes_on_reasoning = len(without_asides(sentences)) > 1 and len(first.split()) > 2 * _FEW_WORDS
    if goes_on_reasoning and not _first(_OF_A_PHRASE.get(kind, []), plain(_main_clause(first))):
        return None
    return _phrase(first, kind, may_be_a_sentence=True)


def _listed(rest: str) -> list[str]:
    """The items of a list with bullets or numbers. Its first is not the whole answer."""
    found = re.match(
        r"(?:(?:[-*•]|\d+[.)]) [^\n]{1,100}(?:\n[ \n]{0,8}|\Z)){2,}",
        f"- {rest}" if _lost_its_star(rest) else rest,
    )
    if not found:
        return []
    items = re.findall(r"^ *(\S+) (.+)", found[0], re.MULTILINE)
    return [f"{mark} {item}" if mark[0].isdigit() else item for mark, item in items]


def _lost_its_star(rest: str) -> bool:
    """A lead-in takes asterisks with it, and one of them may have been a bullet."""
    return bool(re.match(r"[^\n]+\n\* ", rest))


def _main_clause(sentence: str) -> str:
    return re.split(
        r",? (?:because|since|which|as (?=it|the|we|shown))\b|[,;] (?:as|so|not|and not) | \((?=[a-z]+ )",
        sentence,
    )[0]


def _phrase(text: str, kind: AnswerKind, *, may_be_a_sentence: bool = False) -> FinalAnswer | None:
    """What is known to be an answer, read as the most particular thing that it can be."""
    phrase = plain(text)
    of_a_phrase = _OF_A_PHRASE.get(kind, [])
    answer = _first(of_a_phrase, phrase)
    if not answer and may_be_a_sentence and kind != "text":
        clause = plain(_main_clause(text)) or phrase
        is_a_sentence = kind != "auto" or len(clause.split()) > 2 or not clause.isascii()
        answer = _first(of_a_phrase, clause) or (
            _first(_OF_A_SENTENCE[kind], text) if is_a_sentence else None
        )
        phrase = clause
    if answer and kind == "choice":
        return FinalAnswer(answer.value, answer.value, "option")
    answer = answer or _words(phrase, kind)
    return answer and answer.written_as(text)


def _words(phrase: str, kind: AnswerKind) -> FinalAnswer | None:
    if not phrase or kind not in ("auto", "text"):
        return None
    if kind == "text":
        return FinalAnswer.of(as_words(phrase))
    return reading.list_in(phrase) or reading.words_in(phrase)


def _in_a_block(text: str, block: Fenced, kind: AnswerKind) -> FinalAnswer | None:
    content = block.content.strip()
    if kind == "auto" and (value := canonical_json(content)):
        return FinalAnswer.of(value)
    is_one_line = "\n" not in content and len(content) < MAX_SENTENCE_CHARS
    if is_one_line and (answer := _first(_OF_A_PHRASE.get(kind, []), plain(content))):
        return answer if "=" not in content else _code(text)
    return _code(text) if kind in ("auto", "text") else None


def _unclaimed(text: str, blocks: list[Fenced], kind: AnswerKind) -> FinalAnswer | None:
    """The answer of a text that does not mark one."""
    if kind == "auto":
        programs = [block for block in blocks if is_a_program(block) and not canonical_json(block.content)]
        if blocks:
            return _in_a_block(text, (programs or blocks)[-1], kind)
        if re.match(r"(?:def \w+\(|class \w+[:(]|import \w|from \S+ import |function \w+\(|#include)", text):
            return _code(text)
        if re.search(r'\{\s*"', text[-TAIL:]):
            return _json(text)
    sentences = without_asides(sentences_of(_without_programs(text, blocks)[-TAIL:]))
    if not sentences or _GIVES_UP.search(sentences[-1]):
        return None
    if kind == "text":
        is_bare = len(sentences) == 1 or _is_bare(sentences)
        return _words(plain(sentences[-1] if is_bare else " ".join(sentences)), kind)
    sentences = (
        [sentence for sentence in sentences if len(sentence) <= MAX_SENTENCE_CHARS]
        if kind != "auto"
        else sentences
    )
    return _at_either_end(sentences, kind) or _in_the_conclusion(sentences, kind)


def _at_either_end(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    """A number, a letter, a yes or a no that stands by itself, after the reasons or before them."""
    ends = [sentence[:MAX_SENTENCE_CHARS] for sentence in sentences[-1:] + sentences[:1]]
    letters = {
        found[1] for sentence in sentences if (found := re.match(r"\W{0,3}([A-Ja-j])[.):]\W{0,2} ", sentence))
    }
    for place, sentence in enumerate(ends):
        answer = _first(_OF_A_PHRASE[kind], plain(sentence))
        if not answer or (answer.form == "option" and answer.wording and len(letters) > 1):  # It lists them.
            continue
        is_first_of_many = place == 1 and len(sentences) > 1
        has_more_words = "=" in sentence or len(sentence.split()) > 2
        if answer.form == "number" and (_is_an_item(sentence) or (is_first_of_many and has_more_words)):
            continue
        if answer.form != "number" or len(sentence.split()) <= _FEW_WORDS:
            return _phrase(sentence, kind)
    return None


def _is_an_item(sentence: str) -> bool:
    return bool(re.match(r"(?:[-*•#|>]+|\**\d+[.)]\**) \S", sentence))


def _in_the_conclusion(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    if kind != "auto":  # It is known what to look for, so a last sentence without one is passed over.
        mark = r"\d" if kind == "number" else r"\b[B-HJ]\b|\bA\b(?! (?!is\b)[a-z])"
        holding = [sentence for sentence in sentences if re.search(mark, sentence)]
        lists_options = len(holding) > 1 and reading.option_in_a_phrase(plain(holding[-1]))
        return _first(_OF_A_SENTENCE[kind], holding[-1]) if holding and not lists_options else None
    last = sentences[-1]
    if len(last) > MAX_SENTENCE_CHARS or (_is_an_item(last) and len(sentences) > 1):
        return None
    if len(last.split()) > 2 or not last.isascii() or _is_a_short_conclusion(last):
        if answer := _first(_OF_A_SENTENCE[kind], last):
            return answer.written_as(last)
    if len(sentences) == 1 or _is_bare(sentences):
        return _phrase(last, kind)
    return None


def _is_a_short_conclusion(sentence: str) -> bool:
    return bool(re.match(r"(?:so|thus|hence|therefore|total|result|it's|option)\W", sentence, re.IGNORECASE))


def _is_bare(sentences: list[str]) -> bool:
    """Whether the last is an answer set by itself: a few words that are no sentence, or that are announced."""
    *_, before, last = sentences
    is_short = len(last.split()) <= _FEW_WORDS and len(last) <= 60 and not _is_an_item(last)
    is_a_sentence = last.endswith((".", "!", "?", "。", "！", "？", ":")) or not re.search(
        r"[\w*'\"”)\]}$`]\Z", last
    )
    return is_short and (before.rstrip("*").endswith((":", "：")) or not is_a_sentence)
