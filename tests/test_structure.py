"""What import-linter cannot hold."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support import ROOT
from turnward.protocol import commands, settings
from turnward.protocol.codes import CODES
from turnward.runtime.doors.python import options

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
    ("typed", "struct", "apart"),
    [
        (options.GuardOptions, settings.GuardSettings, ""),
        (options.BestOfOptions, settings.VerifySettings, ""),
        (options.StopLossOptions, settings.TrackSettings, ""),
        (options.VerifierOptions, settings.VerifierSettings, ""),
        (options.LimitOptions, settings.Limits, ""),
        (options.SettingOptions, settings.Settings, ""),
        (options.TurnOptions, commands.Start, "route"),
        (options.SelectOptions, commands.Select, "route problem candidates"),
        (options.CompareOptions, commands.Compare, "route problem trajectory_a trajectory_b"),
        (options.TrackingOptions, commands.Track, "route problem"),
        (options.CriteriaOptions, commands.Criteria, "route name"),
    ],
)
def test_the_typed_options_are_the_real_ones(typed, struct, apart):
    assert typed.__optional_keys__ ^ set(struct.__struct_fields__) == set(apart.split())


@pytest.mark.service
def test_mypy_refuses_a_misspelt_option():
    Path("mine.py").write_text(
        "import turnward.testing\n"
        "with turnward.open_sync_runtime(guard={'repeats': 8}) as rt:\n"
        "    rt.verify('Why?', n=2, strategy='race', deadline_ms=5)\n"
        "    rt.verify('Why?', dedline_ms=5)\n"
        "    rt.turn('Why?', guard={'repaets': 8})\n"
    )
    checking = [sys.executable, "-m", "mypy", "--cache-dir", ROOT / ".mypy_cache", Path("mine.py").resolve()]
    said = subprocess.run(checking, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r"mine.py:(\d): error", said)) == {"4", "5"}
