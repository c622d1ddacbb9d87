"""The step rules on what coding agents really send, and the profile `agent`."""

import gzip
import json
from pathlib import Path

import pytest

from tests.data_that_repeats import DATA, LONG_PLANS, PLAN
from tests.histories import history, say, step
from turnward import Guard

REPORTED = gzip.decompress(Path(__file__).with_name("step_cases.jsonl.gz").read_bytes())
CASES = [*map(json.loads, REPORTED.splitlines())]
FAILURE = "Traceback (most recent call last):\nAssertionError: add is wrong"


def word(number):
    return "".join("bcdfghjklm"[int(digit)] + "a" for digit in str(number))


def stopped_at(messages, **settings):
    """The step after which the whole conversation is first stuck. A lone request must agree."""
    hit = Guard(**settings).feed(messages)
    assert bool(Guard(**settings).stuck(messages)) == bool(hit)
    return hit and hit.step


def reminder(text):
    return f"<system-reminder>\n{text}\n</system-reminder>"


def from_codex(n, status, printed=""):
    head = f"Chunk ID: {n:06x}\nWall time: 0.{n:04} seconds\nProcess {status}\nOriginal token count: {n}\n"
    return f"{head}Output:\n{printed}"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reported_cases(case):
    # Eight presses that each say only "success" are one step five times in a row, with the same result.
    is_stopped = case["expect"] == "hit" or case["id"] == "bare-click"
    assert bool(stopped_at(case["messages"])) == is_stopped


WRAPPED = {
    "tokens left": lambda n: step("Bash", {"command": "t"}, f"{FAILURE}\n\n{reminder(f'{9_000 - n} left')}"),
    "a reminder now and then": lambda n: step(
        "Read", {"file_path": "a"}, "x = 1" + reminder(word(n)) * (n % 2)
    ),
    "a reminder of its own": lambda n: step("Bash", {"command": "t"}, "1") + say("user", reminder(word(n))),
    "a system message": lambda n: step("Bash", {"command": "t"}, "1") + say("system", word(n)),
    "captions": lambda n: step("Bash", {"command": "t", "description": word(n), "timeout": n}, FAILURE),
    "codex": lambda n: step(
        "exec_command", {"cmd": "ls", "yield_time_ms": n}, from_codex(n, "exited with code 0")
    ),
    "mini": lambda n: step(
        "bash", {"command": "t"}, json.dumps({"returncode": 0, "output": f"ok in 0.{n}s"})
    ),
    "advice": lambda n: step(
        "sh", {"cmd": "ls"}, f"a.txt\n[Note: this identical call has been made {n} times]"
    ),
    "a caption on any tool": lambda n: step("read_file", {"path": "a", "explanation": word(n)}, "x = 1"),
    "a warning": lambda n: step("sh", {"cmd": "t"}, f'1<system_warning id="a">{n} used</system_warning>'),
    "typing what fails": lambda n: step(
        "write_stdin", {"chars": "x"}, from_codex(n, "running with ID 7", FAILURE)
    ),
    "a file about waiting": lambda n: step("sh", {"cmd": "node waitlist.ts poll.ts sleep.py"}, FAILURE),
    "a tool about waiting": lambda n: step("join_waitlist", {"wait": True, "poll_ms": 5}, FAILURE),
    "a result about waiting": lambda n: step("ls", {}, '{"pending": 0, "file": "queued.txt"}'),
    "a search for sleep": lambda n: step("sh", {"cmd": "grep -r sleep src"}, "src/a.py: import time"),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_a_harness_does_not_hide_one_step_that_comes_five_times(kind):
    assert stopped_at(history(WRAPPED[kind], 12)) == 5


def test_a_description_is_data_unless_it_stands_beside_a_command():
    assert not stopped_at(history(lambda n: step("add_task", {"description": word(n)}, "ok"), 30))


@pytest.mark.parametrize(
    "opening",
    [
        [
            {"type": "text", "text": reminder("Skills: " + "none. " * 900)},
            {"type": "text", "text": "Run it 12 times."},
        ],
        f"{reminder('Context. ' * 900)}\nRun it 12 times.",
        "Please solve this issue: Run it 12 times.\n\nYou can execute bash commands. " + "More. " * 900,
    ],
)
def test_the_persons_own_words_are_found(opening):
    assert stopped_at(history(lambda n: step("sh", {"cmd": "t"}, FAILURE), 30, opening)) == 17


def test_a_person_who_types_while_the_agent_works_is_heard():
    typed = reminder("The user sent a new message while you were working:\nI mended it, go again.")
    assert not stopped_at(history(lambda n: step("Bash", {"command": "t"}, FAILURE + typed * (n == 4)), 9))


WAITS = {
    "sleep": (lambda n: step("sh", {"cmd": f"sleep {n + 1} && cat state"}, "no change here"), 100),
    "sleep, then look": (
        lambda n: step("sh", {"cmd": ["sleep 9", "cat state"][n % 2]}, "abc" * (n % 2)),
        101,
    ),
    "a tool that waits": (lambda n: step("wait_agent", {"id": "a"}, "The wait timed out."), 100),
    "typing nothing": (
        lambda n: step("write_stdin", {"chars": ""}, from_codex(n, "running with session ID 7")),
        100,
    ),
    "only the result says so": (lambda n: step("status", {}, "The job is still running."), 30),
    "with a status that is not 0": (
        lambda n: step("sh", {"cmd": "gh pr checks"}, "Exit code 8\nlint pending"),
        30,
    ),
    "reading a job's output": (
        lambda n: step("Read", {"file_path": "/tmp/a/tasks/b1.output"}, "step one"),
        30,
    ),
    "it fails": (lambda n: step("sh", {"cmd": "sleep 5; curl host"}, "Connection refused"), 30),
    "a number moves": (lambda n: step("sh", {"cmd": "sleep 5; status"}, f"queued, check {n}"), 400),
}


@pytest.mark.parametrize("kind", WAITS)
def test_every_wait_has_a_ceiling(kind):
    steps, ceiling = WAITS[kind]
    assert stopped_at(history(steps, ceiling + 3)) == ceiling


def test_the_ceiling_of_a_wait_is_a_setting():
    assert stopped_at(history(WAITS["sleep"][0], 160), wait_steps=150) == 150


def write(n):
    return step("Write", {"file_path": f"src/{word(n)}.py", "content": "x"}, "File created.")


def gate():
    return step("Bash", {"command": "make check"}, "Exit code 1\nerror: parts are missing")


LISTING = "".join(f"test_error_{n} PASSED, as it always has\n" for n in range(30))
GOOD_WORK = {
    "a gate after each change of a file that was read": history(
        lambda n: step("Read", {"file_path": f"src/{word(n)}.py"}, word(n)), 14
    )
    + history(lambda n: write(n) + gate(), 14)[1:],
    "edits with the same long result": history(
        lambda n: step("sh", {"cmd": f"sed -i s/{n}/x/ app.py && pytest -v"}, LISTING), 30
    ),
    "a page on which one line changes": history(lambda n: step("fill", {"at": n}, f"{LISTING}{word(n)}"), 30),
    "edits to a file about errors": history(
        lambda n: step("Edit", {"file_path": "errors.py", "new": word(n)}, "src/errors.py was updated."), 30
    ),
    "failures that get fewer": history(
        lambda n: step("sh", {"cmd": f"sed -i s/{word(n)}// a.py && t"}, f"Exit code 1\n{40 - n} failed"), 39
    ),
    "a long failure whose count falls": history(
        lambda n: step("sh", {"cmd": "t"}, f"Exit code 1\n{LISTING}{60 - n} failed, {n} passed"), 40
    ),
    "a share that grows": history(lambda n: step("sh", {"cmd": "t"}, f"error: only {n}/90 done"), 40),
    "a status in a tag": history(lambda n: step("next", {}, f"<system_status>{word(n)}</system_status>"), 30),
    "an explanation that is the point": history(
        lambda n: step("add_note", {"topic": "git", "explanation": word(n)}, "ok"), 30
    ),
    "names that are not found": history(lambda n: step("user", {"id": word(n)}, "Error: not found"), 40),
    "a person who wants a summary": history(
        lambda n: gate() + say("user", f"Summary of the work please, then try {word(n)}"), 12
    ),
    "one missing name after another": history(
        lambda n: step("sh", {"cmd": f"sed -i 1i{word(n)} a.py && t"}, f"NameError: '{word(n + 1)}' in a.py"),
        40,
    ),
    "a chat in which the same is said": history(
        lambda n: say("assistant", "That is all I know of it.") + say("user", "Tell me more about it."), 8
    ),
    "steps that remain": history(lambda n: step("migrate", {}, f"Migrated.\n{30 - n} steps remaining"), 30),
    "a command that is no shell's": history(
        lambda n: step("todo", {"command": "add", "description": word(n)}, "ok"), 30
    ),
    "one message to many people": history(
        lambda n: step("send_email", {"to": word(n), "body": "The office is closed today."}, "sent"), 30
    ),
    "examples that begin as a summary might": history(
        lambda n: say("assistant", "It is a bug.") + say("user", f"Summary: {word(n)} breaks"), 12
    ),
    "a gate after each new file": history(lambda n: write(n) + gate(), 30),
    "the gate in the same command": history(
        lambda n: step("sh", {"cmd": f"echo x > {word(n)}.txt && make check"}, "Exit code 1\nnot complete"),
        30,
    ),
    "a count that falls": history(
        lambda n: step("sh", {"cmd": "./next"}, f"Exit code 1\n{40 - n} to go"), 39
    ),
    "a check that keeps passing": history(
        lambda n: (
            step("edit", {"path": "a.py", "new": word(n)}, "saved") + step("test", {}, "All of it holds up.")
        ),
        30,
    ),
    "files that speak of errors": history(
        lambda n: step("read", {"path": f"{word(n)}.py"}, f"import os\nraise ValueError({n})\nend"), 40
    ),
    "a search of many files": history(
        lambda n: step("sh", {"cmd": f"grep -q x {word(n)}.c"}, "Exit code 1"), 40
    ),
    "a list of names": history(lambda n: step("look_up", {"user": word(n)}, "Not found."), 60),
    "jobs that are queued": history(lambda n: step("submit", {"name": word(n)}, "Queued."), 60),
    "different messages": history(
        lambda n: step("send_message", {"to": "ann", "text": f"The part {word(n)} is ready."}, "ok"), 40
    ),
    "one answer to many questions": history(
        lambda n: say("assistant", "I cannot help with that, I am afraid.") + say("user", f"And {word(n)}"),
        30,
    ),
    "notices of different jobs": history(
        lambda n: (
            say("assistant", "Noted, and I wait for the rest.")
            + say("user", f"<task-notification>{word(n)} is done</task-notification>")
        ),
        30,
    ),
}


@pytest.mark.parametrize("kind", GOOD_WORK)
def test_good_work_is_left_alone(kind):
    assert not stopped_at(GOOD_WORK[kind])


def test_edits_that_are_all_refused_are_stuck_whatever_text_they_look_for():
    def edit(n):
        return step(
            "Edit", {"file_path": "a.py", "old": word(n)}, f"Error: text not found.\nString: {word(n)}"
        )

    assert stopped_at(history(edit, 30)) == 15


@pytest.mark.parametrize(
    ("task", "steps"),
    [
        ("Run it 20 times. " + "Then tidy up. " * 99, 25),
        ("Do not retry more than 50 times.", 5),
        ("It is 90 times slower.", 5),
    ],
    ids=["long", "a limit", "a comparison"],
)
def test_only_a_count_that_asks_for_repeats_allows_them(task, steps):
    assert stopped_at(history(lambda n: step("sh", {"cmd": "t"}, FAILURE), 40, task)) == steps


def test_even_a_gate_has_a_ceiling():
    assert stopped_at(history(lambda n: write(n) + gate(), 55)) == 100


@pytest.mark.parametrize("calls_first", [False, True])
@pytest.mark.parametrize(
    "prompt", [say("user", "Continue."), say("user", reminder("Go.")), say("system", "Go.")]
)
def test_an_agent_that_only_talks_is_stuck(prompt, calls_first):
    work = write(1) if calls_first else []
    talk = (say("assistant", "I will now look at the file.") + prompt) * 5
    assert 'at the file." was said 5 times' in Guard().stuck(say("user", "Go") + work + talk).summary


def first_hit(text, stream):
    guard = Guard(profile="agent")
    return guard.feed(text, stream) or guard.finish()


@pytest.mark.parametrize("name", DATA)
def test_what_a_call_writes_is_the_users_data(name):
    assert not first_hit(DATA[name], "tool")
    assert not first_hit(json.dumps({"content": DATA[name]}), "tool")


@pytest.mark.parametrize("stream", ["answer", "reasoning"])
@pytest.mark.parametrize("text", [PLAN, *LONG_PLANS, DATA["rows"], DATA["fixture"], DATA["tests"]], ids=len)
def test_a_plan_in_uniform_lines_passes(text, stream):
    assert not first_hit(text, stream)


@pytest.mark.parametrize("stream", ["answer", "reasoning", "tool"])
@pytest.mark.parametrize("unit", ["Let me check. ", "x = 1\ny = 2\n", "!", "\\n", " ", "0, ", PLAN], ids=len)
def test_a_true_cycle_or_flood_is_cut_within_five_thousand_characters(unit, stream):
    assert first_hit(unit * (20_000 // len(unit)), stream).offset < 5_000


def test_an_answer_that_counts_without_end_is_cut_in_the_end():
    assert first_hit("".join(f"Step {n}: look at it again\n" for n in range(2_000)), "answer").offset < 16_000
