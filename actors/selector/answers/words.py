"""Reads an answer that is words: a name, a yes or a no, or a formula as it is written."""

import re

from msgspec.structs import replace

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
    r" (?:is|was|are|were) (?:the )?(true|false|(?:[A-Z][\w.'-]*(?: of| the)?(?: |\Z)){1,5})\Z"
)
_DIRECTIONS = {
    "up": r"increas\w+|rises?|rose|gain\w*|profit|surplus|more|higher|faster|longer|ahead"
    r"|(?:up|above(?: zero)?)\Z|增加|上升",
    "down": r"decreas\w+|falls?|fell|drop\w*|loss|loses?|lost|deficit|less|fewer|lower|slower|shorter|behind"
    r"|(?:down|below(?: zero)?)\Z|减少|下降",
    "earlier": r"earlier|early|ago|before\Z",
    "later": r"later|late|after\Z",
} | {point: point for point in ("north", "south", "east", "west")}
_NAMES_ITS_SUBJECT = re.compile(r"((?:[A-Z]\w+ ){0,2}[A-Z]\w+) (?:is|was) the ")
_SAYS_OF_ITS_SUBJECT = re.compile(r"(?: is| are| was| were| by| at| on| in|:) ((?:\S+ ){0,2}\S+)\Z")
_A_DEFINITION = re.compile(r"[a-zA-Z]'*(?:\([a-z]\))?=([^=]+)")
_YES_OR_NO = re.compile(
    r"(yes|no|true|false)(?:\Z|[,.;:!]| [-—] | because\b)"
    r"(?! ?(?:yes|no|true|false|maybe)(?:\Z|[,;]| and))(?!(?<=\.) \d)",
    re.IGNORECASE,
)


def is_small(word: str) -> bool:
    """Such a word says nothing of which answer is meant."""
    return word.strip(" ,:").casefold() in _SMALL_WORDS


def stems_in(text: str) -> frozenset[str]:
    """Of its words that are not small, without the ending of a plural."""
    words = [word for word in re.findall(r"[^\W_]+(?:'s)?", text.casefold()) if not is_small(word)]
    return frozenset(map(_stem, words))


def _stem(word: str) -> str:
    """Other languages have many more endings, so only the start of their words counts."""
    return re.sub(r"(?<=\w{3})(?:'s|ies|es|s|y|e)\Z", "", word) if word.isascii() else word[:3]


def directions_in(before: str, after: str) -> frozenset[str]:
    """Of a number with these words around it. A rise of 20% and a fall of 20% are different answers."""
    around = f"{before[-24:]} {' '.join(after.split()[:3])}".lower()
    ways = (way for way, words in _DIRECTIONS.items() if re.search(f"(?<![a-z])(?:{words})(?![a-z])", around))
    return frozenset(ways)


def subjects_of(sentence: str) -> frozenset[str]:
    """The name that it begins with. `Alice has 3` and `Bob has 3` are different answers."""
    found = re.match(r"(?:[A-Z][a-z]+(?:'s)?,? )+", sentence)
    return stems_in(found[0]) if found else frozenset()


def words_in(phrase: str) -> FinalAnswer:
    """A plain phrase as it stands, but for its article."""
    without_units = re.sub(r" (?:square |cubic )?units\Z", "", phrase)
    if is_a_formula(without_units):
        phrase = without_units
        defined = _A_DEFINITION.fullmatch(as_words(phrase))
        return FinalAnswer(as_words(phrase), as_words(phrase), "formula", also=defined[1] if defined else "")
    return FinalAnswer.of(as_words(re.sub(r"^(?:[Tt]he|[Aa]n?) (?=\w{2})", "", phrase)))


def statement_in(sentence: str) -> FinalAnswer:
    """A plain sentence as it stands. `The sentiment is positive` also agrees with `positive`."""
    found = _NAMES_ITS_SUBJECT.match(sentence) or _SAYS_OF_ITS_SUBJECT.search(
        sentence.partition(", which ")[0]
    )
    if not found or NEGATION.search(sentence) or is_small(found[1]):
        return words_in(sentence)
    return replace(words_in(sentence), also=words_in(found[1]).value)


def yes_or_no(phrase: str) -> FinalAnswer | None:
    if chinese := re.match(r"(是|不是|否)的?(?:\Z|[,。!])", phrase):
        return FinalAnswer.of("是" if chinese[1] == "是" else "否")
    found = _YES_OR_NO.match(re.sub(r"^(?:So|Thus|Therefore),? ", "", phrase))
    return FinalAnswer.of(found[1].lower()) if found else None


def name_in_a_sentence(sentence: str) -> FinalAnswer | None:
    """What a statement ends by naming, as in `The capital is Paris`."""
    statement = plain(sentence)
    found = _ENDS_WITH_A_NAME.search(statement)
    name = plain(found[1]) if found else ""
    if not name or NEGATION.search(statement):
        return None
    return words_in(name).about(*subjects_of(statement.removesuffix(name)))
