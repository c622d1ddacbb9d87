"""A phrase that the user listed comes back densely."""

from collections import deque
from dataclasses import dataclass

from turnward.actors.guard.rules.base import Finding, Rule, RuleBudget
from turnward.protocol.settings import GuardSettings


@dataclass
class _Count:
    phrase: str
    starts: deque[int]
    searched: int = 0
    since: int | None = None
    repeats: int = 0


class Phrase(Rule):
    """A phrase that the user listed comes back densely."""

    name = "phrase"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._counts = [_Count(p, deque(maxlen=settings.phrase_repeats)) for p in settings.phrases]
        self.reach = max(map(len, settings.phrases), default=0)

    def enabled(self) -> bool:
        return self.settings.phrases_enabled and bool(self._counts)

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        found = (self._follow(count, text, base) for count in self._counts)
        return min(filter(None, found), key=lambda finding: finding.offset, default=None)

    def _follow(self, count: _Count, text: str, base: int) -> Finding | None:
        needed = self.settings.phrase_repeats
        size = len(count.phrase)
        starts = count.starts
        while (at := text.find(count.phrase, max(0, count.searched - base))) >= 0:
            starts.append(base + at)
            end = base + at + size
            count.searched = end
            if len(starts) < needed or needed * size < self.settings.phrase_share * (end - starts[0]):
                count.since = None
                continue
            if count.since is None:
                count.since = starts[1]
                count.repeats = needed - 1
            count.repeats += 1
            if end - count.since >= self.rule_budget.chars:
                return Finding(self.name, count.phrase, count.repeats, end, count.since)
        count.searched = max(count.searched, base + len(text) - size + 1)
        return None
