import json
import random
from pathlib import Path

import pytest

from tests.support import seeds
from turnward.actors.guard.watch import Watch
from turnward.protocol.settings import GuardSettings


def rows(name):
    return [json.loads(line) for line in Path(__file__).with_name(name).read_bytes().splitlines()]


KINDS = rows("kinds.jsonl")
REAL = rows("smollm2.jsonl")
UNIFORM = ("enumeration", "homogeneous", "zero_matrix", "requested_repetition")
PROSE = " ".join(row["text"] for row in REAL if row["label"] == "clean").replace("\n", " ")


def scan(text, stream="answer", sizes=None, **settings):
    watch = Watch(GuardSettings(**settings), stream)
    at = 0
    while at < len(text):
        size = sizes() if sizes else len(text)
        if hit := watch.feed(text[at : at + size]):
            assert at < hit.offset <= at + size, "a hit must come with the chunk that completes it"
            return hit
        at += size
    return watch.finish()


@pytest.mark.parametrize("row", KINDS, ids=lambda row: row["id"])
def test_both_profiles_end_every_kind_of_loop_and_patient_passes_every_look_alike(row):
    looping = row["label"] == "loop"
    assert bool(scan(row["text"], row["stream"], profile="patient")) == looping
    if not row["kind"].startswith(UNIFORM):
        assert bool(scan(row["text"], row["stream"])) == looping


def test_real_completions():
    caught = [bool(scan(row["text"])) for row in REAL if row["label"] == "loop"]
    assert sum(caught) >= 52
    assert not any(scan(row["text"]) for row in REAL if row["label"] == "clean")


@pytest.mark.parametrize("seed", seeds(120))
def test_a_hit_does_not_depend_on_chunking(seed):
    rng = random.Random(seed)
    row = rng.choice(rng.choice([KINDS, REAL]))
    text = PROSE[: rng.choice([0, 77, 3_000, 40_000])] + row["text"][: rng.randint(100, 9_000)]
    settings = {"profile": rng.choice(["default", "patient"]), "phrases": rng.choice([(), ("the ", "Larch")])}
    stream = rng.choice(["answer", "reasoning", "tool"])
    most = rng.choice([1, 4, 50, 5_000])
    assert scan(text, stream, lambda: rng.randint(1, most), **settings) == scan(text, stream, **settings)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("flood", "Done" + " \n\t\n" * 100),
        ("flood", "ну" * 60),
        ("long_cycle", PROSE[:12_000] * 3),
        ("numbered", "".join(f"Шаг {i}: проверить снова.\n\n" for i in range(1, 13))),
        ("numbered_cycle", "".join(f"{i}. {['梨', '苹果', '香蕉'][i % 3]}\n" for i in range(1, 30))),
        ("counter", ", ".join(map(str, range(600)))),
        ("counter", "".join(f"第{'一二三四五六七八九'[i % 9]}{i}次再看，" for i in range(300))),
    ],
    ids=lambda value: value[:14],
)
def test_each_rule_works_in_any_script(rule, text):
    assert scan(text).rule == rule


@pytest.mark.parametrize(
    "text",
    [
        "|" + " :------------- |" * 20,
        "".join(f"| {word:12}| {word[::-1]:200}|\n" for word in list(dict.fromkeys(PROSE.split()))[:20]),
        " " * 143 + "a right-aligned line",
        "b'" + "\\x00" * 64 + "'",
        "ACGTTG" * 30,
        "[0-9a-f]{2}:" * 8,
        "[" + "null, " * 30 + "]",
        "".join(f"Uploaded {i * 40} of 400 files to the remote storage bucket\n" for i in range(11)),
        "".join(f"epoch {i} loss {random.Random(i).random():.5f} lr 0.0003\n" for i in range(200)),
        PROSE[:2_000] + "\n\nHere it is again:\n\n" + PROSE[:2_000],
        PROSE[:110] * 4,
    ],
    ids=lambda text: text[:14],
)
def test_honest_repetition_passes(text):
    assert scan(text) is None


def test_tool_arguments_have_a_larger_budget():
    line = "print('hello world')\n"
    assert scan(line * 20)
    assert scan(line * 20, "tool") is None
    assert scan(line * 200, "tool")


def test_the_good_part_ends_with_a_whole_unit_even_if_the_text_before_ends_alike():
    text = "The value is 3.\n" + "I will recheck the value.\n" * 9
    assert text[: scan(text).start] == "The value is 3.\nI will recheck the value.\n"


def test_the_smallest_share_is_still_one_line():
    assert scan("a\nb\na\n", density_share=1e-12, density_lines=3).rule == "density"
