"""Text that has been said before, though not in one exact cycle.

Each rule takes a short probe from the end of the stream at intervals, and looks for it in the recent
text. A probe that was there already adds to a score, and a new one takes several times as much
away. So the score only climbs while nearly everything is old. Probes are characters, not words, so
they need no spaces, and the search needs no table beside the text itself.
"""

import re
from typing import ClassVar

from turnward.actors.guard.rules import NUMBER, Rule, RuleBudget, how_many
from turnward.actors.guard.rules.exact import is_data
from turnward.actors.guard.rules.lines import ends_in_data
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings

_IDLE_STRIDE = 64
_STRIDE = 12
_DENSE = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
"""Scripts in which a character says about as much as a short word."""
_DENSITY = 2.5
_DATA_WEIGHT = 0.05
_DATA_REACH = 2_000
"""Rows that carry data end by themselves, so they count for little."""
_CODE = re.compile(r"[{}\[\]<>=_\\/\"|;$]")
_DIGITS = re.compile(r"\d{1,15}")


class Echo(Rule):
    """Long stretches come back word for word, in any order and with small changes."""

    name = "echo"
    probe: ClassVar[int] = 32
    penalty: ClassVar[int] = 3
    credit: ClassVar[float] = 0.6
    """How far a second copy alone can take the score. Quoting and redrafting stop there."""

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self.due = _IDLE_STRIDE
        self.reach = max(settings.window, _DATA_REACH) + _IDLE_STRIDE
        # Reasoning goes back over its own words more than an answer does.
        self._needed = max(self.threshold() * (3 if rule_budget.stream == "reasoning" else 1), self.budget())
        self._looked = 0
        self._start = 0
        self._score = 0.0
        self._fenced = False
        self._judged = ""
        self._data = False

    def threshold(self) -> int:
        return self.settings.echo_chars

    def budget(self) -> int:
        return self.rule_budget.chars

    def enabled(self) -> bool:
        return self.threshold() > 0

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        end = base + len(text)
        while self.due <= end or (final and self._looked < end):
            offset = min(self.due, end)
            finding = self._look(text, self._looked - base, offset - base, base)
            self._looked = offset
            self.due = offset + (_STRIDE if self._score else _IDLE_STRIDE)
            if finding:
                return finding
        return None

    def source(self, text: str, last: int, at: int) -> tuple[str, int]:
        """The text to search, and where it ends."""
        return text, at

    def weight(self, text: str, at: int) -> float:
        """How much it says that the text before `at` is repeated. For indentation and borders, nothing."""
        if is_data(text[max(0, at - self.probe) : at]):
            return 0
        return _DATA_WEIGHT if self._in_data(text, at) else 1

    def _in_data(self, text: str, at: int) -> bool:
        window = text[max(0, at - _DATA_REACH) : at].rpartition("\n")[0] + "\n"
        if window[-200:] != self._judged:  # Once for each line.
            self._judged = window[-200:]
            self._data = ends_in_data(window)
        return self._data

    def _look(self, text: str, last: int, at: int, base: int) -> Finding | None:
        if text.count("```", max(0, last - 2), at) % 2:
            self._fenced = not self._fenced
        source, end = self.source(text, last, at)
        probe = source[max(0, end - self.probe) : end]
        dense = not probe.isascii() and 2 * len(_DENSE.findall(probe)) > len(probe)
        if dense:
            probe = probe[-round(self.probe / _DENSITY) :]
        first = max(0, end - self.settings.window)
        once = source.rfind(probe, first, end - len(probe))
        gain = min(at - last, _STRIDE) * (_DENSITY if dense and not self.budget() else 1)
        before = source.rfind(probe, first, once) if once > 0 else -1
        twice = before >= 0
        recent = text[max(0, at - 160) : at]
        in_code = once >= 0 and (
            self._fenced or self.rule_budget.stream == "tool" or 10 * len(_CODE.findall(recent)) > len(recent)
        )
        # Code is drafted, corrected and written again, and its tests look alike. Only a fourth copy counts.
        if in_code:
            old = source.rfind(probe, first, max(first, before)) >= 0
        else:
            old = twice or (once >= 0 and self.credit > 0)
        if not old:
            if self._score:
                self._score = max(0.0, self._score - self.penalty * gain)
                self.level = self._score / self._needed
            return None
        gain *= self.weight(text, at)
        if not self._score:
            self._start = base + last
        if in_code:
            gain /= max(self.threshold() * self.settings.code_factor / self._needed, 1)
        ceiling = self._needed if twice else max(self._score, self.credit * self._needed)
        self._score = min(self._score + gain, ceiling)
        self.level = self._score / self._needed
        if self._score < self._needed:
            return None
        unit = source[max(once + len(probe), end - 120) : end].strip() or probe
        return Finding(self.name, unit, source.count(probe, first, end), base + at, self._start)


class CounterEcho(Echo):
    """An echo with its numbers masked: only a counter is moving."""

    name = "counter"
    _masked = ""

    def threshold(self) -> int:
        return self.settings.counter_chars

    def budget(self) -> int:
        return self.rule_budget.data_chars

    def source(self, text: str, last: int, at: int) -> tuple[str, int]:
        fresh = NUMBER.sub("#", text[last:at])
        if self._masked.endswith("#"):  # The last look may have cut a number in two.
            fresh = fresh.removeprefix("#")
        if len(self._masked) > self.reach + 1_024:
            self._masked = self._masked[-self.reach :]
        self._masked += fresh
        return self._masked, len(self._masked)

    def weight(self, text: str, at: int) -> float:
        """Measurements are news even when only they change. Numbers that march in step are not."""
        recent = text[max(0, at - 160) : at]
        if not any(map(str.isalnum, recent[-self.probe :])):
            return 0
        digits = how_many(str.isdigit, recent)
        letters = how_many(str.isalpha, recent)
        if letters and letters >= self.settings.numbered_share * (letters + digits):
            if self._in_data(text, at):
                return _DATA_WEIGHT
            return 2 if 45 * digits < letters and not self.budget() else 1  # Prose, but for its list numbers.
        return 1 if _marching([int(number) for number in _DIGITS.findall(recent)[1:-1]]) else 0


class Paraphrase(Echo):
    """The same few phrases, reordered and reworded, with next to nothing new between them."""

    name = "paraphrase"
    probe = 10
    penalty = 6
    credit = 0

    def threshold(self) -> int:
        return self.settings.paraphrase_chars

    def weight(self, text: str, at: int) -> float:
        recent = text[max(0, at - 160) : at]
        if is_data(recent[-16:]) or 8 * how_many(str.isdigit, recent) > len(recent):
            return 0
        return _DATA_WEIGHT if self._in_data(text, at) else 1


def _marching(numbers: list[int]) -> bool:
    """Whether, read as rows of a few columns, nearly every column moves by a constant step."""
    for columns in range(1, min(9, len(numbers) // 3 + 1)):
        triples = list(zip(numbers, numbers[columns:], numbers[2 * columns :], strict=False))
        even_steps = [b for a, b, c in triples if a + c == 2 * b]
        if len(even_steps) >= 0.9 * len(triples):
            return True
    return False
