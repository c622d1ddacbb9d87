"""The rules about whole lines. A line counts when it ends, with its newline or with the stream."""

import math
import re
import sys
from collections import Counter, deque
from collections.abc import Sequence
from itertools import pairwise

from turnward.actors.guard.rules import MAX_SHOWN_UNIT, NUMBER, Rule, RuleBudget, how_many
from turnward.actors.guard.rules.exact import is_data
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings

DIGITS = re.compile(r"\d+(?:\.\d+)?")
_MARKER = re.compile(r"^[#*>(\- ]*\d+[.)、] ?(?!\d)")


def carries_data(lines: Sequence[str]) -> bool:
    """Whether some column moves other than by a constant step. A list's own numbering is no column."""
    rows = [[float(number[:15]) for number in DIGITS.findall(_MARKER.sub("", line))] for line in lines]
    if len({tuple(row) for row in rows}) < 0.8 * len(rows):
        return False
    steps = ({round(b - a, 6) for a, b in pairwise(column)} for column in zip(*rows, strict=False))
    return any(len(sizes) > 1 for sizes in steps)


def ends_in_data(text: str) -> bool:
    """Whether the lines that are like one of the last few whole ones carry data."""
    lines = [line for line in text.split("\n")[1:-1] if DIGITS.search(line)]
    shapes = [DIGITS.sub("#", line) for line in lines]
    alike = (
        [line for line, shape in zip(lines, shapes, strict=True) if shape == last] for last in shapes[-3:]
    )
    return any(len(rows) >= 3 and carries_data(rows) for rows in alike)


MAX_LINE = 8_192
"""A longer line is taken as unlike any other, so that one endless line costs no memory."""
_ALNUM = re.compile(r"[^\W_]")


class LineRule(Rule):
    """The base of the rules that are given whole lines."""

    reach = MAX_LINE + 1
    due = sys.maxsize
    per_line = True

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._start = 0
        self._searched = 0

    def line(self, line: str, start: int, end: int) -> Finding | None:
        """Take a line that has a letter or a digit, its whitespace normalised."""
        raise NotImplementedError

    def mark(self, line: str) -> None:
        """Take any line, before `line` does."""

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        size = len(text)
        while (stop := text.find("\n", max(0, self._searched - base)) + 1) or (
            final and self._start < base + size
        ):
            start = self._start
            end = base + (stop or size)
            self._start = end
            self._searched = end
            if end - start <= MAX_LINE:
                line = " ".join(text[start - base : end - base].split())
            else:
                line = f"{start:x}".translate(_UNMASKABLE)
            self.mark(line)
            if _ALNUM.search(line) and (finding := self.line(line, start, end)):
                return finding
        self._searched = base + size
        return None


_UNMASKABLE = str.maketrans("0123456789", "ghijklmnop")


class PlainNumbered(LineRule):
    """Lines in a row that differ only in their numbers, and are mostly words."""

    name = "numbered"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._shape = ""
        self._count = 0
        self._since = 0
        self._rows: deque[str] = deque(maxlen=settings.numbered_lines)

    def enabled(self) -> bool:
        return self.settings.numbered_lines > 0

    def needed(self) -> int:
        return self.settings.numbered_lines

    def line(self, line: str, start: int, end: int) -> Finding | None:
        shape = DIGITS.sub("#", line)
        least = self.settings.numbered_lines
        if shape != self._shape:
            self._shape = shape
            self._count = 0
        self._count += 1
        if self._count == 2:
            self._since = start
        self._rows.append(line)
        needed = self.needed() if self._count >= least else least
        self.level = min(1.0, (self._count - 1) / (needed - 1))
        if self._count < needed or end - self._since < self.rule_budget.data_chars:
            return None
        letters = least * how_many(str.isalpha, shape)
        digits = sum(how_many(str.isdigit, row) for row in self._rows)
        if letters < self.settings.numbered_share * (letters + digits):
            self.level = 0.0
            return None
        return Finding(self.name, shape[:MAX_SHOWN_UNIT], self._count, end, self._since)


class Numbered(PlainNumbered):
    """`PlainNumbered`, but it waits longer for rows of data, which end by themselves, and within code."""

    _DATA_FACTOR = 10
    _fenced = False
    _data_at = -1

    def mark(self, line: str) -> None:
        if line.startswith("```"):
            self._fenced = not self._fenced

    def needed(self) -> int:
        least = self.settings.numbered_lines
        rows = list(self._rows)
        if carries_data(rows):
            self._data_at = self._since
        if self._data_at == self._since:
            return self._DATA_FACTOR * least
        counts_from_the_start = {str(self._count), str(self._count - 1)} & set(DIGITS.findall(rows[-1]))
        if self._fenced and rows[-1] != rows[-2] and not counts_from_the_start:
            return self.settings.code_factor * least
        return least


class Density(LineRule):
    """Most of the last few lines repeat an earlier one of them."""

    name = "density"

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._lines: list[str] = []
        self._starts: list[int] = []
        self._needed = max(1, math.ceil(settings.density_share * settings.density_lines - 1e-9))
        self._since: int | None = None

    def enabled(self) -> bool:
        return self.settings.density_lines > 0

    def line(self, line: str, start: int, end: int) -> Finding | None:
        lines = self._lines
        lines.append(line)
        self._starts.append(start)
        del lines[: -self.settings.density_lines]
        del self._starts[: -self.settings.density_lines]
        repeats = len(lines) - len(set(lines))
        self.level = min(1.0, repeats / self._needed)
        if repeats < self._needed or len(lines) < self.settings.density_lines:
            self._since = None
            return None
        if self._since is None:
            self._since = next(self._starts[i] for i, seen in enumerate(lines) if lines.index(seen) < i)
        unit, count = Counter(lines).most_common(1)[0]
        wordy = any(map(str.isalpha, unit))
        if end - self._since < (self.rule_budget.chars if wordy else self.rule_budget.data_chars):
            return None
        return Finding(self.name, unit[:MAX_SHOWN_UNIT], count, end, self._since)


class NumberedCycle(LineRule):
    """A list whose numbers go up while its items go round."""

    name = "numbered_cycle"
    _LONGEST = 48
    _MARKER = re.compile(rf"^([#*>|(\- ]*(?:[^\W\d]+ ?)??){NUMBER.pattern}(?=[.):：、 |]|[^\x00-\x7f])")

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        super().__init__(settings, rule_budget)
        self._items: list[int] = []
        self._runs: dict[int, tuple[int, int]] = {}
        """By period in lines: how many lines in a row have fitted it, and where the first began."""
        self._since_marker = self._LONGEST

    def enabled(self) -> bool:
        return self.settings.numbered_lines > 0

    def line(self, line: str, start: int, end: int) -> Finding | None:
        item, marked = self._MARKER.subn(r"\1#", line)
        self._since_marker = 0 if marked else self._since_marker + 1
        key = hash(item)
        runs = {}
        if key in self._items:
            for period in (back for back, earlier in enumerate(self._items, 1) if earlier == key):
                count, since = self._runs.get(period, (0, start))
                runs[period] = (count + 1, since)
        self._items = [key, *self._items[: self._LONGEST - 1]]
        self._runs = runs
        self.level = 0.0
        for period, (count, since) in runs.items():
            if self._since_marker < period and not is_data(item):
                self.level = max(self.level, min(1.0, count / max(self.settings.numbered_lines, 2 * period)))
                if self.level == 1 and end - since >= self.rule_budget.data_chars:
                    return Finding(self.name, item[:MAX_SHOWN_UNIT], count // period + 1, end, since)
        return None
