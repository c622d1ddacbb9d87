"""A flood of one or two characters, or of whitespace."""

from turnward.actors.guard.rules.base import Finding, Rule, RuleBudget, how_many
from turnward.protocol.settings import GuardSettings

_LOOK = 20
_STRIDE = 48


class Flood(Rule):
    """The tail is a flood of one or two characters, or of whitespace."""

    name = "flood"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self.due = _STRIDE
        self.reach = max(settings.flood_chars, rule_budget.data_chars) + _LOOK

    def enabled(self) -> bool:
        return self.settings.flood_chars > 0

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        while self.due <= base + len(text):
            finding = self._look(text, self.due - base, base)
            if finding:
                return finding
        return self._look(text, len(text), base) if final and len(text) >= _LOOK else None

    def _look(self, text: str, at: int, base: int) -> Finding | None:
        tail = text[at - _LOOK : at]
        self.due = base + at + _STRIDE
        self.level = 0.0
        blank = tail.isspace()
        if not blank and len(set(tail)) > 2:
            return None
        recent = text[max(0, at - self.reach) : at]
        length = len(recent) - len(recent.rstrip(None if blank else tail))
        needed = max(self.settings.flood_chars // _haste(tail), self.rule_budget.data_chars, 1)
        self.level = min(1.0, length / needed)
        if length < needed:
            self.due = base + at + min(_STRIDE, needed - length)
            return None
        unit = "".join(dict.fromkeys(recent[-length:]))
        return Finding(self.name, unit, length // len(unit), base + at, base + at - length + len(unit))


def _haste(tail: str) -> int:
    """How many times sooner a flood of this is cut. Dividers run for a line or two, and letters do not."""
    if 4 * how_many(str.isalpha, tail) < _LOOK:
        return 1
    return 3 if tail.isascii() else 5  # An ideograph says more than a letter.
