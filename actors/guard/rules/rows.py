"""Lines that differ only in their numbers: a count that runs on, or a table that says something?"""

import re
from collections.abc import Sequence
from itertools import pairwise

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
