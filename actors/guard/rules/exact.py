"""The rules for exact repetition: of any unit, of one or two characters, or of a listed phrase."""

import re
import sys
from collections import deque
from dataclasses import dataclass

from turnward.actors.guard.rules import MAX_SHOWN_UNIT, Rule, RuleBudget, how_many
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings

_LITERAL = re.compile(
    r"\\[xu][0-9a-f]+|0x[0-9a-f]+|\\[a-z]|&\w+;|\[[^\[\]\s-]*+-[^\[\]\s]*+\]|</?t[dh]>"
    r"|\b(?:null|none|nil|nan|n/a|true|false|(?=[a-f]*\d)[0-9a-f]+)\b",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\d_\x00-\u052f]")
_BOUNDARIES = tuple(map(re.compile, (r"\n+", r"[.!?]\s+|[。！？]", r"[,;:]\s+|[，；、]", r"\s+", r">(?=<)")))


def is_data(unit: str) -> bool:
    """Whether a text has no word in it, as with separators, leaders, numbers, literals and DNA."""
    distinct = set(unit)
    if len(distinct) <= 2 or distinct <= set("ACGTUN \n") or distinct <= set("acgt\n"):
        return True
    return not _WORD.search(_LITERAL.sub(" ", unit))


def _readable_start(unit: str) -> int:
    """Where in a repeating unit a line starts, or else a sentence, a clause or a word."""
    for boundary in _BOUNDARIES:
        ends = [m.end() for m in boundary.finditer(unit * 3) if len(unit) <= m.end() < 2 * len(unit)]
        if ends:
            return ends[0] - len(unit)
    return 0


class Cycle(Rule):
    """The tail is one unit, repeated exactly.

    Every few characters, it looks for the periods that could complete before the next look.
    """

    name = "cycle"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._shortest, self._longest = self._periods()
        self._step = max(1, min(self._least(self._shortest) // 2, 256))
        self._data = max(settings.data_chars, rule_budget.data_chars)
        self._most = max(self._least(self._longest), self._data)
        self._look = self._shortest + self._step
        self.due = self._look
        self._pending: list[tuple[int, int, int]] = []
        self.reach = self._most + self._longest + self._step

    def _periods(self) -> tuple[int, int]:
        settings = self.settings
        return settings.min_unit, min(settings.max_unit, settings.window // settings.repeats)

    def _least(self, period: int) -> int:
        """How many characters must equal those one period before them."""
        return (self.settings.repeats - 1) * period

    def _budget(self, unit: str) -> int:
        return self._data if is_data(unit) else self.rule_budget.chars

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        end = base + len(text)
        while self.due <= end:
            if self._pending:
                offset, period, start = self._pending.pop()
                first = start - base
                last = offset - base
                if text[first:last] == text[first - period : last - period]:
                    first += _readable_start(text[first - period : first])
                    unit = text[first - period : first][:MAX_SHOWN_UNIT]
                    return Finding(self.name, unit, (offset - start) // period + 1, offset, base + first)
            else:
                self._search(text, self._look - base, base)
                self._look += self._step
            self.due = self._pending[-1][0] if self._pending else self._look
        return None

    def _search(self, text: str, at: int, base: int) -> None:
        period = self._shortest
        matched = 0
        self.level = 0.0
        while period <= self._longest:
            # A longer period that matches no further back than a shorter one cannot fire before it.
            size = max(self._least(period) - self._step, matched + 1)
            if size + period > at or size > self._most:
                break
            found = text.rfind(text[at - size : at], max(0, at - size - self._longest), at - period)
            if found < 0:
                break
            if at - size - found > period:
                period = at - size - found
                continue
            matched = _run(text, at, period, size, self._most)
            start = at - matched
            needed = max(self._least(period), self._budget(text[start : start + period]))
            self.level = max(self.level, min(1.0, matched / needed))
            if needed - matched <= self._step:
                self._pending.append((base + max(at, start + needed), period, base + start))
            period += 1
        self._pending.sort(reverse=True)


class PlainCycle(Cycle):
    """`Cycle` with no allowance for data, which leaves floods of one or two characters alone."""

    def _budget(self, unit: str) -> int:
        return self.rule_budget.chars if len(set(unit)) > 2 else sys.maxsize


class LongCycle(Cycle):
    """A unit too long for `cycle`. Two whole copies and the start of a third are proof enough."""

    name = "long_cycle"

    def enabled(self) -> bool:
        return self._shortest <= self._longest

    def _periods(self) -> tuple[int, int]:
        return super()._periods()[1] + 1, self.settings.long_unit

    def _least(self, period: int) -> int:
        return period * (2 if self.rule_budget.chars else 1) + 256


def _run(text: str, at: int, period: int, known: int, most: int) -> int:
    """How many characters before `at` equal those one period earlier, given that `known` do."""
    most = min(most, at - period)
    stride = 64
    while stride:
        more = known + stride
        if more <= most and text[at - more : at - known] == text[at - more - period : at - known - period]:
            known = more
            stride = stride * 2
        else:
            stride //= 2
    return known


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
