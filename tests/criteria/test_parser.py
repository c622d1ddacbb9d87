import random
from pathlib import Path

import pytest

from turnward import TurnwardError
from turnward.criteria.library import load, parse_markdown, shipped

FILE = """# Title
<!-- ### Hidden
comment -->
## Ground Truth Note
Trust output.

## Criteria
### First one {#one}
Look here.
```
## not a heading
```
### 第二
Look there.
## Notes
Dropped.
"""


def test_a_file_in_llm_verifiers_format_loads_however_it_was_saved():
    rubric = parse_markdown(FILE)
    assert rubric.note == "Trust output."
    assert [(c.id, c.name) for c in rubric.criteria] == [("one", "First one"), ("第二", "第二")]
    assert rubric.criteria[0].description.endswith("## not a heading\n```")
    Path("mine.md").write_text(FILE.replace("## Criteria", "## CRITERIA  "), "utf-8-sig", newline="\r\n")
    assert load("mine.md", paths=True) == rubric


@pytest.mark.parametrize(
    "name", ["TEMPLATE", "deep_think", "scientific_research", "code_review", "agent_run"]
)
def test_each_shipped_rubric_has_two_to_four_criteria_that_say_how_to_score(name):
    criteria = parse_markdown(shipped()[name]).criteria
    assert 2 <= len(criteria) <= 4
    assert all(word in c.description for c in criteria for word in ("Look at", "high", "low", "Ignore"))


def test_maps_and_lists():
    assert [c.id for c in load({"Is right": "a", "is-right": "b"}, paths=False).criteria] == [
        "is_right",
        "is_right_2",
    ]
    assert [c.description for c in load(["a", {"id": "x", "description": "b"}], paths=False).criteria] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    "spec", [[], {"a": " "}, [{"text": "a"}], ["a"] * 17, "mine.md", "../criteria/deep_think"]
)
def test_bad_criteria_are_refused_and_the_network_gets_no_path(spec):
    Path("mine.md").write_text(FILE)
    with pytest.raises(TurnwardError):
        load(spec, paths=False)


def test_any_shuffle_of_a_files_lines_gives_a_rubric_or_a_clear_error():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(1_000):
        try:
            rubric = parse_markdown("\n".join(rng.choices(FILE.splitlines(), k=12)))
            outcomes.add(len({c.id for c in rubric.criteria}) == len(rubric.criteria))
        except TurnwardError as error:
            outcomes.add(error.code)
    assert outcomes == {True, "bad_criteria"}
