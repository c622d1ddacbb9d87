"""Checks as people type them: where they run, and what their endings mean."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import trio

import turnward
from tests.batches import commands
from tests.support import HANG, cli, eventually, scripted
from turnward.testing import ScriptedUpstream

ADD = "def add(a, b):\n    return a + b\n"
SUBTRACT = ADD.replace("+", "-")
ALONE = "mkdir inside && sleep 0.05 && rmdir inside"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


async def checked(texts, *checks):
    named = {str(place): check for place, check in enumerate(checks)}
    async with scripted(checks=named) as (rt, _):
        return await rt.select("Which?", texts, strategy="vote", checks=list(named))


async def test_a_plain_command_tests_each_candidates_own_file(temporary):
    test = f"{sys.executable} -S -c 'from solution import add; assert add(2, 2) == 4'"
    verdict = await checked([ADD, SUBTRACT, ADD.replace("b", "c")], "cat > solution.py", test)
    assert verdict.passed == [True, False, True]
    assert list(temporary.iterdir()) == []


async def test_plain_commands_of_different_turns_take_turns():
    verdicts = []

    async def select(name):
        verdicts.append(await rt.select("Which?", ["a", "b"], strategy="vote", checks=[name]))

    async with (
        scripted(checks={"one": ALONE, "other": f"true; {ALONE}"}) as (rt, _),
        trio.open_nursery() as nursery,
    ):
        for name in ("one", "other", "one"):
            nursery.start_soon(select, name)
    assert [verdict.passed for verdict in verdicts] == [[True, True]] * 3


@pytest.mark.slow
async def test_a_plain_command_takes_turns_between_processes():
    request = '{"problem":"?","candidates":["1","2","3","4","5","6"],"strategy":"vote","checks":["c"]}'
    printed = []

    async def select():
        printed.append((await cli("select", "--set", f"checks.c={ALONE}", stdin=request))[1])

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(select)
    assert all('"passed":[true,true,true,true,true,true]' in text for text in printed), printed


async def test_a_table_gives_each_candidate_its_folder_its_code_and_its_copies(temporary):
    Path("tests").mkdir()
    Path("tests/check.py").write_text("import solution\nassert solution.add(2, 2) == 4\n")
    Path("solution.py").write_text("the user's own")
    Path("meeting").mkdir()
    # Each waits for the other, so they must run at once.
    place = Path("meeting").resolve()
    meet = f"touch {place}/$$; until [ $(ls {place} | wc -l) = 2 ]; do sleep 0.01; done"
    command = (
        f"{meet}; cmp - solution.py && PYTHONPATH=. {sys.executable} -S tests/check.py && rm tests/check.py"
    )
    table = {"command": command, "input": "code", "file": "solution.py", "copy": ["tests", "solution.py"]}
    verdict = await checked([f"Here:\n```python\n{code}```\nEnjoy." for code in (SUBTRACT, ADD)], table)
    assert (verdict.passed, verdict.index, verdict.verified) == ([False, True], 1, True)
    assert (Path("solution.py").read_text(), Path("tests/check.py").exists()) == ("the user's own", True)
    assert list(temporary.iterdir()) == []


async def test_a_stop_removes_the_candidates_folder(temporary):
    checks = {"c": {"command": f"touch {Path.cwd()}/began; sleep 60", "file": "a/b.txt"}}
    async with scripted("x", checks=checks) as (rt, _):
        async with rt.turn("Why?", verify={"n": 1, "checks": ["c"]}):
            await eventually(trio.Path("began").exists)
        assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("table", [{"file": "../x"}, {"file": "/x"}, {"input": "json"}, {"files": "x"}])
async def test_a_bad_table_is_refused(table):
    with pytest.raises(turnward.CallerError, match="checks"):
        await checked(["a"], {"command": "true", **table})


async def test_a_missing_copy_is_found_before_anything_is_bought():
    async with scripted("x", checks={"c": {"command": "true", "copy": ["tets"]}}) as (rt, upstream):
        with pytest.raises(turnward.OperatorError, match="there is no tets to copy"):
            await rt.verify("Why?", checks=["c"])
    assert upstream.requests == []


async def test_a_command_that_cannot_be_run_stops_the_drawing_and_fails_no_candidate():
    async with scripted("first", HANG, checks={"c": "pytset -q"}) as (rt, upstream):
        verdict = await rt.verify("Why?", 3, checks=["c"])
        assert upstream.open == 0
    assert (verdict.error.code, verdict.stopped, verdict.passed) == (
        "check_cannot_run",
        "failing",
        [None] * 3,
    )
    assert (verdict.best, verdict.verified, verdict.usage.verifier.calls) == ("first", False, 0)
    assert "pytset: " in verdict.reason


@pytest.mark.parametrize(
    "command",
    [
        "pytset | tail -1",
        "./check.sh",
        "echo testing; ./check.sh",
        "cat < missing.txt",
        "echo > s.sh; sh s.sh < input.txt",
        "cp tests/check.sh check.sh; sh check.sh",
        "echo make; ./run_tests.sh",
        "echo 'cc1: fatal error: main.c: No such file'; false",
        f"{sys.executable} -S missing.py | tail -5",
        "echo no tests ran in 0.01s; exit 5",
        "./not-executable",
        "sh wrapper.sh",
        "sh missing.sh",
        "grep -q 'x",
        "cd nowhere && true",
        f"{sys.executable} -S missing.py",
        f"{sys.executable} -S -m missing",
    ],
)
async def test_ways_in_which_a_command_cannot_be_run(command):
    Path("not-executable").write_text("true")
    Path("wrapper.sh").write_text("pytset")
    verdict = await checked(["a"], command)
    assert (verdict.passed, verdict.error.code) == ([None], "check_cannot_run")


@pytest.mark.parametrize(
    ("command", "candidate"),
    [
        ("sh", "lss -l"),
        ("sh", "echo 'x"),
        ("cat > s.sh; chmod +x s.sh; ./s.sh", "#!/bin/nothing\n"),
        ("echo cc failed; ./a.out", "int main("),
        ({"command": "sh s.sh && grep -q 4 < out.txt", "file": "s.sh"}, "true"),
        (
            {"command": f"{sys.executable} s.py --n 3", "file": "s.py"},
            "import argparse; argparse.ArgumentParser().parse_args()",
        ),
        ({"command": "sh s.sh", "file": "s.sh"}, "exit 127"),
        ({"command": "./s.sh", "file": "s.sh"}, "#!/bin/sh\nx=l; ${x}z"),
        (f"{sys.executable} -S", "import missing"),
        (f"{sys.executable} -S", "raise SystemExit('key: not found')"),
    ],
)
async def test_what_the_candidate_cannot_run_is_its_own_failure(command, candidate):
    verdict = await checked([candidate], command)
    assert (verdict.passed, verdict.error.code) == ([False], "checks_failed")


@pytest.mark.parametrize(
    ("check", "passed"),
    [
        (lambda text: (False, "It is too short."), False),
        (lambda text: (None, "It has no match."), False),
        (lambda text: (True, "Fine."), True),
        (lambda text: [True, False], False),
        (lambda text: {"passed": False}, False),
        (lambda text: subprocess.CompletedProcess([], 1), False),
        (lambda text: subprocess.CompletedProcess([], 0), True),
        (lambda text: (word == "b" for word in text), None),
    ],
)
async def test_what_a_function_returns_is_taken_as_it_is_meant(check, passed):
    async with scripted("a") as (rt, _):
        verdict = await rt.verify("Why?", 1, checks=[check])
    assert (verdict.passed, verdict.verified) == ([passed], bool(passed))


@pytest.mark.parametrize(
    ("score", "accept", "verified"),
    [(0.05, 0.9, False), (0.05, None, False), (0.6, 0.5, True), (0.95, None, True)],
)
async def test_a_passed_check_does_not_overrule_a_judge(score, accept, verified):
    async with scripted("a", "b", "c", judge=lambda text: score) as (rt, _):
        verdict = await rt.verify("Why?", 3, accept=accept, checks=[lambda text: len(text) < 2_000])
    assert (verdict.passed[verdict.index], verdict.verified) == (True, verified)


async def test_checks_are_set_as_they_are_typed():
    settings = {"checks__a": '[ "$(cat)" = 4 ]', "checks__b__command": "test -s f", "checks__b__file": "f"}
    async with commands(ScriptedUpstream("4")) as turnward:
        done = await turnward("ask", "2 + 2?", "-n", 1, "--json", verify__checks='["a", "b"]', **settings)
        assert (done.status, done.json["verdict"]["passed"]) == (0, [True])
        assert (await turnward("ask", "2 + 2?", "-n", 1, "--check", "b", **settings)).status == 0
        done = await turnward("ask", "2 + 2?", "-n", 1, "--check", "pytset")
    assert (done.status, "could not be run" in done.err) == (1, True)


async def test_a_check_that_cannot_fail_verifies_nothing_and_is_warned_of(caplog):
    assert (await checked(["a"], 'test "$(cat | head -1)" = a')).verified
    verdict = await checked(["a"], "(false | head -3 2>&1)\n")
    assert (verdict.passed, verdict.verified, "hides a failure" in caplog.text) == ([True], False, True)
