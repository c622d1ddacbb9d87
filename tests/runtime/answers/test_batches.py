"""Rows as people save them, `--resume`, and what ends a batch."""

import csv
import hashlib
import json
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import trio

from tests.batches import NO_JUDGE, bought, commands, read_rows, write_rows
from tests.support import HANG, model_env, process, seeds, server_error
from turnward.actors.upstream import backoff
from turnward.testing import Reply, ScriptedUpstream

ONCE = ("-n", 1, "--accept", 0)
SAVED = ("--output", "out", "--resume")
ASKED = 'Où est "2, 2"?'
PRICES = {"prices__input": 0, "prices__output": 10_000}


def echo(request):
    return f"{request.body['model']}: {request.prompt}"


def numbered(count):
    return write_rows(*({"id": n, "prompt": f"Row {n}?"} for n in range(count)))


TABLES = {
    "plain.csv": 'question,answer\n"Où est ""2, 2""?",4\n'.encode(),
    "titled.csv": 'Questions\nPrompt, and notes;\n\nID;Question ;ANSWER\n;;\n1;"Où est ""2, 2""?";4\n'.encode(
        "utf-8-sig"
    ),
    "wide-title.csv": f"Problem, answer, set 3\nno;question;answer\n1;{ASKED};4\n".encode(),
    "declared.csv": f"sep=|\r\nquestion|answer\r\n{ASKED}|4\r\n".encode(),
    "unicode.txt": f"My questions\r\nquestion\tanswer\r\n{ASKED}\t4\r\n".encode("utf-16"),
    "unquoted.tsv": f'note\tquestion\tanswer\n"Two" twice\t{ASKED}\t4\n'.encode(),
    "old-mac.csv": f"question;answer\r{ASKED};4\r".encode(),
    "powershell.jsonl": f"{json.dumps({'Question': ASKED, 'Answer': 4}, ensure_ascii=False)}\r\n".encode(
        "utf-16"
    ),
}


@pytest.mark.parametrize("name", TABLES)
async def test_ask_and_eval_read_a_file_however_it_was_saved(name):
    Path(name).write_bytes(TABLES[name])
    async with commands(upstream := ScriptedUpstream("4")) as turnward:
        assert (await turnward("ask", "--jsonl", name, *ONCE)).json["text"] == "4"
        assert (await turnward("eval", name, "-n", 1, *NO_JUDGE, "--json")).accuracies["one"] == 1
    assert [request.prompt for request in upstream.requests] == [ASKED] * 2


async def test_another_encoding_must_be_named():
    Path("q.csv").write_bytes("question\nOù?\n".encode("cp1252"))
    async with commands(ScriptedUpstream(echo)) as turnward:
        assert "--encoding" in (await turnward("ask", "--jsonl", "q.csv", *ONCE)).err
        assert (
            "no encoding 'klingon'"
            in (await turnward("ask", "--jsonl", "q.csv", "--encoding", "klingon")).err
        )
        assert (await turnward("ask", "--jsonl", "q.csv", *ONCE, "--encoding", "cp1252")).json[
            "text"
        ] == "m: Où?"


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("query,answer\na,4\n", "names a column `question`"),
        ("question,Question\na,b\n", "two columns `question`"),
        ('question,answer\na,4\n"b,4\nc,4\n', "line 3"),
        ("question,answer\na, b,4\n", "line 2: The row has more cells"),
        ("question,choices\na,b\n", "`choices` should be 2 to 10"),
    ],
)
async def test_a_table_that_is_in_doubt_is_refused(table, said):
    Path("q.csv").write_text(table)
    async with commands(upstream := ScriptedUpstream()) as turnward:
        done = await turnward("ask", "--jsonl", "q.csv")
    assert (bool(done.status), said in done.err, upstream.requests) == (True, True, []), done.err


@pytest.mark.parametrize("seed", seeds(5))
async def test_any_cells_come_through_a_table_as_they_were_written(seed):
    rng = random.Random(seed)
    prompts = [
        "q" + "".join(rng.choices(['"', ",", ";", "\t", "\n", "é", " ", "|"], k=6)) + "?" for _ in range(12)
    ]
    with open("q.csv", "w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
        table = csv.writer(file, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]))
        table.writerows([*[["A title"]] * rng.randrange(3), ["id", "prompt"], *enumerate(prompts)])
    async with commands(ScriptedUpstream(echo)) as turnward:
        done = await turnward("ask", "--jsonl", "q.csv", *ONCE)
    assert [json.loads(line)["text"] for line in done.out.splitlines()] == [
        f"m: {prompt}" for prompt in prompts
    ]


@pytest.mark.parametrize(
    "table",
    [
        'system,question,choices\nBe brief.,Capital?,"[""Rome"", ""Paris"", ""Oslo""]"\n',
        "system,question,choices\nBe brief.,Capital?,\"['Rome', 'Paris', 'Oslo']\"\n",
        "system,question,choices\nBe brief.,Capital?,Rome | Paris | Oslo\n",
        "system,question,Option A,Option B,Option C\nBe brief.,Capital?,Rome,Paris,Oslo\n",
        "system,question,A,B,C\nBe brief.,Capital?,Rome,Paris,Oslo\n",
        'system\tmessages\tchoices\nBe brief.\t[{"role": "user", "content": "Capital?"}]\tRome|Paris|Oslo\n',
    ],
)
async def test_a_row_is_asked_whole(table):
    Path("q.csv").write_text(table)
    async with commands(upstream := ScriptedUpstream("B")) as turnward:
        await turnward("ask", "--jsonl", "q.csv", *ONCE)
    system, question = [message.text for message in upstream.requests[0].messages]
    assert (system, question.splitlines()[:4]) == (
        "Be brief.",
        ["Capital?", "A. Rome", "B. Paris", "C. Oslo"],
    )


async def test_a_check_sees_its_row_of_any_size():
    rows = write_rows({"prompt": "a", "tests": "x"}, {"prompt": "b", "tests": "x" * 300_000})
    from_the_variable = f"""{sys.executable} -S -c 'import os; os.environ["ROW"]'"""
    async with commands(ScriptedUpstream("4")) as turnward:
        for check in (
            'grep -q \'"tests": "x\' "$ROW_FILE"',
            'printf %s "$ROW" | tail -c 3 | grep -q \'x"}\'',
        ):
            assert (await turnward("ask", "--jsonl", rows, *ONCE, "--check", check)).status == 0
        done = await turnward("ask", "--jsonl", rows, *ONCE, "--check", from_the_variable)
    assert (done.status, "line 2: " in done.err, "$ROW_FILE" in done.err) == (1, True, True)


async def test_a_row_that_fails_its_checks_is_not_ok():
    async with commands(ScriptedUpstream(echo)) as turnward:
        done = await turnward("ask", "--jsonl", numbered(2), *ONCE, "--check", "grep -q 1", *SAVED)
    assert (done.status, [row["ok"] for row in read_rows()]) == (1, [False, True])
    assert done.err.splitlines()[-1].startswith("turnward: 2 rows: 1 done, 1 failed. 2 calls, ")


@pytest.mark.parametrize(
    ("change", "is_reused"),
    [
        (
            [
                "--jobs",
                1,
                "--set",
                "api_key=another",
                "--set",
                "prices.input=1",
                "--set",
                "routes.unused.model=x",
            ],
            True,
        ),
        (["--model", "big"], False),
        (["--set", "temperature=0.1"], False),
        (["--set", "params.top_p=0.5"], False),
        (["--set", "verifier.model=judge"], False),
        (["--set", "guard.repeats=9"], False),
        (["-n", 2], False),
        (["--check", "true"], False),
        ("rubric.md", False),
        ("check.sh", False),
    ],
    ids=str,
)
async def test_a_row_is_reused_only_if_all_that_shaped_it_is_the_same(change, is_reused):
    Path("rubric.md").write_text("## Criteria\n\n### Right\n\nIs it right?\n")
    Path("check.sh").write_text("true\n")
    command = (
        "ask",
        "--jsonl",
        numbered(1),
        "-n",
        1,
        "--criteria",
        "rubric.md",
        "--check",
        "cp /dev/stdin answer && /bin/sh -e check.sh answer",
        *SAVED,
    )
    async with commands(upstream := ScriptedUpstream(echo)) as turnward:
        assert (await turnward(*command)).status == 0
        if isinstance(change, str):
            Path(change).write_text(Path(change).read_text() + "true\n")
        done = await turnward(*command, *([] if isinstance(change, str) else change))
    assert (done.status, len(bought(upstream)) == 1, len(read_rows())) == (0, is_reused, 1)
    assert ("done again" in done.err) != is_reused


async def test_select_is_not_resumed_with_another_verifier():
    rows = write_rows({"id": 1, "problem": "?", "candidates": ["a", "b"]})
    async with commands(ScriptedUpstream()) as turnward:
        said = [
            (await turnward("select", "--jsonl", rows, *SAVED, verifier__model=name)).err for name in "aab"
        ]
    assert ["1 reused" in text for text in said] == [False, True, False]


async def test_a_replaced_row_leaves_the_output_but_is_not_bought_again():
    async with commands(upstream := ScriptedUpstream(echo)) as turnward:
        for prompt in ("old", "new", "old", "new"):
            rows = write_rows({"id": 1, "prompt": prompt}, {"prompt": prompt * 2})
            await turnward("ask", "--jsonl", rows, *ONCE, *SAVED)
            assert [row["text"] for row in read_rows()] == [f"m: {prompt}", f"m: {prompt * 2}"]
    assert len(upstream.requests) == 4
    assert "m: old" in [row["text"] for row in read_rows("out.replaced")]


async def test_a_dry_run_counts_what_is_left_and_changes_no_saved_row():
    async with commands(ScriptedUpstream(echo)) as turnward:
        await turnward("ask", "--jsonl", numbered(2), *ONCE, *SAVED)
        saved = Path("out").read_bytes()
        done = await turnward("ask", "--jsonl", numbered(3), *ONCE, *SAVED, "--dry-run")
    assert ("2 reused. At most 1 call," in done.err, Path("out").read_bytes()) == (True, saved)


async def test_an_output_of_the_first_format_is_reused_with_a_warning():
    rows = numbered(2)
    first = Path(rows).read_bytes().splitlines()[0]
    key = hashlib.sha256(b"('ask', False, None)" + first).hexdigest()[:20]
    Path("out").write_text(
        json.dumps({"id": 0, "line": 1, "text": "Paid for.", "row": f"{key}-1", "ok": True})
    )
    async with commands(ScriptedUpstream(echo)) as turnward:
        done = await turnward("ask", "--jsonl", rows, *ONCE, *SAVED)
    assert [row["text"] for row in read_rows()] == ["Paid for.", "m: Row 1?"]
    assert "do not record the settings" in done.err


async def test_rows_back_off_together_and_none_fails():
    times = []

    def limited(request):
        times.append(time.monotonic())
        is_limited = len(times) <= 9  # More than the first rows' own retries could outlast.
        return Reply(status=429, headers={"retry-after-ms": "100"}) if is_limited else "ok"

    async with commands(ScriptedUpstream(limited)) as turnward:
        done = await turnward("ask", "--jsonl", numbered(12), *ONCE, "--jobs", 4, limits__retries=1)
    assert (done.status, len(times)) == (0, 12 + 9)
    assert times[9] - times[0] > 0.3  # Four, two, and then one at a time, with a pause before each.


@pytest.mark.parametrize(
    ("reply", "flags", "said", "most"),
    [
        (server_error("Wrong key.", 401), [], "Wrong key.", 4),
        (server_error("No credit.", 402), [], "No credit.", 4),
        (Reply(status=429, headers={"retry-after": "0"}), [], "429", 4 * (backoff.MOST_PAUSES + 2)),
        (server_error("Forbidden.", 403), [], "Forbidden.", 7),
        (server_error("No such model.", 404), [], "No such model.", 7),
        (server_error("Invalid model name.", 400), [], "Invalid model", 7),
        ("4", ["--check", "pytset"], "could not be run", 7),
    ],
)
async def test_what_would_fail_every_row_ends_the_batch(reply, flags, said, most):
    async with commands(upstream := ScriptedUpstream(reply)) as turnward:
        done = await turnward("ask", "--jsonl", numbered(100), *ONCE, "--jobs", 4, *flags)
    *_, why, totals = done.err.splitlines()
    assert (done.status, "ended early" in why, said in why, "100 rows: " in totals) == (
        1,
        True,
        True,
        True,
    ), done.err
    assert len(upstream.requests) <= most


async def test_max_cost_bounds_a_batch_which_can_then_go_on():
    command = ("ask", "--jsonl", numbered(20), *ONCE, "--jobs", 1, *SAVED)
    async with commands(ScriptedUpstream("ok")) as turnward:
        assert "has no price" in (await turnward(*command[:-3], "--max-cost", 1)).err
        done = await turnward(*command, "--max-cost", 0.055, **PRICES)
        assert (done.status, "--max-cost" in done.err) == (82, True)
        assert sum(row["usage"]["cost"] or 0 for row in read_rows()) == pytest.approx(0.06)  # One reply over.
        finished = len([row for row in read_rows() if row["ok"]])
        done = await turnward(*command, **PRICES)
    assert (done.status, [row["ok"] for row in read_rows()]) == (0, [True] * 20)
    assert f"{finished} reused" in done.err and done.err.endswith(" USD.\n")


@pytest.mark.slow
async def test_ctrl_c_keeps_the_samples_that_were_finished():
    rows = write_rows({"question": "2 + 2?", "answer": "4"})
    upstream = ScriptedUpstream("4", "4", HANG)
    words = ("eval", rows, "-n", "3", *NO_JUDGE, "--output", "out")
    async with upstream.serve() as url, process(*words, **model_env(url)) as child:
        await upstream.until(lambda: len(upstream.requests) == 3 and upstream.open == 1)
        await trio.sleep(0.5)
        child.send_signal(signal.SIGINT)
        assert await child.wait() == 130
    [row] = read_rows()
    assert (row["ok"], [sample["text"] for sample in row["samples"]]) == (False, ["4", "4"])


@pytest.mark.parametrize(
    "refusal", [server_error("Request too large.", 429), server_error("Not this one.", 403)]
)
async def test_rows_that_are_always_refused_do_not_block_the_others(refusal):
    upstream = ScriptedUpstream(lambda request: refusal if request.prompt < "Row 3" else "ok")
    async with commands(upstream) as turnward:
        for _ in range(2):
            await turnward("ask", "--jsonl", numbered(6), *ONCE, "--jobs", 1, *SAVED, limits__retries=0)
    assert [row["ok"] for row in read_rows()] == [False] * 3 + [True] * 3


async def test_a_row_that_the_verifier_did_not_grade_is_done_again():
    async with commands(ScriptedUpstream(echo, verifier="Fine.")) as turnward:
        done = await turnward("ask", "--jsonl", numbered(1), "-n", 1, *SAVED)
    assert (done.status, read_rows()[0]["ok"], read_rows()[0]["text"]) == (1, False, "m: Row 0?")


async def test_a_prompts_other_fields_are_left_alone():
    rows = write_rows(
        {"prompt": '[{"role": "admin"}]', "options": ["fast", "short"], "a": "1", "b": "2", "c": "3"}
    )
    async with commands(upstream := ScriptedUpstream()) as turnward:
        await turnward("ask", "--jsonl", rows, *ONCE)
    assert upstream.requests[0].prompt == '[{"role": "admin"}]'


async def test_a_few_rows_that_the_server_refuses_do_not_end_a_batch():
    def model(request):
        return server_error("Not this.") if request.prompt < "Row 4" else Reply("ok", delay=0.02)

    async with commands(ScriptedUpstream(model)) as turnward:
        done = await turnward("ask", "--jsonl", numbered(10), *ONCE)
    assert "10 rows: 6 done, 4 failed." in done.err
