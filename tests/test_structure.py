"""What import-linter cannot hold."""

import ast
import re
from collections import Counter

import pytest

from tests.support import ROOT
from tools import generate
from turnward.protocol.errors import CODES

SOURCES = [p for floor in ("protocol", "criteria", "actors", "runtime") for p in (ROOT / floor).rglob("*.py")]


def test_no_module_is_loose_in_the_runtime():
    assert [path.name for path in (ROOT / "runtime").glob("*.py")] == ["__init__.py"]


def test_no_two_classes_share_a_public_name():
    classes = (n for p in SOURCES for n in ast.parse(p.read_bytes()).body if isinstance(n, ast.ClassDef))
    assert [
        name for name, uses in Counter(c.name for c in classes).items() if uses > 1 and name[0] != "_"
    ] == []


def test_every_code_is_in_the_table_and_the_docs_say_the_same():
    raised = re.compile(r'(?:TurnwardError|Failure|Error|Refusal|Silence|fail)\(\s*"(\w+)",|code = "(\w+)"')
    used = {"".join(found) for path in SOURCES for found in raised.findall(path.read_text("utf-8"))}
    assert len(used) > 60 and used <= CODES.keys()
    rows = re.findall(
        r"^\| `(\w+)` \| (\w+) \| (\w+) \| (\d+) \| (\w+) \| \S",
        (ROOT / "docs/errors.md").read_text("utf-8"),
        re.M,
    )
    assert {code: tuple(rest) for code, *rest in rows} == {
        code: tuple(map(str, row)) for code, row in CODES.items()
    }


@pytest.mark.parametrize(
    ("path", "text"), generate.generated().items(), ids=lambda value: getattr(value, "name", "")
)
def test_what_is_generated_from_the_options_is_up_to_date(path, text):
    assert path.read_text("utf-8") == text, "Run: python -m tools.generate"
