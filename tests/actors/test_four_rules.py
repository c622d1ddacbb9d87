import random

import pytest

from tests.support import seeds
from turnward.actors.guard.rules.exact import Cycle
from turnward.actors.guard.watch import BASIC_RULES, Watch
from turnward.protocol.settings import GuardSettings


def scan(text, rules=BASIC_RULES, **settings):
    watch = Watch(GuardSettings(**settings), "answer", rules)
    return watch.feed(text) or watch.finish()


def test_cycle_fires_at_the_fifth_copy_and_shows_a_readable_unit():
    unit = "Check the file. "
    assert scan("So. " + unit * 4 + "Done.") is None
    hit = scan("then, the file. " + unit * 9)
    assert (hit.rule, hit.unit, hit.repeats, hit.offset) == ("cycle", unit, 5, 5 + 5 * len(unit))


@pytest.mark.parametrize("seed", seeds(150))
def test_cycle_fires_exactly_where_its_definition_says(seed):
    rng = random.Random(seed)
    parts = ["".join(rng.choices(["ab", "cd", "ef"], k=rng.randint(2, 9))) for _ in range(3)]
    text = "".join(rng.choice(parts) * rng.randint(1, 5) for _ in range(9))
    ends = range(30, len(text) + 1)
    expected = next(
        (n for n in ends for p in range(6, n // 5 + 1) if text[:n].endswith(text[n - p : n] * 5)), None
    )
    hit = scan(text, [Cycle], data_chars=0)
    assert (hit and hit.offset) == expected


def test_cycle_takes_units_up_to_its_limit():
    words = " ".join(f"w{chr(97 + i % 26)}{chr(97 + i // 26)}x" for i in range(300))
    assert scan(words[:1024] * 5).offset == 5 * 1024
    assert scan(words[:1025] * 5) is None


def test_a_phrase_fires_only_when_listed_and_dense():
    dense = "".join(f"wait {word}, " for word in ("no", "yes", "so", "hm", "ah"))
    sparse = "".join(f"wait for the {word} to come back, " for word in ("bus", "cat", "tide", "sun", "post"))
    assert scan(dense) is None
    assert scan(dense, phrases=("wait",))[:3] == ("phrase", "wait", 5)
    assert scan(sparse, phrases=("wait",)) is None


@pytest.mark.parametrize("line", ["Step {}: look again", "第 {} 轮：再次核对目录"])
def test_numbered_needs_twelve_wordy_lines_of_one_shape(line):
    lines = [line.format(i) for i in range(1, 13)]
    assert scan("\n".join(lines[:11])) is None
    assert scan("\n".join(lines)).rule == "numbered"
    assert scan("\n---\n".join(lines)).rule == "numbered"
    assert scan("\n".join(lines), numbered_lines=0) is None
    assert scan("\n".join(f"t {i * 7919} {i * 104729}" for i in range(30))) is None


def test_density_normalises_whitespace_but_not_numbers():
    assert scan("Yes\nNo\n  Yes\nYes \nNo\n\nNo\nYes\nNo\n").rule == "density"
    assert scan("Yes\nNo\nYes\nYes\nNo\nNo\nYes\nMaybe\n") is None
    assert scan("".join(f"row {i}\n" for i in range(10))) is None
    assert scan("}\n" * 12) is None


def test_the_order_of_the_rules_breaks_a_tie():
    assert scan("Hello there\n" * 5, density_lines=5).rule == "cycle"
