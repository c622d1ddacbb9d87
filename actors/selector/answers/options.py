"""Reads an answer that is the letter of an option, from A to J."""

import re

from turnward.actors.selector.answers.numbers import number_in_a_phrase
from turnward.actors.selector.answers.spelling import as_words, plain
from turnward.actors.selector.answers.words import stems_in, words_in
from turnward.protocol.answers import FinalAnswer

A_LETTER = re.compile(
    r"(?<![A-Za-z\d'°^_\\.-])(?:[B-HJ]|[AI](?! (?!is\b|or\b|and\b)[a-z]))(?![A-Za-z\d'+#_^-])"
)
"""`A` and `I` before a word are themselves words."""
_OPTION = re.compile(
    r"""(?: (?i:option|choice|letter)\ ? | 选项? )?
    (?: [(\[] (?P<bracketed>[A-Ja-j]) [)\]] [.:]?
      | (?P<letter>[A-J] | [a-j](?=\)|\Z)) (?: \) | [.:,](?=\ ) | \ -(?=\ ) | (?=\ \() | \Z )
    )
    (?: \ (?P<wording>.*) )?""",
    re.VERBOSE,
)
_ANOTHER_LETTER = re.compile(
    r"^(?:and |or )?\(?[A-J]\)?(?:,| and| or|\Z)|(?:[,;]| and| or) (?:\(?[B-Jb-j]\)|[B-J]\.) |^[A-Z]\. [A-Z]"
)
_EXPLAINS = re.compile(r"(?:this|that|it|i|is|because|since|as|which|let|hope|here|the reason)\b", re.I)
_RULED_OUT = re.compile(
    r"(?:\bnot|n't(?: be)?|\brul\w+ out|\beliminat\w+|\bexclud\w+|\bthan|\binstead of|不是|排除)"
    r"(?: (?:option|choice)s?)? ?\(?(?:[A-J]\)?(?:,|,? n?or|,? and) \(?)*\Z",
    re.IGNORECASE,
)
_FOUND_WRONG = re.compile(r"\)?(?:,? (?:and |or )?[A-J])* (?:is|are)(?:n't| not| wrong| incorrect| false)")
_FOUND_RIGHT = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)")
_PICKED = re.compile(
    r"(?:\b(?:pick|choose|select|option|choice|leaving|leaves|with|say|is|be|it's)|[是选为择项]):? ?\(?\Z",
    re.IGNORECASE,
)
_GOES_ON = re.compile(r" ?[=<>+*/(]|\. [a-z]| (?!is\b|because|since|as\b|and\b|here)[a-z]")
"""Then the letter is a variable, an initial, or part of a name such as `B cells`."""


def option(letter: str) -> FinalAnswer:
    return FinalAnswer(letter.lower(), letter.lower(), "option")


def option_in_a_phrase(phrase: str) -> FinalAnswer | None:
    """A plain phrase that is a letter, with at most the text of its option: `(B)`, or `B. Paris`."""
    found = _OPTION.fullmatch(phrase)
    if not found:
        return None
    letter = (found["bracketed"] or found["letter"]).lower()
    wording = re.sub(r"^\((.*)\)$", r"\1", found["wording"] or "")
    if _ANOTHER_LETTER.search(wording) or _FOUND_WRONG.match(f" {wording}"):
        return None
    if not wording or _EXPLAINS.match(wording):
        return option(letter)
    said = number_in_a_phrase(wording) or words_in(wording)
    may_be_an_initial = len(wording.split()) <= 2  # Then `E. coli` and `E. faecalis` must not agree.
    detail = stems_in(wording) if may_be_an_initial else frozenset()
    return FinalAnswer(letter, f"{letter}. {as_words(wording)}", "option", detail, also=said.value)


def option_in_a_sentence(sentence: str, *, any_letter: bool = False) -> FinalAnswer | None:
    """The one letter that a sentence chooses. Unless `any_letter`, it must say so: `Vitamin D` does not."""
    sentence = plain(sentence)
    letters = set()
    is_chosen = any_letter
    for found in A_LETTER.finditer(sentence):
        before = sentence[: found.start()][-60:]
        after = sentence[found.end() :][:60]
        if _RULED_OUT.search(before) or _FOUND_WRONG.match(after):
            continue
        letters.add(found[0])
        if (_PICKED.search(before) and not _GOES_ON.match(after)) or _FOUND_RIGHT.match(after):
            is_chosen = True
    return option(letters.pop()) if is_chosen and len(letters) == 1 else None
