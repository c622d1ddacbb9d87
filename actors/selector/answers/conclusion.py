"""The answer of prose that marks none: one that stands by itself, or that its last sentence states."""

import re

from turnward.actors.selector.answers import kinds
from turnward.actors.selector.answers.options import A_LETTER
from turnward.actors.selector.answers.passages import GIVES_UP, MAX_SENTENCE_CHARS
from turnward.actors.selector.answers.spelling import is_a_formula, plain
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

FEW_WORDS = 5
_AN_ITEM = re.compile(r"(?:[-*•#|>]+|\**\d+[.)]\**) \S")
_AN_OPTION = re.compile(r"\W{0,3}([A-Ja-j])[.):]\W{0,2} ")
_ENDS_AS_NO_SENTENCE_DOES = re.compile(r"[\w*'\"”)\]}$`]\Z")
_SOUGHT = {"number": re.compile(r"\d"), "choice": A_LETTER}


def concluded(sentences: list[str], kind: AnswerKind) -> FinalAnswer | None:
    """The sentences are without their asides."""
    if not sentences or GIVES_UP.search(sentences[-1]):
        return None
    if kind == "text":
        said = sentences[-1:] if _ends_with_a_bare_answer(sentences) else sentences
        return kinds.as_it_stands(
            " ".join(plain(one[:MAX_SENTENCE_CHARS]) + one[MAX_SENTENCE_CHARS:] for one in said), kind
        )
    # An option among others, or a step of a list, is not the answer. Nor is a sentence that runs on.
    lists_options = len({found[1] for sentence in sentences if (found := _AN_OPTION.match(sentence))}) > 1
    sentences = [
        sentence if _may_conclude(sentence, sentences, lists_options) else "" for sentence in sentences
    ]
    return (
        _by_itself(sentences[-1], kind) or _before_its_reasons(sentences[0], kind) or _stated(sentences, kind)
    )


def _may_conclude(sentence: str, sentences: list[str], lists_options: bool) -> bool:
    is_an_item = len(sentences) > 1 and _AN_ITEM.match(sentence)
    is_an_option = lists_options and _AN_OPTION.match(sentence)
    return len(sentence) <= MAX_SENTENCE_CHARS and not (is_an_item or is_an_option)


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
    if answer := kinds.stated_in(last, kind):
        return answer
    is_all_there_is = len(sentences) == 1 or is_a_formula(plain(last))
    if not (is_all_there_is or _ends_with_a_bare_answer(sentences)):
        return None
    answer = kinds.as_it_stands(plain(last), kind)
    return answer and answer.written_as(last)


def _ends_with_a_bare_answer(sentences: list[str]) -> bool:
    """A few words that are announced, or that are no sentence."""
    *earlier, last = sentences
    is_short = len(last.split()) <= FEW_WORDS and len(last) <= 60 and not _AN_ITEM.match(last)
    is_announced = bool(earlier) and earlier[-1].rstrip("*").endswith((":", "："))
    return is_short and (is_announced or bool(_ENDS_AS_NO_SENTENCE_DOES.search(last)))
