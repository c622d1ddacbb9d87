"""Reads an answer that is a number. One that is only part of an expression, a range or a name is not."""

import re

from turnward.actors.selector.answers.quantities import Quantity, quantities_in
from turnward.actors.selector.answers.spelling import plain
from turnward.actors.selector.answers.words import NEGATION, directions_in, is_small, stems_in, subjects_of
from turnward.protocol.answers import FinalAnswer

_IN_WORDS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty
"""
_NUMBER_WORDS = {word: str(number) for number, word in enumerate(_IN_WORDS.split())}
_CHANGED_BY_WHAT_IS_BEFORE = re.compile(
    r"(?:\b(?:than|under|above|below|least|most|between|or|up to|root of|half of|twice|times|plus|divided by"
    r"|out of|point|sqrt|log|ln|sin|cos|tan|mod|not|is over)|(?<!\w )\bover"
    r"|不是|不等于|至少|最多|超过|大于|小于|根号|分之|负|第"
    r"|[-+*/^<>√±{_\\|]|[<>!]=|\d:|\\[a-z]+|\w\() ?\Z",
    re.IGNORECASE,
)
_CHANGED_BY_WHAT_IS_AFTER = re.compile(
    r"[^ ,.;:)\]?'\u3000-\ud7af]|[.:]\d| ?[-+*/^<>√±}!|\\]| ?分之| (?:in|to|of) \d+\Z"
    r"| (?:or|pi|[ixyzkb]|squared|cubed|factorial|and a half|halves|thirds?|quarters? of|fourths?|fifths?"
    r"|tenths?|e|mil|below zero|and (?:up|above|over|below|under)|\w+illion\w*)\b(?!-)"
    r"| (?:is|was)(?:n't| not| wrong| incorrect)"
)
_GIVES_THE_SETTING = re.compile(
    r"\b(?:in|for|after|before|over|per|at|on|each|every|all|the|from|with|by|within|during|first|last|next"
    r"|by \w+ing|these|those|her|his|their"
    r"|(?<!total )(?<!sum )(?<!cost )(?<!profit )of) \Z",
    re.IGNORECASE,
)
_IS_THE_SUBJECT = re.compile(r" is (?!the |our |your |correct|right)")
"""As in `17 is prime`."""
_OPENS_WITH_THE_SETTING = re.compile(r"(?:In|After|Before|Since|On|At|For|With) ")
_HEDGE = re.compile(
    r"^(?:about|around|approximately|roughly|exactly|equal to|a total of"
    r"|approx\.?|ca\.|simply|just|≈|~|大?约) ?",
    re.I,
)
_PINS_IT_DOWN = re.compile(r"(?:(?<=\d )|(?<= by )|(?<= is )|(?<=[ap]m on ))[A-Z][a-z]+(?: [A-Z][a-z]+)*")
"""A month, a day, an author or a winner."""
_A_RATE = re.compile(r"(?: [a-z]+)?(?:(?: per | an? | each | every | ?/ ?)([a-z]+)| ([a-z]+ly))\b")
_PERIODS = {"second": "s", "minute": "min", "hour": "h", "hourly": "h", "day": "day", "daily": "day"}
_PERIODS |= {word: period for period in ("week", "month", "year") for word in (period, f"{period}ly")}
_A_VARIABLE = re.compile(r"[a-zA-Z](?: ?\+ ?[a-z])*")
_A_NAME_FOR_A_VALUE = re.compile(r"[^\W\d]\w{0,30}(?:\([^()]{1,20}\))?|[^\W\d]{2}[^\d=<>+*/^\\-]*")
_ALGEBRA = re.compile(r"\d[a-cnprtx-z]\b|[-+*/^] ?[a-z]\b(?!')|(?<![\w'])(?<!\d )[a-z] ?[-+*/^]|[<>!]\Z")
_ARITHMETIC = re.compile(r"\d ?[-+*/x] ?\W?\d[^=]*\Z")
_AN_EARLIER_VALUE = re.compile(r"\b[a-zA-Z]\w? ?= ?[^=]{1,30}(?:[,;]| or| and) [a-zA-Z]\w? ?=")


def number_in_a_phrase(phrase: str) -> FinalAnswer | None:
    """A plain phrase that is a number, with at most its unit, its working, or a few words after it."""
    if "=" in phrase:
        return _result_of(phrase)
    phrase = _exact_side_of(_HEDGE.sub("", phrase))
    phrase = re.sub(r"^\d{1,3}(?: \d{3})+(?![\d/])", lambda found: found[0].replace(" ", ""), phrase)
    phrase = re.sub(r"^\(([^(),]+)\)$", r"\1", phrase)
    match list(quantities_in(_NUMBER_WORDS.get(phrase.casefold(), phrase))):
        case [only] if not only.before and _stands_alone(only):
            if NEGATION.search(only.after) or _IS_THE_SUBJECT.match(only.after):
                return None
            counted = _what_it_counts(only)
            directions = directions_in("", only.after)
            shown = (
                f"{only.written}{only.after.lower()}" if directions else " ".join([only.written, *counted])
            )
            detail = _units_of(only) | stems_in(" ".join(counted))
            return FinalAnswer(only.value, shown, "number", detail, directions=directions)
    return None


def _exact_side_of(phrase: str) -> str:
    """`1/3 ≈ 0.33` is 1/3, but `5 miles ≈ 8 km` and `x ≈ 8` are 8."""
    left, about, right = phrase.partition("≈")
    return (left if not about or re.fullmatch(r"[-\d/.,%$ ]+", left) else right).strip()


def _result_of(equation: str) -> FinalAnswer | None:
    """`x = 18` and `10 + 8 = 18` give 18. `2x + y = 18` is an equation, and `x = 1, y = 2` two answers."""
    left, *steps, result = [part.strip() for part in equation.split("=")]
    if left.endswith(("<", ">", "!")) or any(re.search(r"[<>!;]|,\D|\b(?:or|and)\b", step) for step in steps):
        return None
    has_letters = re.search(r"[^\W\d]", re.sub(r"\\[a-z]+|(?<=\d )x(?= \d)", "", left))
    if has_letters and not (steps or _A_VARIABLE.fullmatch(left) or _A_NAME_FOR_A_VALUE.fullmatch(left)):
        return None
    answer = number_in_a_phrase(result)
    return answer.about(left) if answer and left in ("x", "y", "z") else answer  # Each may be an axis.


def number_in_a_sentence(sentence: str) -> FinalAnswer | None:
    """The one number that a sentence states. Others may only give its setting, as in `$18 in 2 days`."""
    sentence = plain(_only_what_is_stressed(sentence))
    sentence = re.sub(
        r"(\d[^()]*) \((?=[^()]*\d)[^()]*\)\Z", r"\1", sentence
    )  # What follows in brackets only explains.
    sentence = re.sub(r"(= ?[-\d/]+) ?≈ ?[-\d.]+", r"\1", sentence)
    working, _, result = sentence.replace("≈", "=").rpartition("=")
    last_step = working.rpartition("=")[2]
    if _ALGEBRA.search(last_step, max(0, len(last_step) - 24)) or _AN_EARLIER_VALUE.search(sentence):
        return None
    stated = list(quantities_in(result))
    if len(stated) > 1:
        stated = [one for one in stated if not _GIVES_THE_SETTING.search(one.before[-20:])]
    if len(stated) != 1:
        return None
    [only] = stated
    leading_up = only.before if _ARITHMETIC.search(working) else working + only.before
    if not _stands_alone(only) or NEGATION.search(leading_up) or _is_part_of_a_name(only):
        return None
    if not working and ", which " in only.before:
        return None
    if not working and (_IS_THE_SUBJECT.match(only.after) or _OPENS_WITH_THE_SETTING.fullmatch(only.before)):
        return None
    directions = directions_in(only.before, only.after)
    detail = _units_of(only) | frozenset(_PINS_IT_DOWN.findall(sentence))
    return FinalAnswer(only.value, only.written, "number", detail, subjects_of(sentence), directions)


def _only_what_is_stressed(sentence: str) -> str:
    """If just one part in bold has a number, the sentence without its other numbers."""
    stressed = [part for part in re.findall(r"\*\*([^*]+)\*\*", sentence) if re.search(r"\d", part)]
    if len(stressed) != 1 or re.search(r"= ?\W{0,2}\*\*", sentence):
        return sentence
    before, _, after = sentence.partition(f"**{stressed[0]}**")
    of_a_sum = re.compile(r"[\d=+*/]|(?<=\d )-")
    return f"{of_a_sum.sub('', before)}{stressed[0]}{of_a_sum.sub('', after)}"


def _stands_alone(quantity: Quantity) -> bool:
    after = re.sub(r"^ ?/ ?[a-z]{3,}", "", quantity.after)  # As in `$18/day`.
    is_changed = _CHANGED_BY_WHAT_IS_BEFORE.search(quantity.before[-20:]) or _CHANGED_BY_WHAT_IS_AFTER.match(
        after
    )
    return not is_changed


def _is_part_of_a_name(quantity: Quantity) -> bool:
    """As in `Apollo 11`."""
    found = re.search(r"\b[A-Z]\w* \Z", quantity.before[-40:])
    return bool(found and not is_small(found[0]))


def _what_it_counts(quantity: Quantity) -> list[str]:
    """The words that follow it, up to the first small one. In Chinese, one character stands for them."""
    if quantity.unit:
        return []
    if measure := re.match(r" ?[个個]?([\u3000-\ud7af])", quantity.after):
        return [] if re.match(r"[个個\u3000-\u30ff]|[입이]", measure[1]) else [measure[1]]
    counted: list[str] = []
    for word in re.findall(r"[^\W\d]+|[^\s'-]", quantity.after)[:4]:
        if is_small(word) or not word.isalpha():
            break
        counted.append(word.casefold())
    return counted


def _units_of(quantity: Quantity) -> frozenset[str]:
    """Its unit, and its period if it is a rate. A speed is a unit of its own."""
    found = _A_RATE.match(quantity.after)
    period = _PERIODS.get(found[1] or found[2]) if found else None
    if quantity.unit in ("celsius", "fahrenheit"):
        return frozenset([quantity.unit, "degree"])
    if (speed := f"{quantity.unit}/{period}") in ("mile/h", "km/h", "m/s"):
        return frozenset([speed])
    return frozenset(filter(None, [quantity.unit, period and f"per {period}"]))
