"""The answer of prose that marks none: one that it opens with, or that its last sentence states."""

import re
from itertools import takewhile

from msgspec.structs import replace

from turnward.actors.selector.answers import kinds
from turnward.actors.selector.answers.agreement import agree, are_at_odds
from turnward.actors.selector.answers.options import A_LETTER
from turnward.actors.selector.answers.passages import CONCLUDES, GIVES_UP, MAX_SENTENCE_CHARS, is_a_statement
from turnward.actors.selector.answers.spelling import is_a_formula, plain
from turnward.actors.selector.answers.words import (
    NEGATION,
    name_in_a_sentence,
    statement_in,
    words_in,
    yes_or_no,
)
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

FEW_WORDS = 5
_AN_ITEM = re.compile(r"(?:[-*•#|>]+|\**\d+[.)]\**) (?=\S)")
_A_RESULT = re.compile(r"= ?\W{0,3}\d|\*\*[^*]*\d[^*:]*\*\*\W*\Z")
_AN_OPTION = re.compile(r"\W{0,3}([A-Ja-j])[.):]\W{0,2} ")
_ENDS_AS_NO_SENTENCE_DOES = re.compile(r"[\w*'\"”)\]}$`]\Z")
_A_VALUE = re.compile(r"([a-z]) ?= ?-?[\d./]+")
"""Two such lines at the end, of two variables, are one answer."""
_A_NUMBER_IN_BOLD = re.compile(r"\*\*[^*\d]{0,12}\d[^*]*\*\*")
_SAID_IN_BOLD = re.compile(
    r"(?:\b(?:is|was|are|were|be|by|as|called)(?: the)? |[是为]|^[^\d*]* (?:at|on|in) (?=\*\*[^*]*\*\*\W*\Z))"
    r"\*\*([^*：]{1,80}(?<!:))\*\*"
)
_OPENS_IN_BOLD = re.compile(r"\*\*([^*:：]{1,80})\*\*(?:\W*\Z|,| [-–—(]| (?:is|was|has) the )")
_A_CLASS = re.compile(
    r"\W{0,4}(?:sentiment|classification|category|label|verdict|intent|prediction)\W{0,3}:(.+)", re.IGNORECASE
)
_A_HEADING = re.compile(
    r"\W*(?:solution|answer|step|let|explanation|approach|analysis|problem|given|proof|overview|summary|sure)",
    re.IGNORECASE,
)
_GOES_ON_ABOUT_IT = re.compile(
    r"(?:It|Its|He|His|She|Her) (?!(?:is|was|makes|takes|costs|comes to|keeps) \W?\d)"
)
_AN_AFTERTHOUGHT = re.compile(r"(?:It|Its|This) (?!means|gives|makes|leaves|comes to)")
_SOUGHT = {"number": re.compile(r"\d"), "choice": A_LETTER}


def concluded(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    """The sentences are without their asides."""
    if not sentences or GIVES_UP.search(sentences[-1]):
        return None
    if kind == "text":
        said = sentences[-1:] if _ends_with_a_bare_answer(sentences) else sentences
        return kinds.in_full(" ".join(said), kind)
    if len(sentences) > 1 and re.match(r"If [^*]* would [^*]*\Z", sentences[-1]) and "**" in sentences[-2]:
        sentences = sentences[:-1]
    sentences = _those_that_may_conclude(sentences)
    if len({found[1] for last in sentences[-2:] if (found := _A_VALUE.fullmatch(plain(last)))}) == 2:
        return kinds.as_it_stands(", ".join(map(plain, sentences[-2:])), kind)
    at_the_end = _by_itself(sentences[-1], kind)
    if at_the_end and not _class_in(sentences):
        return at_the_end
    closing = at_the_end or _closing(sentences, kind)
    if certain := _bare_opening(sentences[0], kind):
        is_contradicted = closing and CONCLUDES.match(sentences[-1]) and not agree(certain, closing)
        return None if is_contradicted else certain
    opening = _likely_opening(sentences, kind)
    if not (opening and closing) or agree(opening, closing):
        return closing or opening
    return _one_of(opening, closing, sentences, kind)


def _one_of(
    opening: FinalAnswer, closing: FinalAnswer, sentences: list[str], kind: AnswerKind
) -> FinalAnswer:
    """The opening may only name the topic, and the closing may be an afterthought.

    In doubt the likelier is the answer, and is at odds with a reply that differs in the other.
    """
    last = sentences[-1]
    if CONCLUDES.match(last):
        return closing
    is_stressed = "=" in last or _stressed(last, kind)
    has_working = any(re.search(r"\d", between) for between in sentences[1:-1])
    is_only_a_premise = opening.form == "number" and (has_working or are_at_odds(opening, closing))
    is_an_afterthought = _AN_AFTERTHOUGHT.match(last) or _class_in(sentences)
    if is_only_a_premise or (is_stressed and not is_an_afterthought):
        return _beside(closing, opening)
    return _beside(opening, closing)


def _beside(likelier: FinalAnswer, other: FinalAnswer) -> FinalAnswer:
    return replace(likelier, detail=likelier.detail | {f"beside {other.value}"})


def _those_that_may_conclude(sentences: list[str]) -> list[str]:
    """The others are left empty: one option among several, a step with no result, and one that runs on."""
    lists_options = len({found[1] for sentence in sentences if (found := _AN_OPTION.match(sentence))}) > 1
    kept = []
    for sentence in sentences:
        is_one_of_them = lists_options and _AN_OPTION.match(sentence)
        if len(sentence) > MAX_SENTENCE_CHARS or is_one_of_them:
            kept.append("")
        elif len(sentences) > 1 and (item := _AN_ITEM.match(sentence)):
            kept.append(sentence[item.end() :] if _A_RESULT.search(sentence) else "")
        else:
            kept.append(sentence)
    return kept


def _by_itself(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    answer = kinds.exactly(plain(sentence), kind)
    is_prose = answer and answer.form == "number" and len(sentence.split()) > FEW_WORDS
    return None if is_prose else answer


def _bare_opening(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    """A letter, a yes, a no or a number before its reasons. A sum there is only the first step."""
    answer = _by_itself(sentence, kind)
    is_working = answer and answer.form == "number" and ("=" in sentence or len(sentence.split()) > 2)
    stated = None if answer else kinds.stated_in(sentence, kind)
    if stated and stated.form == "option" and re.search(r"\b(?:correct|right|best)\b", sentence):
        return stated
    return None if is_working else answer


def _likely_opening(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    """What the first sentence stresses or names, as in `The capital is Paris, which lies on the Seine.`"""
    first = sentences[0]
    if label := _class_in(sentences):
        return kinds.as_it_stands(plain(label), kind)
    if answer := _stressed(first, kind):
        return answer
    is_then_named = re.match(r"This \w+ is (?:called|known as)", sentences[-1])
    found = _OPENS_IN_BOLD.match(first) or (re.search(r"\*\*([^*]+)\*\*", first) if is_then_named else None)
    if found and not _A_HEADING.match(found[1]) and not any("=" in sentence for sentence in sentences):
        return kinds.stated_in(found[1], kind) or kinds.as_it_stands(plain(found[1]), kind)
    if kind != "auto" or re.search(r", (?:but|while|whereas|and)\b", first):
        return None
    return name_in_a_sentence(re.split(r", (?=[a-z])", first)[0])


def _class_in(sentences: list[str]) -> str | None:
    """What follows a label such as `Sentiment:`, near the start."""
    return next((found[1] for sentence in sentences[:3] if (found := _A_CLASS.match(sentence))), None)


def _stressed(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    """What a sentence says in bold. Words in bold count only as its predicate, since a topic is bold too."""
    sentence = re.sub(r"\*\*(,|,? and|,? or) \*\*", r"\1 ", sentence)  # They are parts of one answer.
    stated = kinds.stated_in(sentence, kind) if _A_NUMBER_IN_BOLD.search(sentence) else None
    said = list(_SAID_IN_BOLD.finditer(sentence))
    if len(said) != 1 or NEGATION.search(sentence, 0, said[0].start(1)) or sentence.endswith((":", "：")):
        return stated
    predicate = kinds.as_it_stands(plain(said[0][1]), kind)
    if predicate and stated and not re.search(r"\d", predicate.value):
        return _beside(predicate, stated)
    return stated or predicate


def _closing(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    if kind in _SOUGHT:  # It is known what to look for, so a last sentence without one is passed over.
        holding = [sentence for sentence in sentences if _SOUGHT[kind].search(sentence)]
        return kinds.stated_in(holding[-1], kind) if holding else None
    last = sentences[-1]
    if (
        answer := _name_that_the_rest_describes(sentences)
        or _stressed(last, kind)
        or kinds.stated_in(last, kind)
    ):
        return answer
    if not (len(sentences) == 1 or is_a_formula(plain(last)) or _ends_with_a_bare_answer(sentences)):
        return None
    answer = kinds.as_it_stands(plain(last), kind)
    if answer and answer.form == "words" and is_a_statement(last) and not yes_or_no(plain(last)):
        answer = statement_in(plain(last))
        if len(in_bold := re.findall(r"\*\*([^*]+)\*\*", last)) == 1 and not NEGATION.search(last):
            answer = replace(answer, also=answer.also or words_in(plain(in_bold[0])).value)
    return answer and answer.written_as(last)


def _name_that_the_rest_describes(sentences: list[str]) -> FinalAnswer | None:
    """As in `The capital is Canberra. It was founded in 1913.`"""
    rest = list(takewhile(_GOES_ON_ABOUT_IT.match, reversed(sentences)))
    if not 0 < len(rest) < len(sentences) or any("**" in sentence or "=" in sentence for sentence in rest):
        return None
    naming = sentences[-len(rest) - 1]
    name = _stressed(naming, "auto") or name_in_a_sentence(naming)
    return name if name and name.form == "words" else None


def _ends_with_a_bare_answer(sentences: list[str]) -> bool:
    """A few words that are announced or set off. Or they are no sentence, and follow no other answer."""
    *earlier, last = sentences
    if len(last.split()) > FEW_WORDS or len(last) > 60 or _AN_ITEM.match(last):
        return False
    before = earlier[-1][:MAX_SENTENCE_CHARS] if earlier else ""
    if before.rstrip("*").endswith((":", "：")) or re.fullmatch(r"\*\*.+\*\*\.?", last):
        return True
    follows_an_answer = any(kinds.stated_in(one[:MAX_SENTENCE_CHARS], "auto") for one in earlier[-3:])
    is_to_the_reader = re.search(r"\b(?:you|your|keep|happy)\b", last, re.IGNORECASE)
    return bool(_ENDS_AS_NO_SENTENCE_DOES.search(last)) and not (follows_an_answer or is_to_the_reader)
