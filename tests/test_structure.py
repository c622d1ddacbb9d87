"""What import-linter and ruff cannot hold: the style of the source, and what a command may import."""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from typing import Annotated

import pytest

from tests.support import ROOT, TURNWARD
from tools import generate
from turnward.protocol import commands, settings
from turnward.protocol.errors import CODES
from turnward.protocol.formats import failures
from turnward.protocol.options import AS_FLAG
from turnward.runtime.doors.python import options

SOURCES = [p for floor in ("protocol", "criteria", "actors", "runtime") for p in (ROOT / floor).rglob("*.py")]


def test_no_module_is_loose_in_the_runtime():
    assert [path.name for path in (ROOT / "runtime").glob("*.py")] == ["__init__.py"]


def test_no_two_classes_share_a_public_name():
    classes = (n for p in SOURCES for n in ast.parse(p.read_bytes()).body if isinstance(n, ast.ClassDef))
    assert [
        name for name, uses in Counter(c.name for c in classes).items() if uses > 1 and name[0] != "_"
    ] == []


def is_a_truth_value(node):
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.Call(func=ast.Name(id="bool" | "isinstance" | "any" | "all")):
            return True
        case ast.BoolOp(values=values):
            return all(map(is_a_truth_value, values))
        case ast.GeneratorExp(elt=item):
            return is_a_truth_value(item)
    return False


def fault_of_style(node):
    match node:
        case ast.Assign(targets=[ast.Tuple()], value=ast.Tuple()) | ast.Assign(targets=[_, _, *_]):
            return "assigns several things at once"
        case ast.IfExp() if any(
            isinstance(inner, ast.IfExp) for inner in ast.walk(node) if inner is not node
        ):
            return "has one conditional expression inside another"
        case ast.BinOp(left=left, right=right) if is_a_truth_value(left) or is_a_truth_value(right):
            return "uses a boolean as a number"
        case (
            ast.AugAssign(value=value)
            | ast.Subscript(slice=value)
            | ast.Call(func=ast.Name(id="int" | "sum"), args=[value])
        ) if is_a_truth_value(value):
            return "uses a boolean as a number"
        case ast.Module() if not ast.get_docstring(node):
            return "does not say what it is for"
    return None


def faults_in(source):
    nodes = ast.walk(ast.parse(source))
    return [(getattr(node, "lineno", 1), fault) for node in nodes if (fault := fault_of_style(node))]


@pytest.mark.parametrize(
    "line",
    ["a, b = 1, 2", "a = b = 1", "a = 1 if b else 2 if c else 3", "a += b > 1", "sum(b > 1 for b in a)"],
)
def test_a_fault_of_style_is_found(line):
    assert len(faults_in(f'"""For a test."""\n{line}')) == 1


def test_the_source_takes_one_step_a_line():
    faults = {path.relative_to(ROOT): faults_in(path.read_bytes()) for path in SOURCES}
    assert {path: found for path, found in faults.items() if found} == {}


def test_only_large_bodies_and_the_draft_go_to_an_actor_by_reference():
    fields = re.findall(r"(\w+): ByRef\[", (ROOT / "protocol/actor_messages.py").read_text("utf-8"))
    assert set(fields) == {"outgoing", "request", "case", "body", "slots", "steps", "draft"}


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--version"], {"trio", "msgspec"}),
        (["scan", "/dev/null"], {"httpx", "rich", "starlette", "wcwidth"}),
        (["criteria"], {"httpx", "rich", "starlette", "wcwidth"}),
        (["ask", "Why?", "--dry-run"], {"starlette", "turnward.runtime.testing"}),
        (["run", "--", "true"], {"markdown_it", "rich"}),
    ],
)
def test_a_command_imports_only_what_it_uses(words, unwanted):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", TURNWARD, *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "argparse" in imported
    assert not imported & unwanted


def test_every_code_is_in_the_table_and_the_docs_say_the_same():
    raised = re.compile(r'(?:TurnwardError|Failure|Error|Refusal|Silence|fail)\(\s*"(\w+)",|code = "(\w+)"')
    used = {"".join(found) for path in SOURCES for found in raised.findall(path.read_text("utf-8"))}
    of_a_server = inspect.getsource(failures._code_of)
    used |= set(re.findall(r'return "(\w+)"', of_a_server))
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
    ("path", "text"), list(generate.generated()), ids=lambda value: getattr(value, "name", "")
)
def test_what_is_generated_from_the_options_is_up_to_date(path, text):
    assert path.read_text("utf-8") == text, "Run: python -m tools.generate"


@pytest.mark.parametrize(
    ("typed", "struct", "apart"),
    [
        (options.GuardOptions, settings.GuardSettings, ""),
        (options.BestOfOptions, settings.VerifySettings, ""),
        (options.StopLossOptions, settings.TrackSettings, ""),
        (options.VerifierOptions, settings.VerifierSettings, ""),
        (options.LimitOptions, settings.Limits, ""),
        (options.SettingOptions, settings.Settings, ""),
        (options.TurnOptions, commands.Start, "route output"),  # `output` is a parameter of its own.
        (options.SelectOptions, commands.Select, "route problem candidates"),
        (options.CompareOptions, commands.Compare, "route problem trajectory_a trajectory_b"),
        (options.TrackingOptions, commands.Track, "route problem"),
        (options.CriteriaOptions, commands.Criteria, "route name"),
    ],
)
def test_the_typed_options_are_the_real_ones(typed, struct, apart):
    assert typed.__optional_keys__ ^ set(struct.__struct_fields__) == set(apart.split())


class Misplaced(settings.GuardSettings, frozen=True, kw_only=True):
    shout: Annotated[int, AS_FLAG] = 3
    """Only keys of `verify` are flags."""


def test_a_mark_that_no_door_looks_for_is_refused():
    with pytest.raises(ValueError, match=r"AS_FLAG does nothing on Misplaced\.shout"):
        generate.require_marks_in_place(Misplaced)
