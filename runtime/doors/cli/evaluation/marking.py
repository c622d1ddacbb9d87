"""What a row of `eval` says is right, and whether a sample gives it."""

import re
from dataclasses import dataclass

from turnward.protocol.answers import FinalAnswer
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import AnswerKind
from turnward.runtime.agent.functions import as_text
from turnward.runtime.doors.cli.batches.questions import LETTERS, RowQuestion, structured
from turnward.runtime.doors.cli.batches.rows import ANSWERING
from turnward.runtime.flows.finders import Finder


@dataclass(frozen=True)
class AnswerKey:
    """The answers that are right and, for a row with `choices`, those that are known to be wrong."""

    finder: Finder
    right: list[FinalAnswer]
    wrong: list[FinalAnswer]

    @classmethod
    async def of(
        cls, question: RowQuestion, finder: Finder, kind: AnswerKind, first_place: int | None
    ) -> "AnswerKey | None":
        """None if the row has no answer. `first_place` is the number of its first choice, if it is known."""
        expected = expected_in(question)
        if expected is None:
            return None
        right = _accepted(expected, kind)
        wrong = []
        if question.choices:
            place = _place_among(question.choices, expected, first_place)
            options = [[letter, choice] for letter, choice in zip(LETTERS, question.choices, strict=False)]
            right = options.pop(place)
            wrong = [text for option in options for text in option if text not in right]
        key = cls(finder, await _readings(right, finder), await _readings(wrong, finder))
        if not key.right:
            raise TurnwardError(
                "bad_input", f"The row's answer, {right[0][:80]!r}, is not of the kind `{kind}`."
            )
        return key

    async def accepts(self, answer: FinalAnswer | None) -> bool:
        if answer is None:
            return False
        if answer.form == "option" and self.wrong:  # The letter decides, whatever words follow it.
            return answer.value == self.right[0].value
        if any(answer.essence == expected.essence for expected in self.right):
            return True
        return await self._is_among(answer, self.right) and not await self._is_among(answer, self.wrong)

    async def _is_among(self, answer: FinalAnswer, known: list[FinalAnswer]) -> bool:
        for expected in known:
            if await self.finder.is_right(answer, expected):
                return True
        return False


def expected_in(question: RowQuestion) -> object:
    return next((question.fields[name] for name in ANSWERING if name in question.fields), None)


async def _readings(texts: list[str], finder: Finder) -> list[FinalAnswer]:
    return [answer for text in texts for answer in await finder.expected(text)]


def _accepted(expected: object, kind: AnswerKind) -> list[str]:
    """A list is of accepted answers, unless it is the answer itself, as one of only numbers is."""
    value = structured(expected)
    if isinstance(value, dict) and "answer_start" in value:  # SQuAD's spans of a passage.
        return [as_text(text) for text in value.get("text") or [""]]
    if not isinstance(value, list) or kind == "json":
        return [as_text(expected)]
    are_alternatives = kind == "number" or any(isinstance(item, str) for item in value)
    return [as_text(item) for item in (*(value if are_alternatives else ()), expected)]


def _place_among(choices: list[str], expected: object, first_place: int | None) -> int:
    """Of the right choice, which a row gives by its letter or its text. A number could count from 0 or 1."""
    text = as_text(expected).strip()
    if first_place is not None and text.isdecimal() and 0 <= int(text[:9]) - first_place < len(choices):
        return int(text) - first_place
    by_text = [place for place, choice in enumerate(choices) if choice.casefold() == text.casefold()]
    letter = re.fullmatch(r"\(?([A-J])(?:[.)](?: .*)?)?", text, re.IGNORECASE | re.DOTALL)
    by_letter = LETTERS.index(letter[1].upper()) if letter else len(choices)
    may_be_a_place = isinstance(expected, int) and expected < len(choices) and by_text != [expected]
    if by_letter < len(choices) and (len(text) == 1 or not by_text):
        return by_letter
    if by_text and not may_be_a_place:
        return by_text[0]
    why = "could be a place, counted from 0 or from 1" if text.isdecimal() else "is none of its choices"
    raise TurnwardError(
        "bad_input", f"The row's answer, {text[:80]!r}, {why}. Give its letter, or pass --count-from."
    )
