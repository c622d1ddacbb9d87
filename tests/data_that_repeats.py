"""What agents honestly write, and looks like a loop."""

import json
from itertools import product


def lines(template, values):
    return "".join(template.format(value) for value in values)


_NAMES = [*map("".join, product(["north", "south", "east", "west"], ["gate", "road", "field", "mill"]))]
_TEST = "def test_add_{0}():\n    assert add({0}, 0) == {0}\n\n\n"
_ITEMS = [{"id": n, "name": f"item {n}", "active": True} for n in range(40)]
_BOXES = [{"id": n, "about": "A sturdy box of oak, for the hall. " * 3} for n in range(300)]
DATA = {
    "rows": lines("INSERT INTO users (id, name) VALUES ({0}, 'user{0}');\n", range(50)),
    "fixture": json.dumps(_ITEMS, indent=2) + "\n",
    "tests": lines(_TEST, range(120)),
    "many_tests": lines(_TEST, range(900)),
    "same_text": json.dumps(_BOXES),
    "zeros": "[\n" + ("  [" + "0, " * 19 + "0],\n") * 20 + "]\n",
    "placeholders": '<div class="card"><p>Lorem ipsum dolor sit amet, and so on for a line.</p></div>\n' * 40,
    "csv": lines("{},2026-01-01,active\n", (f"{n},{name}" for n in range(40) for name in _NAMES)),
}
PLAN = lines("- Move src/part_{}.py to the new interface, and run its tests again.\n", range(14))
LONG_PLANS = [
    lines("{0}. Move src/part_{0}.py to the new interface, and run its tests again.\n", range(100)),
    lines("- [ ] In {}.py, replace the old logger with the new one, then run its tests.\n", _NAMES),
]
_MANY_FILES = lines("- Move src/part_{}.py to the new interface, and run its tests again.\n", range(300))
SUMMARY = f"<summary>These are left to do:\n{_MANY_FILES}Never touch the file LICENSE.</summary>"
