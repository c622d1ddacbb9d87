"""`turnward run --attempts`, with commands that ask no model: who wins, and what becomes of the folder."""

import json
import os
import re
import shlex
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from tests.repositories import LINES, attempts, by_attempt, copies, each, out, sh, state_of
from tests.runs import alive, family_of, records, script, until
from tests.support import TURNWARD, cli, process
from turnward.protocol.runs import AttemptRecord
from turnward.runtime.doors.cli.attempts_view import lines_that_fit
from turnward.runtime.runs.attempts import output

pytestmark = pytest.mark.usefixtures("repository")
slow = pytest.mark.slow
CHECK = "--check 'sh tests/check.sh'"
FIX = "echo fixed >> code.txt"
SPOIL = "echo wrong >> code.txt"
STAY = "echo begun > begun; (setsid sleep 300 &); touch $OUT/$TURNWARD_ATTEMPT; sleep 300"


def after(name, script):
    return f"until [ -e $OUT/{name} ]; do sleep 0.02; done; {script}"


async def test_with_a_check_they_run_one_at_a_time_until_one_passes():
    check = "--check 'echo litter > litter; sh tests/check.sh'"
    command = by_attempt(
        f"echo no; {SPOIL}", f"echo yes; echo why >&2; {FIX}; git commit -qam Fix; exit 3", STAY
    )
    done = await attempts(f"--attempts 3 {check}", command)
    first, second = done.record["attempts"]
    assert (done.ending, done.record["winner"], done.out) == (("finished", 0), 1, "yes\n")
    assert (each(done, "outcome"), each(done, "passed")) == (["checks_failed", "finished"], [False, True])
    assert first["ended"] <= second["started"]
    assert (sh("git status --short; git log --format=%s"), Path("code.txt").read_text()) == (
        "M code.txt\nFirst",
        LINES + "fixed\n",
    )
    assert "+wrong" in Path(first["patch"]).read_text() and Path(first["stdout"]).read_text() == "no\n"
    for words in (
        "why\n",
        "not a sandbox",
        "The winner is attempt 1. It was the first to pass",
        "code.txt | 1 +",
    ):
        assert words in done.err
    assert "already passes" not in done.err and done.record["verified"]


async def test_with_no_check_the_first_to_exit_0_with_a_change_wins_and_the_others_stop():
    waits = after("idle", after("broken", after("3", f"sleep 0.5; {FIX}")))
    stays = STAY.replace("(setsid sleep 300 &)", "(setsid sleep 300 & echo $! > $OUT/pid)")
    done = await attempts(
        "--attempts 4", by_attempt("touch $OUT/idle", f"{SPOIL}; touch $OUT/broken; exit 1", waits, stays)
    )
    assert (done.ending, done.record["winner"], done.record["verified"]) == (("finished", 0), 2, False)
    assert (each(done, "outcome")[2:], each(done, "passed")) == (["finished", "cancelled"], [None] * 4)
    assert "unverified" in done.err and "unverified" in done.record["verdict"]
    assert not Path("/proc", out("pid").read_text().strip()).exists()
    assert "+begun" in Path(each(done, "patch")[3]).read_text()
    assert sh("git status --short") == "M code.txt"


async def test_if_none_passes_the_folder_is_as_it_was_and_any_attempt_can_be_applied_later():
    sh("echo mine >> code.txt; echo new > untracked")
    before = state_of(with_git=True)
    command = ["sh", "-c", "sed -i 3s/.*/by-$TURNWARD_ATTEMPT/ code.txt"]
    done = await attempts("--attempts 2 --check 'echo It is off.; false' --notify 'cat > $OUT/told'", command)
    assert (done.ending, done.record["winner"]) == (("checks_failed", 83), None)
    assert state_of(with_git=True) == before
    assert "| It is off." in done.err and f"turnward runs apply {done.record['id']} ATTEMPT" in done.err
    assert json.loads(out("told").read_text())["outcome"] == "checks_failed"
    sh("sed -i 5s/.*/later/ code.txt")
    status, printed, _ = await cli("runs", "apply", done.record["id"], "1")
    assert (status, sh("sed -n '3p;5p;21p' code.txt").split()) == (0, ["by-1", "later", "mine"])
    assert "code.txt | 2 +-" in printed
    status, _, err = await cli("runs", "apply", done.record["id"], "0")
    assert (status, sh("sed -n 3p code.txt")) == (85, "by-1")
    assert each(done, "patch")[0] in err


@slow
async def test_a_winner_that_no_longer_fits_touches_nothing_and_names_its_patch():
    mine = f"echo mine >> {Path('code.txt').absolute()}"
    done = await attempts(f"--attempts 1 {CHECK}", by_attempt(f"{FIX}; echo new > new; {mine}"))
    assert (done.ending, done.record["winner"], done.record["applied"]) == (("not_applied", 85), 0, False)
    assert each(done, "patch")[0] in done.err.splitlines()[-1] and "The same lines" in done.err
    assert "names " + os.getcwd() in done.err
    assert (Path("code.txt").read_text(), Path("new").exists()) == (LINES + "mine\n", False)
    sh(re.search(r"git -C .*", done.err)[0] + " || true")
    assert Path("new").exists() and "+fixed" in Path("code.txt.rej").read_text()


@slow
async def test_no_apply_only_keeps_the_patch_which_git_can_apply_too():
    before = state_of()
    done = await attempts(f"--attempts 2 --no-apply {CHECK}", by_attempt(FIX))
    assert (done.ending, done.record["winner"], state_of()) == (("finished", 0), 0, before)
    sh(f"git apply --check {each(done, 'patch')[0]}")
    assert (await cli("runs", "apply", done.record["id"]))[0] == 0
    sh("sh tests/check.sh")


@slow
async def test_each_starts_from_the_same_files_subfolder_and_input(monkeypatch):
    monkeypatch.chdir("tests")
    out("edit").write_text(f"echo later > {Path('check.sh').absolute()}")
    look = (
        '(cksum; cat check.sh; echo "${PWD##*/project}"; ls) > $OUT/$TURNWARD_ATTEMPT; sh $OUT/edit; touch x'
    )
    flags = ["--attempts=3", "--jobs=2", "--check=false"]
    status, _, _ = await cli("run", *flags, "--", "sh", "-c", look, stdin=b"\0task\xff" * 100_000)
    sent = sh(r"for i in $(seq 100000); do printf '\0task\377'; done | cksum")
    assert status == 83
    assert {out(name).read_text() for name in "012"} == {
        f"{sent}\ngrep -q fixed code.txt\n/tests\ncheck.sh\n"
    }


@slow
async def test_an_input_that_is_never_closed_holds_nothing_up():
    async with process("run", "--attempts=2", "--", *by_attempt(FIX, "cat")) as child:
        assert await child.wait() == 0


@slow
async def test_an_input_over_the_limit_ends_the_run():
    line = f"yes | {TURNWARD} run --attempts 1 -- wc"
    done = await trio.run_process(line, shell=True, check=False, capture_stderr=True)
    assert (done.returncode, b"Standard input is over 64 MiB" in done.stderr, copies()) == (2, True, [])


@slow
async def test_jobs_keeps_so_many_running_and_no_more():
    count = "touch $OUT/on$TURNWARD_ATTEMPT; ls $OUT | grep -c on >> $OUT/seen"
    quick = f"{count}; rm $OUT/on$TURNWARD_ATTEMPT"
    command = by_attempt(
        f"{count}; {after('last', FIX)}", after("on0", quick), quick, f"{quick}; touch $OUT/last"
    )
    done = await attempts(f"--attempts 4 --jobs 2 {CHECK}", command)
    assert (done.record["winner"], max(out("seen").read_text().split())) == (0, "2")


@slow
async def test_editing_the_tests_cannot_win_and_the_setup_is_no_part_of_the_change():
    flags = f"--attempts 2 {CHECK} --protect 'tests/*' --protect 'test/*' --setup 'echo fixed > build.txt'"
    cheat = "echo true > tests/check.sh"
    done = await attempts(flags, by_attempt(cheat, f"{cheat}; cat build.txt >> code.txt"))
    assert (each(done, "passed"), each(done, "restored")) == ([False, True], [["tests/check.sh"]] * 2)
    assert sh("git status --short") == "M code.txt"
    assert "--protect test/* matches no file" in done.err and "restored: tests/check.sh." in done.err


@slow
async def test_a_check_that_already_passes_is_warned_of_once_and_leaves_nothing_behind():
    done = await attempts("--attempts 2 --check 'touch by-the-check'", by_attempt(f"ls > $OUT/seen; {FIX}"))
    assert (done.ending, done.err.count("already passes")) == (("finished", 0), 1)
    assert "already passes" in done.record["warnings"][0]
    assert (out("seen").read_text(), sh("git status --short")) == ("code.txt\ntests\n", "M code.txt")


@slow
async def test_a_check_that_hangs_on_the_fault_neither_holds_up_nor_fails_the_attempts():
    check = "--check 'flock -n $OUT/port sh -c \"sh tests/check.sh || sleep 300\"'"
    done = await attempts(f"--attempts 1 {check}", by_attempt(FIX))
    assert (done.ending, "had not finished on the unchanged files" in done.err) == (("finished", 0), True)


@slow
async def test_a_setup_that_keeps_failing_runs_no_command_and_shows_why():
    done = await attempts(
        "--attempts 9 --jobs 1 --setup 'echo No network.; false'", ["touch", str(out("ran"))]
    )
    assert (done.ending, each(done, "outcome"), out("ran").exists()) == (
        ("checks_failed", 83),
        ["failed"] * 3,
        False,
    )
    assert "| No network." in done.err


@slow
async def test_a_program_that_is_in_no_copy_cannot_be_started():
    script("build/agent", "#!/bin/sh\n")
    done = await attempts("--attempts 2 --check build/agent", ["build/agent"])
    assert done.status == 127
    assert "did not find a program" in done.err and "unless --setup makes them" in done.record["reason"]


@slow
async def test_an_editable_install_of_the_folder_is_warned_of_with_the_way_round_it():
    site = "build/env/lib/python3.12/site-packages"
    script(f"{site}/other.pth", f"{Path(site).absolute()}/other\n{os.getcwd()}-sibling\n")
    quiet = await attempts("--attempts 1 --no-apply", by_attempt(FIX), VIRTUAL_ENV="build/env")
    script(f"{site}/_project.pth", f"{os.getcwd()}\n")
    warned = await attempts("--attempts 1", by_attempt(FIX), VIRTUAL_ENV="build/env")
    assert ("editable install" in quiet.err, "_project.pth is an editable install" in warned.err) == (
        False,
        True,
    )
    assert "--setup 'uv sync'" in warned.err


@slow
async def test_keys_reach_neither_the_kept_output_nor_the_record():
    command = by_attempt(f"printf sk-012345; sleep 0.1; echo 6789abcdef; echo $MY_KEY >&2; {FIX}")
    done = await attempts("--attempts 1 --check 'echo $MY_KEY'", command, MY_KEY="sk-0123456789abcdef")
    kept = state_of(os.environ["XDG_STATE_HOME"])
    assert not [name for name, (_, content) in kept.items() if b"sk-0123" in content]
    assert (Path(each(done, "stdout")[0]).read_text(), done.out) == ("[key]\n", "sk-0123456789abcdef\n")


@slow
async def test_an_attempt_that_signals_its_group_or_removes_its_copy_ends_only_itself():
    vandal = 'cd ..; rm -rf project; touch "$OUT/gone"'
    command = by_attempt(
        "touch $OUT/sent; kill $PPID; kill 0", vandal, after("sent", after("gone", f"sleep 1; {FIX}"))
    )
    done = await attempts("--attempts 3", command)
    assert (done.ending, done.record["winner"]) == (("finished", 0), 2)
    assert "Attempt 1: Its change could not be kept" in done.err


@slow
async def test_a_home_inside_the_work_tree_is_in_no_copy_and_our_variables_are_not_warned_of():
    inner = f"{TURNWARD} runs 2> $OUT/err; ls > $OUT/seen; {FIX}"
    done = await cli("run", "--attempts=1", "--set", "home=kept", "--", *by_attempt(inner))
    assert (done[0], out("seen").read_text(), out("err").read_text()) == (0, "code.txt\ntests\n", "")


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=slow)])
async def test_a_signal_stops_all_and_leaves_the_folder_as_it_was_and_the_patches_kept(number):
    before = state_of(with_git=True)
    async with process("run", "--attempts=2", "--", *by_attempt(STAY, STAY)) as child:
        await until(lambda: out("0").exists() and out("1").exists())
        family = family_of(child)
        child.send_signal(number)
        assert await child.wait() == 128 + number
    (record,) = records()
    assert (alive(family), copies(), state_of(with_git=True)) == ([], [], before)
    assert [one["outcome"] for one in [record, *record["attempts"]]] == ["cancelled"] * 3
    assert all("+begun" in Path(attempt["patch"]).read_text() for attempt in record["attempts"])


@slow
async def test_the_time_limit_covers_the_setup_and_the_checks():
    done = await attempts(
        "--attempts 2 --max-time 2s --check 'grep -q fixed code.txt && sleep 300'", by_attempt(FIX)
    )
    assert (done.ending, each(done, "outcome")) == (("over_budget", 82), ["over_budget"])
    assert (each(done, "passed"), sh("git status --short")) == ([None], "")


@slow
@pytest.mark.parametrize("janitors_too", [False, True])
async def test_copies_are_removed_after_a_crash(janitors_too):
    async with process("run", "--attempts=2", "--", *by_attempt(STAY, STAY)) as child:
        await until(lambda: out("0").exists() and out("1").exists())
        family = family_of(child)
        for janitor in [one for one in family if janitors_too and "turnward-janitor" in one.cmdline()]:
            janitor.kill()
        child.kill()
        await until(lambda: not alive(family))
    assert bool(copies()) == janitors_too
    (record,) = json.loads((await cli("runs", "--json"))[1])
    assert [attempt["outcome"] for attempt in record["attempts"]] == ["cancelled"] * 2
    assert [path.name for path in Path(os.environ["TMPDIR"]).iterdir()] == []


@slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--attempts 2 --judge --", "--judge needs a verifier"),
        ("--attempts 2 --accept 80 --", "a score above 0 and up to 1"),
        ("--attempts 0 --", "from 1 to 64"),
        ("--no-apply --", "--no-apply needs --attempts"),
        ("--attempts 2 --refine --", "--refine needs --check or --judge"),
        ("--attempts 2 --protect tests/a tests/b --", 'as in --protect "tests/*"'),
        ("--attempts 2 --protect ../x --", "outside the repository"),
        ("--attempts 2 --set home=/dev/null/x --", "patches cannot be kept"),
    ],
)
async def test_a_bad_order_is_refused_before_anything_runs(flags, words):
    status, _, err = await cli(
        "run",
        "--check=" + f"touch {out('ran')}" if "judge" in flags else "--strict",
        *shlex.split(flags),
        "touch",
        str(out("ran")),
    )
    assert (status, words in err, out("ran").exists(), copies()) == (2, True, False, [])


@slow
async def test_outside_a_repository_nothing_runs():
    sh("rm -rf .git")
    done = await attempts("--attempts 2", ["touch", "ran"])
    assert (done.status, "Attempts need a git repository" in done.err, Path("ran").exists()) == (
        2,
        True,
        False,
    )


@slow
async def test_a_terminal_shows_a_live_line_for_each_and_then_the_winner_as_text():
    ours, theirs = os.openpty()
    command = by_attempt(after("go", rf"printf 'Done\033]0;title\007'; {FIX}"), STAY)
    words = ["setsid", "--ctty", TURNWARD, "run", "--attempts=2", "--", *command]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    child = await trio.lowlevel.open_process(words, env=os.environ | {"TERM": "xterm"}, **streams)
    os.close(theirs)
    shown = ""
    async with trio.lowlevel.FdStream(ours) as screen:
        while "Its record" not in shown:
            shown += (await screen.receive_some()).decode()
            if shown.count(": running, ") >= 6:
                out("go").touch()
        assert await child.wait() == 0
    assert shown.count("Attempt 1: running, 0 steps, 0 tokens") > 2 and "\x1b[1A" in shown
    places = [
        shown.index(words) for words in ("The winner is attempt 0", "code.txt | 1 +", r"Done\x1b]0;title")
    ]
    assert places == sorted(places)


@slow
async def test_uncommitted_work_that_the_winner_removes_is_named_with_the_way_back():
    sh("echo mine > 'my [notes]'")
    done = await attempts("--attempts 1 --report run.json", by_attempt(f"git clean -fdq; {FIX}"))
    assert (done.ending, Path("my [notes]").exists()) == (("finished", 0), False)
    assert "removes uncommitted work of yours in my [notes]." in done.err
    sh(re.search(r"git -C .*", done.err)[0])
    assert sh("cat 'my [notes]'; tail -1 code.txt") == "mine\nfixed"


@slow
async def test_if_none_wins_the_commands_own_error_is_shown_and_each_line_once():
    done = await attempts(f"--attempts 2 {CHECK}", ["sh", "-c", "echo Invalid API key >&2; exit 1"])
    assert "  | Invalid API key" in done.err and "It failed a check. It exited with status 1." in done.err
    assert done.err.count("Attempt 0: checks_failed") == 1


@slow
async def test_a_winner_stands_though_the_time_runs_out_while_the_losers_are_ended():
    command = by_attempt(after("1", FIX), "trap '' TERM; touch $OUT/1; sleep 300")
    done = await attempts("--attempts 2 --max-time 4s --set limits.grace_ms=4500", command)
    assert (done.ending, sh("tail -1 code.txt")) == (("finished", 0), "fixed")


@slow
async def test_the_keys_of_a_dotenv_that_the_setup_brings_are_hidden():
    out("env").write_text("MY_KEY=sk-0123456789abcdef\n")
    done = await attempts("--attempts 1 --setup 'tee .env < $OUT/env'", by_attempt(f"cat .env; {FIX}"))
    assert "sk-0123" not in json.dumps(done.record) + Path(each(done, "stdout")[0]).read_text()


@slow
async def test_an_agents_ignored_settings_come_with_their_hooks_and_their_keys_are_hidden():
    sh("echo .claude/ >> .gitignore; mkdir -p .claude/worktrees; touch .claude/worktrees/x .claude/.login")
    script(".claude/settings.local.json", json.dumps({"env": {"MY_TOKEN": "sk-0123456789abcdef"}}))
    script(".claude/hooks/show", "#!/bin/sh\nls -A .claude; cat .claude/*.json\n")
    done = await attempts("--attempts 1", by_attempt(f".claude/hooks/show; rm .claude/hooks/show; {FIX}"))
    kept = Path(each(done, "stdout")[0]).read_text()
    assert kept == 'hooks\nsettings.local.json\n{"env": {"MY_TOKEN": "[key]"}}'
    assert (each(done, "left_out"), Path(".claude/hooks/show").exists()) == ([[".claude/hooks/show"]], True)


@slow
async def test_a_winner_that_stashed_the_users_work_is_not_verified_and_says_so():
    sh("sed -i 1s/.*/precious/ code.txt")
    done = await attempts(f"--attempts 1 {CHECK}", by_attempt(f"git stash -q; {FIX}"))
    assert (done.record["verified"], sh("sed -n '1p;$p' code.txt")) == (False, "precious\nfixed")
    assert "It had stashed your uncommitted work in code.txt." in done.err


@slow
async def test_an_input_that_does_not_block_is_read_to_its_end():
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    command = ["sh", "-c", "read one; touch $OUT/read; read two; echo $one $two > code.txt"]
    child = await trio.lowlevel.open_process([TURNWARD, "run", "--attempts=1", "--", *command], stdin=theirs)
    os.write(ours, b"first\n")
    await until(out("read").exists)
    os.write(ours, b"second\n")
    assert (await child.wait(), sh("cat code.txt")) == (0, "first second")
    os.close(theirs)
    os.close(ours)


@slow
@pytest.mark.parametrize(
    ("file", "runs"), [(".claude/settings.local.json", True), ("build/mine.json", False)]
)
async def test_an_agents_requests_go_where_was_said_or_it_is_not_run(monkeypatch, file, runs):
    claude = script(out("bin/claude"), f"#!/bin/sh\ncat {file} > $OUT/seen; {FIX}")
    sh("echo .claude/ >> .gitignore")
    script(file, json.dumps({"env": {"ANTHROPIC_BASE_URL": "http://gateway.invalid"}}))
    done = await attempts("--attempts 1", [claude] if runs else [claude, "--settings", file])
    assert "requests go to http://gateway.invalid" in done.err
    assert (out("seen").exists(), "would not go where was said" in done.err) == (runs, not runs)
    assert each(done, "left_out") == [[]]


def test_a_short_terminal_shows_the_attempts_that_are_running():
    record = SimpleNamespace(
        currency="USD", attempts=[AttemptRecord(started=0, outcome="stuck") for _ in range(9)]
    )
    record.attempts[2] = AttemptRecord(started=0, state="running")
    lines = [line.split(",")[0] for line in lines_that_fit(record, 2)]
    assert lines == ["7 more are not shown.", "Attempt 2: running", "Attempt 8: stuck"]


@slow
async def test_a_winners_output_that_cannot_be_written_is_told_of():
    line = f"{TURNWARD} run --attempts 1 -- sh -c 'echo Done.; {FIX}' > /dev/full"
    done = await trio.run_process(line, shell=True, capture_stderr=True)
    assert b"The winner's output could not be written: No space left" in done.stderr


async def test_output_that_the_disk_does_not_take_in_time_is_told_of(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(output, "replace_file", lambda *_: release.wait())
    monkeypatch.setattr(output, "DISK_SECONDS", 0.01)
    warnings = []
    async with output.KeptOutput(out("0"), AttemptRecord(started=0), str, warnings.append).kept_current():
        pass
    release.set()
    assert warnings == ["The end of its output could not be kept: the write took over 0.01 s."]
