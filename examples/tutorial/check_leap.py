"""A check for docs/tutorial.md. It reads a candidate from standard input, and exits with 0 if it is right."""

import sys

candidate = {}
exec(sys.stdin.read(), candidate)
assert [candidate["is_leap"](year) for year in (1900, 2000, 2023, 2024)] == [False, True, False, True]
