"""Amounts as they are typed in a flag, such as `0.50` or `20M`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Mapping


def amount_in(text: str, units: Mapping[str, int], examples: str) -> float:
    found = re.fullmatch(r"(\d+(?:_\d+)*\.?\d*|\.\d+)(e-?\d{1,2})?\s*([a-z]?)", text.strip().lower())
    amount = 0.0
    if found and found[3] in units:
        amount = float(found[1] + (found[2] or "")) * units[found[3]]
    if not 0 < amount < 2**53:
        raise ArgumentTypeError(f"give {examples}, not {text!r}")
    return amount


def cost(text: str) -> float:
    return amount_in(text, {"": 1}, "a number above 0, such as 5 or 0.50")
