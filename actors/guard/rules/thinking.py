"""Reasoning that goes on for too long."""

from turnward.actors.guard.rules.base import Finding, Rule, RuleBudget
from turnward.protocol.settings import GuardSettings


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
