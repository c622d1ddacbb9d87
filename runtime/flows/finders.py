"""Finds the final answers of one pool of candidates, and says whether one is a known answer."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable

import trio
from msgspec.structs import replace

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import one_per_run
from turnward.actors.selector.answers import agree, expected_answers, final_answer
from turnward.actors.selector.answers.agreement import are_at_odds
from turnward.actors.selector.answers.finding import answer_as_given, last_sentence
from turnward.actors.selector.answers.words import NEGATION
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.settings import VerifySettings
from turnward.runtime.flows.math_processes import MOST_SECONDS, MathVerify, TooHard

AnswerFunction = Callable[[str], Awaitable[str | None]]
"""A Python caller's `answer_after`."""

_TOO_HARD = f"Math-Verify could not read or compare an answer in {MOST_SECONDS:g} s."
_GIVEN_UP_AFTER = 2
_reading = one_per_run("readers of answers", lambda: FairLimiter(1))
"""A text can take 50 ms to read. So other tasks get a turn between two, and tenants take turns."""
_IN_DELIMITERS = re.compile(r"\$[^$]+\$|\\\(.+\\\)|\\\[.+\\\]|\\boxed", re.DOTALL)


class Finder:
    """Finds and compares answers by the rules of `selector/answers`."""

    def __init__(
        self, options: VerifySettings, function: AnswerFunction | None, timeout_ms: int, tenant: str | None
    ) -> None:
        self.doubt = ""
        """Why some answer was not found or not compared, if it was for lack of time."""
        self._kind = options.answer
        self._after = options.answer_after
        self._function = function
        self._timeout_ms = timeout_ms
        self._tenant = tenant

    async def find(self, text: str) -> FinalAnswer | None:
        if not self._function:
            async with _reading().place_for(self._tenant):
                await trio.lowlevel.checkpoint()
                return final_answer(text, self._after, self._kind)
        with trio.move_on_after(self._timeout_ms / 1000):
            found = await self._function(text)
            return answer_as_given(found, self._kind) if found else None
        self.doubt = f"`answer_after` took over {self._timeout_ms} ms (check_timeout_ms)."
        return None

    async def expected(self, text: str) -> list[FinalAnswer]:
        """The readings of an answer that is known to be right."""
        return expected_answers(text, self._kind)

    async def is_right(self, answer: FinalAnswer, expected: FinalAnswer) -> bool:
        return agree(answer, expected)


class PlaceholderFinder(Finder):
    """A dry run's. No two of its placeholders agree."""

    async def find(self, text: str) -> FinalAnswer | None:
        return FinalAnswer.of(text)


class MathFinder(Finder):
    """An answer that Math-Verify finds equal to an earlier one takes its value."""

    def __init__(
        self,
        options: VerifySettings,
        function: AnswerFunction | None,
        timeout_ms: int,
        math: MathVerify,
        tenant: str | None,
    ) -> None:
        super().__init__(options, function, timeout_ms, tenant)
        math.require_installed()
        self._math = math
        self._distinct: list[FinalAnswer] = []
        self._too_hard = Counter[str]()
        self._one_by_one = trio.StrictFIFOLock()

    async def find(self, text: str) -> FinalAnswer | None:
        answer = await super().find(text)
        async with self._one_by_one:
            if not (answer or self._function or self._after):
                answer = await self._formula_in(last_sentence(text))
            if not answer:
                return None
            answer = await self._as_mathematics(answer)
            for earlier in self._distinct:
                if await self._gives(earlier, answer) and await self._gives(answer, earlier):
                    return replace(answer, value=earlier.value, shown=_shown_as(answer, earlier))
            self._distinct.append(answer)
            return answer

    async def expected(self, text: str) -> list[FinalAnswer]:
        return [await self._as_mathematics(answer) for answer in await super().expected(text)]

    async def is_right(self, answer: FinalAnswer, expected: FinalAnswer) -> bool:
        return not are_at_odds(answer, expected) and await self._gives(expected, answer)

    async def _formula_in(self, sentence: str) -> FinalAnswer | None:
        """Math-Verify would take any last number, so it is shown only a sentence that has a formula."""
        if not _IN_DELIMITERS.search(sentence) or NEGATION.search(sentence):
            return None
        try:
            written = await self._math.read(sentence, self._tenant)
        except TooHard:
            self.doubt = _TOO_HARD
            return None
        return FinalAnswer(written, written, "formula", source=sentence) if written else None

    async def _as_mathematics(self, answer: FinalAnswer) -> FinalAnswer:
        """The answer, with a `source` that Math-Verify can read. It has none if it is not mathematics."""
        source = answer.source
        if answer.form == "number":
            percent = "\\%" if "percent" in answer.detail else ""
            return answer.written_as(f"${answer.value}{percent}$")
        if answer.form == "words" and (formula := await self._formula_in(source)):
            return formula
        has_signs = re.search(r"[\d\\^=<>+]", source) and not _has_prose(source)
        if not (answer.form == "formula" or (answer.form == "words" and has_signs)):
            return answer.written_as("")
        if _IN_DELIMITERS.search(source):
            return answer
        return answer.written_as(f"$\\boxed{{{source.strip('*.$ ')}}}$")

    async def _gives(self, expected: FinalAnswer, answer: FinalAnswer) -> bool:
        if expected.value == answer.value or agree(expected, answer):
            return True
        pair = (expected.source, answer.source)
        if not all(pair) or _are_exact(expected, answer):
            return False
        if any(self._too_hard[source] >= _GIVEN_UP_AFTER for source in pair):
            return False
        try:
            return await self._math.gives(*pair, self._tenant)
        except TooHard:
            self.doubt = _TOO_HARD
            self._too_hard.update(pair)
            return False


def _has_prose(source: str) -> bool:
    """It has words, which Math-Verify would take for a product of variables."""
    bare = re.sub(
        r"\\(?:text\w*|mbox|begin|end)\{[^{}]*\}|\\[A-Za-z]+|\b(?:and|sqrt|sin|cos|tan|log)\b", "", source
    )
    return bool(re.search(r"[^\W\d_]{3}", bare))


def _are_exact(*answers: FinalAnswer) -> bool:
    """Two decimals are compared as they are. Math-Verify would round them to six places."""
    return all(
        one.form == "number" and "/" not in one.value and "percent" not in one.detail for one in answers
    )


def _shown_as(answer: FinalAnswer, earlier: FinalAnswer) -> str:
    return answer.shown if are_at_odds(answer, earlier) else earlier.shown
