"""What a phrase or a sentence gives as its answer: a number, an option's letter, a list, or its words."""

import re

from turnward.actors.selector.answers.numbers import NUMBER_WORDS, Quantity, quantities_in
from turnward.actors.selector.answers.spelling import as_words, is_a_formula, plain
from turnward.protocol.answers import FinalAnswer


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SMALL_WORDS = _words("""
    a an the this that these those it its he she they we you i his her their our your my there here all each
    every any some is are was were be will would has have had do does did can could should and or but so thus
    hence therefore then as if when which who because since while in on at to for of from by with per after
    before over into than now finally overall altogether together total left remaining daily weekly monthly
    yearly annually away exactly approximately about around only just also answer final result consequently
    adding combined again today too please
""")
_BREAKS_A_NUMBER = re.compile(
    r"(?:\b(?:not|never|than|under|above|below|least|most|between|or|up to|root of|half of|twice|times|plus|"
    r"divided by|out of|point|sqrt|log|ln|sin|cos|tan|mod)|n't(?: \w+)?|(?<!\w )\bover|\bis over|不是|不等于|至少|"
    r"最多|超过|大于|小于|根号|分之|负|第|[-+*/^<>√±{_\\]|[<>!]=|\d:|\\[a-z]+|\w\(|\|) ?\Z",
    re.IGNORECASE,
)
_GOES_ON_AFTER = re.compile(
    r"[A-Za-z_]|[.:]\d|\(| ?(?:[-+*/^<>√±}!|\\]|分之|(?:or|pi|i|x|y|z|k|b|squared|cubed|factorial|"
    r"and a half|halves|thirds?|quarters? of|fourths?|fifths?|tenths?|lakhs?|crores?|\w+illion\w*)\b(?!-))"
)
_NEGATION = re.compile(r"\b(?:not|never|cannot|neither|nor)\b|n't\b|不是", re.IGNORECASE)
_IS_BACKGROUND = re.compile(
    r"\b(?:in|for|after|before|over|per|at|on|each|every|all|the|from|with|by|within|during|first|last|next|"
    r"these|those|her|his|their|(?<!total )(?<!sum )(?<!cost )(?<!profit )of) \Z",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"(?:about|around|approximately|roughly|exactly|equal to|simply|just|≈|~|约|大约)? ?", re.I
)
_NAMED = re.compile(r"[^\W\d]\w{0,30}(?:\([^()]{1,20}\))?|[a-z](?: ?\+ ?[a-z])+|[^\W\d]{2}[^\d=<>+*/^\\-]*")


def number_in_a_phrase(phrase: str) -> FinalAnswer | None:
    """A plain phrase that is a number, with at most its unit, its working, or a few words after it."""
    left, equals, _ = phrase.partition("=")
    if equals:
        return _result_of_a_sum(left.strip(), phrase)
    phrase = phrase[_end_of(_HEDGE, phrase) :]
    phrase = re.sub(r"^(\d{1,3}(?: \d{3})+)(?![\d/])", lambda found: found[1].replace(" ", ""), phrase)
    phrase = re.sub(r"^\(([^(),]+)\)$", r"\1", phrase)
    if phrase.casefold() in NUMBER_WORDS:
        phrase = str(NUMBER_WORDS.index(phrase.casefold()))
    match list(quantities_in(phrase)):
        case [only] if not only.before and _stands_alone(only) and not _NEGATION.search(only.after):
            return _as_answer(only, names=_content_words(only.after) if only.unit else frozenset())
    return None


def _end_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


def _result_of_a_sum(left: str, phrase: str) -> FinalAnswer | None:
    """`x = 18` and `10 + 8 = 18` give 18. `2x + y = 18` is an equation, and `x = 1, y = 2` two answers."""
    *steps, result = phrase.split("=")
    if any(re.search(r"[<>!;]|,\D|\b(?:or|and)\b", f"{step} ") for step in steps[1:]) or left.endswith(
        tuple("<>!")
    ):
        return None
    has_letters = re.search(r"[^\W\d]", re.sub(r"\\[a-z]+|(?<=\d )x(?= \d)", "", left))
    if has_letters and len(steps) == 1 and not _NAMED.fullmatch(left):
        return None
    answer = number_in_a_phrase(result.partition("≈")[0].strip())
    if answer and re.fullmatch(r"[a-zA-Z](?: ?\+ ?[a-z])*", left):
        return answer.about(left.replace(" ", ""))
    return answer


def number_in_a_sentence(sentence: str) -> FinalAnswer | None:
    """The one number that a sentence states. Others may only give its setting, as in `$18 in 2 days`."""
    sentence = plain(_only_what_is_stressed(sentence))
    before_the_sum, equals, result = sentence.rpartition("=")
    if equals and (before_the_sum.endswith(tuple("<>!")) or re.search(r"=.*\b(?:or|and)\b", before_the_sum)):
        return None
    stated = list(quantities_in(result))
    if len(stated) > 1:
        stated = [one for one in stated if not _IS_BACKGROUND.search(one.before)]
    if len(stated) != 1 or not _stands_alone(stated[0]):
        return None
    is_a_sum = re.search(r"\d ?[-+*/x] ?\W?\d[^=]*\Z", before_the_sum)
    if _NEGATION.search(stated[0].before if is_a_sum else before_the_sum + stated[0].before):
        return None
    if re.match(r" (?:is|was)(?:n't| not| wrong| incorrect)", stated[0].after):
        return None
    if re.search(r"(?<!^)\b[A-Z]\w* \Z", stated[0].before):  # It is part of a name, as in Apollo 11.
        return None
    if len(sentence.split()) == 2 and stated[0].before[:1].isupper() and not _is_small(stated[0].before):
        return None
    return _as_answer(stated[0], names_in(sentence), in_prose=True)


def _is_small(word: str) -> bool:
    return word.strip(" ,:").casefold() in _SMALL_WORDS


def _only_what_is_stressed(sentence: str) -> str:
    """If just one part in bold has a number, the sentence without its other numbers."""
    stressed = [part for part in re.findall(r"\*\*([^*]+)\*\*", sentence) if re.search(r"\d", part)]
    if len(stressed) != 1 or not re.search(r"\d", sentence.replace(f"**{stressed[0]}**", "")):
        return sentence
    before, _, after = sentence.partition(f"**{stressed[0]}**")
    unstressed = re.compile(r"[\d=+*/]")
    return f"{unstressed.sub('', before)} {stressed[0]} {unstressed.sub('', after)}"


def _stands_alone(quantity: Quantity) -> bool:
    """It is no part of an expression, a range or a bound."""
    after = re.sub(r"^ ?/ ?[a-z]{3,}", "", quantity.after)  # As in `$18/day`.
    return not (_BREAKS_A_NUMBER.search(quantity.before[-20:]) or _GOES_ON_AFTER.match(after))


def _as_answer(quantity: Quantity, names: frozenset[str], *, in_prose: bool = False) -> FinalAnswer:
    counted = []
    for word in re.findall(r"[A-Za-z']+|[^\sA-Za-z'-]", quantity.after)[:4]:
        if _is_small(word) or not (word.isascii() and word[0].isalpha()):
            break
        counted.append(word.casefold())
    detail = frozenset([quantity.unit] if quantity.unit else map(_stem, counted))
    shown = quantity.written if quantity.unit or in_prose else " ".join([quantity.written, *counted])
    return FinalAnswer(quantity.value, shown, "number", detail, names)


def _stem(word: str) -> str:
    return re.sub(r"(?:'s|ies|es|s|y|e)\Z", "", word) if len(word) > 3 else word


def _content_words(text: str) -> frozenset[str]:
    words = re.findall(r"[^\W_]+(?:'s)?", text.casefold())
    return frozenset(_stem(word) for word in words if word not in _SMALL_WORDS)


def names_in(sentence: str) -> frozenset[str]:
    """Its capitalised words. `Alice has 3` and `Bob has 3` are different answers."""
    return _content_words(" ".join(re.findall(r"\b[A-Z][a-z]{2,}\b", sentence)))


_OPTION = re.compile(
    r"(?:(?i:option|choice|letter) ?|选项?)?"
    r"(?:[(\[](?P<bracketed>[A-Ja-j])[)\]][.:]?|(?P<letter>[A-J]|[a-j](?=\)|\Z))(?:\)|[.:,](?= )| -(?= )|(?= \()|\Z))"
    r"(?: (?P<wording>.*))?"
)
_EXPLAINS = re.compile(
    r"(?:this|that|it|i|is|because|since|as|which|let|hope|here|the reason|explanation)\b", re.I
)
_A_LETTER = re.compile(
    r"(?<![A-Za-z\d'°^_\\.-])(?:[B-HJ]|[AI](?! (?!is\b|or\b|and\b)[a-z]))(?![A-Za-z\d'+#_^-])"
)
_RULED_OUT = re.compile(
    r"(?:\bnot|n't(?: be)?|\brul\w+ out|\beliminat\w+|\bexclud\w+|\bthan|\binstead of|不是|排除)"
    r"(?: (?:option|choice)s?)? ?\(?(?:[A-J]\)?(?:,|,? n?or|,? and) \(?)*\Z",
    re.IGNORECASE,
)
_FOUND_WRONG = re.compile(
    r"\)?(?:,? (?:and |or )?[A-J])* (?:is|are)(?:n't| not| wrong| incorrect| false| ruled out)"
)
_PICKED = re.compile(
    r"(?:\b(?:pick|choose|select|option|choice|leaving|leaves|with|say|is|be|it's)|[是选为择]|选项):? ?\(?\Z",
    re.I,
)
_FOUND_RIGHT = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)")


def option_in_a_phrase(phrase: str) -> FinalAnswer | None:
    """A plain phrase that is a letter, with at most the text of its option: `(B)`, or `B. Paris`."""
    found = _OPTION.fullmatch(phrase)
    if not found:
        return None
    letter = (found["bracketed"] or found["letter"]).lower()
    wording = (found["wording"] or "").strip("() ")
    if re.match(r"(?:and |or )?\(?[A-J]\)?(?:,| and| or|\Z)", wording) or _FOUND_WRONG.match(f" {wording}"):
        return None
    if not wording or _EXPLAINS.match(wording):
        return FinalAnswer(letter, letter, "option")
    number = number_in_a_phrase(wording)
    said = number.value if number else words_in(wording).value
    return FinalAnswer(
        letter, f"{letter}. {as_words(wording)}", "option", _content_words(wording), wording=said
    )


def option_in_a_sentence(sentence: str, *, any_letter: bool = False) -> FinalAnswer | None:
    """The one letter that a sentence chooses. Unless `any_letter`, it must say so: `Vitamin D` does not."""
    sentence = plain(sentence)
    letters = set()
    is_chosen = any_letter
    for found in _A_LETTER.finditer(sentence):
        before = sentence[: found.start()]
        after = sentence[found.end() :]
        if _RULED_OUT.search(before[-60:]) or _FOUND_WRONG.match(after):
            continue
        letters.add(found[0].lower())
        is_a_variable = re.match(r" ?[=<>+*/(]|\. [a-z]| (?!is\b|because|since|as\b|and\b|here)[a-z]", after)
        if (_PICKED.search(before[-12:]) and not is_a_variable) or _FOUND_RIGHT.match(after):
            is_chosen = True
    if len(letters) != 1 or not is_chosen:
        return None
    letter = letters.pop()
    return FinalAnswer(letter, letter, "option")


def yes_or_no(phrase: str) -> FinalAnswer | None:
    found = re.match(r"(yes|no|true|false)(?:\Z|[,.;:!]| - | because\b)", phrase, re.IGNORECASE)
    return FinalAnswer.of(found[1].lower()) if found else None


def list_in(phrase: str) -> FinalAnswer | None:
    """Names may come in any order. Numbers and letters may be a sequence, unless a word joins them."""
    if re.search(r"[(){}\[\]]", phrase):
        return None
    items = re.split(r",? (?:and|or|&) |[,;] |,(?!\d{3}\b)", phrase)
    if len(items) < 2 or any(not 0 < len(item.split()) <= 4 for item in items):
        return None
    values = [_value_of_an_item(item, items) for item in items]
    are_names = all(re.fullmatch(r"[^\W\d][^\d=<>]+", item) for item in items)
    has_steps = re.search(r"\b(?:then|before|after|first)\b", phrase)
    if (are_names or re.search(r" (?:and|or|&) ", phrase)) and not has_steps:
        values.sort()
    are_alternatives = " or " in phrase and are_names
    return FinalAnswer.of((" or " if are_alternatives else ", ").join(values))


def _value_of_an_item(item: str, items: list[str]) -> str:
    """In `x = 1 or x = 5` the variable says nothing, and in `x = 1, y = 5` it does."""
    variables = {other.partition("=")[0].strip() for other in items if "=" in other}
    number = None if len(variables) > 1 else number_in_a_phrase(item.strip())
    return number.shown if number else words_in(item.strip()).value


def words_in(phrase: str) -> FinalAnswer:
    if is_a_formula(phrase):
        return FinalAnswer(as_words(phrase), as_words(phrase), "formula")
    return FinalAnswer.of(as_words(re.sub(r"^(?:[Tt]he|[Aa]n?) (?=\w{2})", "", phrase)))


def name_in_a_sentence(sentence: str) -> FinalAnswer | None:
    """What a statement ends by naming: `The capital is Paris`, or `It is **blue**`."""
    stressed = re.search(r"\w[^*]* \*\*([^*:]{1,60})\*\*\W*\Z", sentence)
    sentence = plain(sentence)
    named = re.search(
        r" (?:is|was|are|were) (?:the )?((?:[A-Z][\w.'-]*(?: of| the)?(?: |\Z)){1,5})\Z", sentence
    )
    found = stressed or named
    if not found or _NEGATION.search(sentence):
        return None
    name = plain(found[1])
    return words_in(name).about(*names_in(sentence.removesuffix(name)))
