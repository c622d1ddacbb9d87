"""The base of the guard's rules. Each family is a file here, and `watch.py` lists them in `RULES`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from turnward.protocol.conversation import Stream
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings

MAX_SHOWN_UNIT = 1_024
NUMBER = re.compile(r"[\d〇零一二三四五六七八九十百千]+")


def how_many(test: Callable[[str], bool], text: str) -> int:
    """The number of characters that pass a test such as `str.isdigit`."""
    return len(list(filter(test, text)))


class RuleBudget(NamedTuple):
    """How much repeated text any rule must see before it fires on this stream."""

    chars: int
    stream: Stream
    data_factor: int = 2
    """Counters and data repeat honestly for longer than prose does."""

    @property
    def data_chars(self) -> int:
        return self.data_factor * self.chars


class Rule:
    """One way to tell that a stream has begun to loop. It is made anew for each stream.

    A rule chooses the offsets that it looks at from the text alone, so chunking cannot move a hit.
    """

    name: str
    due = 0
    """It cannot fire before this offset, so it need not be called."""
    per_line = False
    """It is also called whenever a line ends."""
    reach = 0
    """How far back it reads."""
    level = 0.0
    """How close it is to firing, from 0 to 1."""

    def __init__(self, settings: GuardSettings, rule_budget: RuleBudget) -> None:
        self.settings = settings
        self.rule_budget = rule_budget

    def enabled(self) -> bool:
        """Whether the settings leave it on."""
        return True

    def scan(self, text: str, base: int, final: bool) -> Finding | None:
        """Read on to the end of `text`, which starts at offset `base`, and give the first finding.

        It must move `due` past the end of `text`, or it is called for every delta. Add `rule_budget.chars` to
        any length that it waits for, so that the profile `patient` delays it too. `final` says that the
        stream has ended.
        """
        raise NotImplementedError
