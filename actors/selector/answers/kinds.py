"""What each kind of answer makes of a phrase, a sentence or a fenced block."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from turnward.actors.selector.answers.blocks import Fenced, all_code_in, canonical_code, canonical_json
from turnward.actors.selector.answers.numbers import number_in_a_phrase, number_in_a_sentence
from turnward.actors.selector.answers.options import option, option_in_a_phrase, option_in_a_sentence
from turnward.actors.selector.answers.passages import MAX_SENTENCE_CHARS, is_a_statement
from turnward.actors.selector.answers.spelling import as_words, plain
from turnward.actors.selector.answers.words import name_in_a_sentence, words_in, yes_or_no
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import AnswerKind

_Reader = Callable[[str], FinalAnswer | None]


_OF_A_PHRASE: dict[AnswerKind, list[_Reader]] = {
    "auto": [option_in_a_phrase, number_in_a_phrase, yes_or_no],
    "number": [number_in_a_phrase],
    "choice": [option_in_a_phrase],
}
_OF_A_SENTENCE: dict[AnswerKind, list[_Reader]] = {
    "auto": [option_in_a_sentence, number_in_a_sentence, name_in_a_sentence],
    "number": [number_in_a_sentence],
    "choice": [partial(option_in_a_sentence, any_letter=True)],
}


def _first(readers: Sequence[_Reader], text: str) -> FinalAnswer | None:
    return next(filter(None, (read(text) for read in readers)), None)


def exactly(phrase: str, kind: AnswerKind) -> FinalAnswer | None:
    """A plain phrase that is all one letter, number, yes or no."""
    answer = _first(_OF_A_PHRASE.get(kind, []), phrase)
    return option(answer.value) if answer and kind == "choice" else answer


def stated_in(sentence: str, kind: AnswerKind) -> FinalAnswer | None:
    """The letter, number or name that a sentence states."""
    answer = _first(_OF_A_SENTENCE.get(kind, []), sentence)
    if answer and answer.form == "number" and kind == "auto" and not is_a_statement(sentence):
        return None
    return answer and answer.written_as(sentence)


def in_full(text: str, kind: AnswerKind) -> FinalAnswer | None:
    """A text that is all answer, however long."""
    if kind == "code":
        return code_of(text)
    if kind in ("auto", "json") and (value := canonical_json(text)):
        return FinalAnswer.of(value)
    if len(text) > MAX_SENTENCE_CHARS:
        return FinalAnswer.of(" ".join(text.casefold().split())) if text.strip() else None
    answer = as_it_stands(plain(text), "text" if kind == "json" else kind)
    return answer and answer.written_as(text)


def as_it_stands(phrase: str, kind: AnswerKind) -> FinalAnswer | None:
    """A plain phrase that is known to be the answer, read as the most particular thing that it can be."""
    if not phrase:
        return None
    if kind == "text":
        return FinalAnswer.of(as_words(phrase))
    answer = exactly(phrase, kind)
    if not answer and kind == "auto":
        answer = _list_in(phrase) or words_in(phrase)
    return answer and answer.written_as(phrase)


def in_a_box(content: str, kind: AnswerKind) -> FinalAnswer | None:
    """In mathematics a comma is no decimal point, and an exclamation mark is a factorial."""
    if kind == "auto" and (value := canonical_json(content)):
        return FinalAnswer.of(value).written_as(content)
    phrase = re.sub(r"(?<=\d),(?=\d\d?\b)", ", ", plain(content))
    if content.endswith("!") and not phrase.endswith("!"):
        phrase += "!"
    answer = as_it_stands(phrase, kind)
    return answer and answer.written_as(content)


def in_a_block(block: Fenced, text: str, kind: AnswerKind) -> FinalAnswer | None:
    """JSON, one bare value, or else the code of the text that the block is in."""
    content = block.content.strip()
    if kind == "auto" and (value := canonical_json(content)):
        return FinalAnswer.of(value)
    is_a_value = len(content) < MAX_SENTENCE_CHARS and not re.search(r"[\n=]", content)
    answer = exactly(plain(content), kind) if is_a_value else None
    return answer or (code_of(text) if kind in ("auto", "text") else None)


def code_of(text: str) -> FinalAnswer | None:
    code = canonical_code(all_code_in(text))
    return FinalAnswer(code, code, "code") if code else None


def _list_in(phrase: str) -> FinalAnswer | None:
    """Names may come in any order. Numbers and letters may be a sequence, unless a word joins them."""
    items = [item.strip() for item in re.split(r",? (?:and|or|&) |[,;] |,(?!\d{3}\b)", phrase)]
    if len(items) < 2 or re.search(r"[(){}\[\]]", phrase):
        return None
    if any(not 0 < len(item.split()) <= 4 for item in items):
        return None
    # In `x = 1 or x = 5` the variable says nothing, and in `x = 1, y = 5` it does.
    has_variables = len({item.partition("=")[0].strip() for item in items if "=" in item}) > 1
    values = [((not has_variables and number_in_a_phrase(item)) or words_in(item)).shown for item in items]
    are_names = all(re.fullmatch(r"[^\W\d][^\d=<>]+", item) for item in items)
    are_joined = re.search(r" (?:and|or|&) ", phrase)
    is_a_sequence = len(set(values)) < len(values) or re.search(
        r"\b(?:then|before|after|first|respectively)\b", phrase
    )
    if (are_names or are_joined) and not is_a_sequence and not yes_or_no(items[0]):
        values.sort()
    are_roots = all(number_in_a_phrase(item) for item in items)
    return FinalAnswer.of((" or " if " or " in phrase and not are_roots else ", ").join(values))
