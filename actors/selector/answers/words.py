"""Reads an answer that is words: a name, a yes or a no, or a formula as it is written."""

import re

from turnward.actors.selector.answers.spelling import as_words, is_a_formula, plain
from turnward.protocol.answers import FinalAnswer

NEGATION = re.compile(r"\b(?:not|never|cannot|neither|nor)\b|n't\b|不是", re.IGNORECASE)
_SMALL = """
    a an the this that these those it its he she they we you i his her their our your my there here all each
    every any some is are was were be will would has have had do does did can could should and or but so thus
    hence therefore then as if when which who because since while in on at to for of from by with per after
    before over into than now finally overall altogether together total left remaining daily weekly monthly
    yearly annually away exactly approximately about around only just also answer final result consequently
    adding combined again today too please
"""
_SMALL_WORDS = frozenset(_SMALL.split())
_ENDS_WITH_A_NAME = re.compile(
    r" (?:is|was|are|were) (?:the )?((?:[A-Z][\w.'-]*(?: of| the)?(?: |\Z)){1,5})\Z"
)
_ENDS_IN_BOLD = re.compile(r"\w \*\*([^*:]{1,60})\*\*\W*\Z")


def is_small(word: str) -> bool:
    """Such a word says nothing of which answer is meant."""
    return word.strip(" ,:").casefold() in _SMALL_WORDS


def stems_in(text: str) -> frozenset[str]:
    """Of its words that are not small, without the ending of a plural."""
    words = [word for word in re.findall(r"[^\W_]+(?:'s)?", text.casefold()) if not is_small(word)]
    return frozenset(re.sub(r"(?<=\w{3})(?:'s|ies|es|s|y|e)\Z", "", word) for word in words)


def names_in(sentence: str) -> frozenset[str]:
    """Its capitalised words. `Alice has 3` and `Bob has 3` are different answers."""
    return stems_in(" ".join(re.findall(r"\b[A-Z][a-z]{2,}\b", sentence)))


def words_in(phrase: str) -> FinalAnswer:
    """A plain phrase as it stands, but for its article."""
    if is_a_formula(phrase):
        return FinalAnswer(as_words(phrase), as_words(phrase), "formula")
    return FinalAnswer.of(as_words(re.sub(r"^(?:[Tt]he|[Aa]n?) (?=\w{2})", "", phrase)))


def yes_or_no(phrase: str) -> FinalAnswer | None:
    found = re.match(r"(yes|no|true|false)(?:\Z|[,.;:!]| - | because\b)", phrase, re.IGNORECASE)
    return FinalAnswer.of(found[1].lower()) if found else None


def name_in_a_sentence(sentence: str) -> FinalAnswer | None:
    """What a statement ends by naming: `The capital is Paris`, or `It is **blue**`."""
    statement = plain(sentence)
    found = _ENDS_IN_BOLD.search(sentence) or _ENDS_WITH_A_NAME.search(statement)
    name = plain(found[1]) if found else ""
    if not name or NEGATION.search(statement):
        return None
    return words_in(name).about(*names_in(statement.removesuffix(name)))
