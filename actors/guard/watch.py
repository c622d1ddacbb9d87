"""Runs the rules over one stream. Pure: text in, at most one finding out."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnward.actors.guard.rules import Rule, RuleBudget
from turnward.actors.guard.rules.echo import CounterEcho, Echo, Paraphrase
from turnward.actors.guard.rules.exact import Cycle, Flood, LongCycle, Phrase, PlainCycle
from turnward.actors.guard.rules.lines import Density, Numbered, NumberedCycle, PlainNumbered
from turnward.actors.guard.rules.running_on import Salad, ThinkingLimit
from turnward.protocol.conversation import Stream
from turnward.protocol.records import Finding, Reading
from turnward.protocol.settings import GuardSettings, ProfileName

BASIC_RULES: Sequence[type[Rule]] = (Cycle, Phrase, Numbered, Density)
RULES = (*BASIC_RULES, Flood, LongCycle, NumberedCycle, Echo, CounterEcho, Paraphrase, Salad, ThinkingLimit)
"""The earliest finding wins, and this order breaks ties."""
EXACT_RULES = (Cycle, Phrase, Flood, LongCycle, ThinkingLimit)
"""These never take uniform lines for a loop, so long as something in them changes."""


class Profile(NamedTuple):
    """A choice of rules, and how much repeated text they wait for."""

    rules: Sequence[type[Rule]]
    budget: int = 0
    spares_tools: bool = True
    patience: int = 1
    """The rules that are not in `EXACT_RULES` wait for this many times the budget."""
    data_budget: int = 0
    """If it is set, a tool's arguments are data: only `EXACT_RULES` read them, and wait this much longer."""


PROFILES: dict[ProfileName, Profile] = {
    "default": Profile(RULES),
    "patient": Profile(RULES, budget=1_600),
    "agent": Profile(RULES, budget=1_200, patience=6, data_budget=1_600),
    "rice": Profile((PlainCycle, Phrase, PlainNumbered, Density, ThinkingLimit), spares_tools=False),
}
_SLICE = 2_048
_READ_BY_NO_RULE = (
    "on_hit",
    "cancel",
    "alarm",
    "sound",
    "scope_default",
    "retries",
    "nudge",
    "retry_penalty",
    "wait_steps",
)


def budget_of(settings: GuardSettings) -> int:
    """The characters of repeated text that any rule waits for."""
    base = PROFILES[settings.profile].budget if settings.budget is None else settings.budget
    return base + settings.extra_budget


class Watch:
    """The rules over one stream. After its one finding, it only counts characters."""

    def __init__(self, settings: GuardSettings, stream: Stream, rules: Sequence[type[Rule]] = ()) -> None:
        self.chars = 0
        self._stream = stream
        self._kinds = rules
        self._arm(settings)

    def follow(self, settings: GuardSettings) -> None:
        """If the rules' settings changed, count repeats afresh. Offsets still count from the start."""
        held = self._settings
        if replace(settings, **{name: getattr(held, name) for name in _READ_BY_NO_RULE}) != held:
            self._arm(settings)

    def _arm(self, settings: GuardSettings) -> None:
        self._settings = settings
        stream = self._stream
        profile = PROFILES[settings.profile]
        budget = budget_of(settings)
        if stream == "tool" and profile.spares_tools:
            budget += settings.tool_budget
        kinds = self._kinds or profile.rules
        exact = RuleBudget(budget, stream)
        if stream == "tool" and profile.data_budget:
            kinds = self._kinds or EXACT_RULES
            exact = RuleBudget(budget + profile.data_budget, stream, data_factor=1)
        loose = RuleBudget(profile.patience * budget, stream)
        built = (
            rule(settings, exact if rule in EXACT_RULES else loose) for rule in kinds if settings.enabled
        )
        self._rules = [rule for rule in built if rule.enabled()]
        self._reach = max((rule.reach for rule in self._rules), default=0) + _SLICE
        self._text = ""
        self._fresh = ""
        self._base = 0
        self._origin = self.chars
        self._due = self.chars

    def feed(self, chunk: str) -> Finding | None:
        """Take the next piece of the stream, and give a finding if it completes a loop."""
        self.chars += len(chunk)
        if not self._rules:
            return None
        self._fresh += chunk
        if self.chars < self._due and "\n" not in chunk:
            return None
        fresh = self._fresh
        self._fresh = ""
        if len(fresh) <= _SLICE:
            return self._scan(fresh, final=False)
        for at in range(0, len(fresh), _SLICE):
            if finding := self._scan(fresh[at : at + _SLICE], final=False):
                return finding
        return None

    def recall(self, text: str) -> None:
        """Go on from text that has been accepted. If it would hit, count afresh from its end."""
        if self.feed(text):
            self._arm(self._settings)

    def finish(self) -> Finding | None:
        """The stream has ended: check its last line too."""
        fresh = self._fresh
        self._fresh = ""
        return self._scan(fresh, final=True) if self._rules else None

    def reading(self) -> Reading:
        closest = max(self._rules, key=lambda rule: rule.level, default=None)
        if closest is None or not closest.level:
            return Reading(self.chars, 0.0, None)
        return Reading(self.chars, round(closest.level, 2), closest.name)

    def _scan(self, fresh: str, final: bool) -> Finding | None:
        if (excess := len(self._text) - self._reach) > _SLICE:
            self._text = self._text[excess:]
            self._base = self._base + excess
        text = self._text + fresh
        self._text = text
        base = self._base
        end = base + len(text)
        first = None
        due = end + _SLICE
        newline = "\n" in fresh
        for rule in self._rules:
            if rule.due <= end or final or (newline and rule.per_line):
                finding = rule.scan(text, base, final)
                if finding and (first is None or finding.offset < first.offset):
                    first = finding
            if rule.due < due:
                due = rule.due
        self._due = self._origin + due
        if not first:
            return None
        self._rules = []
        self._text = ""
        return first._replace(offset=self._origin + first.offset, start=self._origin + first.start)
