"""The rules for text that repeats nothing, but does not stop."""

import re

from turnward.actors.guard.rules import Rule, RuleBudget, how_many
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings

_BREAK = re.compile(r"""[^\w '’"“”‑–—*&/()（）「」・-]""")
"""Also a combining mark, which spares the scripts that are written with no punctuation."""
_CJK = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


class Salad(Rule):
    """Words run on, ever new, with no sentence ending."""

    name = "salad"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._needed = settings.salad_chars + rule_budget.chars
        self.due = self._needed
        self.reach = self._needed

    def enabled(self) -> bool:
        return self.settings.salad_chars > 0

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        while self.due <= base + len(text):
            stretch = text[self.due - base - self._needed : self.due - base]
            if last := _BREAK.search(stretch[::-1]):
                self.due += self._needed - last.start()
            elif _is_words(stretch):
                summary = f"It ran on for {self._needed} characters without ending a sentence."
                return Finding(self.name, stretch[-120:], 1, self.due, self.due - self._needed, summary)
            else:
                self.due += self._needed // 2 + 1
        return None


def _is_words(stretch: str) -> bool:
    """Whether it is words, and not base64, hex, DNA, proteins or a row of numbers."""
    size = len(stretch)
    if 2 * len(_CJK.findall(stretch)) > size:
        return True
    if (
        how_many(str.islower, stretch) < 0.6 * size
        or 20 * how_many(str.isdigit, stretch) > size
        or len(set(stretch)) < 16
    ):
        return False
    vowels = sum(map(stretch.count, "aeiou"))
    return vowels > 0.25 * size if stretch.isascii() else " " in stretch


class ThinkingLimit(Rule):
    """Reasoning has gone on for too long. That is no loop, but it too is cut where this fires."""

    name = "reasoning_chars"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self.due = settings.reasoning_chars + 1

    def enabled(self) -> bool:
        return self.settings.reasoning_chars > 0 and self.rule_budget.stream == "reasoning"

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        if base + len(text) < self.due:
            return None
        summary = f"The reasoning passed guard.reasoning_chars ({self.settings.reasoning_chars})."
        return Finding(self.name, "", 1, self.due, self.due, summary)
