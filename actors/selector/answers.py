"""A text's final answer, in a form in which equal answers are equal strings. Pure."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

_TAIL = 8_000
"""Unless all of it is JSON, an answer is looked for only this near the end."""
_SAID = re.compile(
    r"\banswer\W{0,3}(?:is\b(?! not\b)|[:：])|\bfinal answer\W*\n"
    r"|答案\s*[是为:：]|答え\s*は|^#### (?=\W?\d\S*\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_LAST_FENCE = re.compile(r"```[^\n`]*\n((?:(?!```).)*)```\s*\Z", re.DOTALL)
_ANY_FENCE = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)
_SENTENCE_END = re.compile(
    r"(?:(?<=\d)|(?<=\w{4})|(?<=[\s(][A-Z])|(?<=\byes)|(?<=\bno)|(?<=[*)$]))[.!] |。", re.I
)
_LATEX_TEXT = re.compile(r"\\(?:text\w*|math(?:rm|bf))\{([^{}]*)\}")
_DECORATION = re.compile(r"""\*\*|\\(?:left|right|[()\[\]!,;])|\\?\$|[`"“”„«»「」€£¥]""")
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?(?<=\d)")
_IN_WORDS = re.compile(r"(?:[a-z' ]+ )?(-?\d[\d,.]*) ?%?(?: [a-z' ]+)?")
_CHANGES_A_NUMBER = re.compile(
    r"\b(?:hundred|thousand|dozen|[a-z]+illion|pi|not|no|than|over|under|least|most|minus|negative|[b-z])\b|n't"
)
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-"), ord("’"): ord("'")}


def final_answer(text: str, after: str | None = None) -> str | None:
    """The answer that a text comes to. None if there is none, as when the text lacks the marker `after`."""
    if after is not None:
        _, marker, rest = text.rpartition(after)
        return (_as_json(rest) or normalised(_boxed(rest) or _first_line(rest))) if marker else None
    if whole := _as_json(text):
        return whole
    tail = text[-_TAIL:].strip()
    if boxed := _boxed(tail):
        return normalised(boxed)
    for said in reversed(list(_SAID.finditer(tail))):
        rest = tail[said.end() :].lstrip(" :：*")
        if answer := _as_json(rest) or normalised(_SENTENCE_END.split(f" {_first_line(rest)}")[0]):
            return answer
    for block in [tail[tail.rfind("\n{") + 1 :], *reversed(_ANY_FENCE.findall(tail))]:
        if value := _as_json(block):
            return value
    if fenced := _LAST_FENCE.search(tail):
        return " ".join(fenced[1].split()) or None
    return next(filter(None, map(normalised, reversed(tail.splitlines()))), None)


def normalised(answer: str) -> str | None:
    if value := _as_json(answer):
        return value
    answer = _DECORATION.sub("", _LATEX_TEXT.sub(r"\1", answer.translate(_NARROW)))
    answer = " ".join(answer.replace(r"\dfrac", r"\frac").replace(r"\%", "%").replace("{,}", ",").split())
    answer = answer.casefold().lstrip(" :*_'‘").rstrip(" .。!,;*_'")
    if (equation := re.fullmatch(r"[^=,<>!]+= ?(.+)", answer)) and _NUMBER.fullmatch(equation[1]):
        answer = equation[1]
    if choice := re.fullmatch(r"\(?(\w)\)|\[([a-z])\]", answer):
        return choice[1] or choice[2]
    if _NUMBER.fullmatch(answer):
        digits = f"{Decimal(answer.replace(',', '')):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return (answer.replace(" ", "") if re.search(r"[\\=^/]", answer) else answer) or None


def ballots(answers: Sequence[str | None]) -> list[str | None]:
    """What each answer counts for in a vote: `she has 18 eggs` counts for `18`, if another said just that."""

    def ballot(answer: str) -> str | None:
        found = _IN_WORDS.fullmatch(answer)
        number = normalised(found[1]) if found and not _CHANGES_A_NUMBER.search(answer) else None
        return number if number and number in answers else answer

    return [answer and ballot(answer) for answer in answers]


def _first_line(text: str) -> str:
    return next((line for line in text.splitlines() if re.search(r"\w", line) and "```" not in line), "")


def _boxed(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    if not box:
        return None
    depth = 1
    for place, character in enumerate(rest):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if not depth:
            return rest[:place]
    return None


def _as_json(text: str) -> str | None:
    text = text.strip().removeprefix("```json").strip("`\n. ")
    if text.startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError, ValueError):
            value = msgspec.json.Decoder(float_hook=_number).decode(text)
            return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    return None


def _number(digits: str) -> Any:
    number = float(digits)
    return int(number) if number.is_integer() else number
