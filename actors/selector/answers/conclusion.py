"""The answer of prose that marks none: one that stands by itself, or that its last sentence states."""

import re

from turnward.actors.selector.answers import kinds
from turnward.actors.selector.answers.agreement import agree
from turnward.actors.selector.answers.options import A_LETTER
from turnward.actors.selector.answers.passages import CONCLUDES, GIVES_UP, MAX_SENTENCE_CHARS, is_a_statement
from turnward.actors.selector.answers.spelling import is_a_formula, plain
from turnward.actors.selector.answers.words import NEGATION, name_in_a_sentence, statement_in, subjects_of
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

FEW_WORDS = 5
_AN_ITEM = re.compile(r"(?:[-*•#|>]+|\**\d+[.)]\**) (?=\S)")
_A_RESULT = re.compile(r"= ?\W{0,3}\d|\*\*[^*]*\d[^*:]*\*\*\W*\Z")
_AN_OPTION = re.compile(r"\W{0,3}([A-Ja-j])[.):]\W{0,2} ")
_ENDS_AS_NO_SENTENCE_DOES = re.compile(r"[\w*'\"”)\]}$`]\Z")
_A_VALUE = re.compile(r"([a-z]) ?= ?-?[\d./]+")
"""Two such lines at the end, of two variables, are one answer."""
_IN_BOLD = re.compile(r"\*\*(?!Step )([^*\s][^*]{0,80}(?<![:：\s])|\w)\*\*(?![:：])")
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
    if len({found[1] for sentence in sentences[-2:] if (found := _A_VALUE.fullmatch(plain(sentence)))}) == 2:
        return kinds.as_it_stands(", ".join(map(plain, sentences[-2:])), kind)
    if answer := _by_itself(sentences[-1], kind):
        return answer
    opening = _before_its_reasons(sentences[0], kind) or _stressed(sentences[0], kind)
    closing = _stated(sentences, kind) or _stressed(sentences[-1], kind)
    if not (opening and closing) or agree(opening, closing):
        return opening or closing or _named_at_once(sentences[0], kind)
    is_a_rival = closing.form == opening.form and ("**" in sentences[-1] or "=" in sentences[-1])
    return None if is_a_rival or CONCLUDES.match(sentences[-1]) else opening


def _stressed(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    """The last words in bold, unless they are a heading, a label or only what the sentence is about."""
    sentence = re.sub(r"\*\*(,|,? and|,? or) \*\*", r"\1 ", sentence)  # They are parts of one answer.
    *_, found = [None, *_IN_BOLD.finditer(sentence)]
    if not found or NEGATION.search(sentence[: found.start()]) or sentence.endswith((":", "：")):
        return None
    after = sentence[found.end() :]
    if answer := kinds.exactly(plain(found[1]), kind):
        return answer.about(*subjects_of(plain(sentence[: found.start()]) + " ")).written_as(sentence)
    if (
        not found.start()
        and not re.match(r"[.,!]| [-–—(]| (?:is|was|has) the ", after)
        and not found[1].endswith(".")
    ):
        return None
    return kinds.as_it_stands(plain(found[1]), kind) if len(found[1].split()) <= 2 * FEW_WORDS else None


def _named_at_once(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    """As in `The capital is Paris, which lies on the Seine.`"""
    return name_in_a_sentence(re.split(r", (?=[a-z])", sentence)[0]) if kind == "auto" else None


def _those_that_may_conclude(sentences: list[str]) -> list[str]:
    """The others are left empty: one option among several, a step with no result, and one that runs on."""
    lists_options = len({found[1] for sentence in sentences if (found := _AN_OPTION.match(sentence))}) > 1
    kept = []
    for sentence in sentences:
        if len(sentence) > MAX_SENTENCE_CHARS or (lists_options and _AN_OPTION.match(sentence)):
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


def _before_its_reasons(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    """A sum at the start is only the first step."""
    answer = _by_itself(sentence, kind)
    is_working = answer and answer.form == "number" and ("=" in sentence or len(sentence.split()) > 2)
    return None if is_working else answer


def _stated(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    if kind in _SOUGHT:  # It is known what to look for, so a last sentence without one is passed over.
        holding = [sentence for sentence in sentences if _SOUGHT[kind].search(sentence)]
        return kinds.stated_in(holding[-1], kind) if holding else None
    last = sentences[-1]
    if name := _name_that_the_rest_describes(sentences):
        return name
    stressed = _stressed(last, kind)
    answer = kinds.stated_in(last, kind)
    if stressed and not (answer and agree(answer, stressed)):
        return stressed
    if answer:
        return answer
    if not (len(sentences) == 1 or is_a_formula(plain(last)) or _ends_with_a_bare_answer(sentences)):
        return None
    answer = kinds.as_it_stands(plain(last), kind)
    if answer and answer.form == "words" and is_a_statement(last):
        answer = statement_in(plain(last).partition(", which ")[0])
    return answer and answer.written_as(last)


def _name_that_the_rest_describes(sentences: list[str]) -> FinalAnswer | None:
    """As in `The capital is Canberra. It was founded in 1913.`"""
    for sentence in reversed(sentences):
        if not re.match(r"(?:It|Its|He|His|She|Her)\b", sentence):
            return name_in_a_sentence(sentence) if sentence is not sentences[-1] else None
    return None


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
