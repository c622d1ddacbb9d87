"""What `turnward eval` marks, keeps, compares, and owns up to."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.batches import NO_JUDGE, bought, commands, read_rows, write_rows
from turnward.testing import Reply, ScriptedUpstream

SAVED = ("--output", "out", "--resume")
PRICES = {f"routes__{name}__prices__output": price for name, price in {"cheap": 1, "strong": 100}.items()}


def sums(count):
    return write_rows(*({"id": n, "question": f"{n}: 2 + 2?", "answer": 4} for n in range(count)))


def in_turn(*replies):
    """Each question gets these replies, round and round."""
    cycles = defaultdict(lambda: itertools.cycle(replies))
    return lambda request: next(cycles[request.prompt])


def likes_four(text):
    return 0.95 if "4" in text else 0.1


@pytest.mark.parametrize(
    ("row", "marks"),
    [
        ({"answer": "1/2"}, {r"\boxed{\frac{1}{2}}": True, "It is 0.5.": True, r"\boxed{2}": False}),
        ({"answer": ["NYC", "New York"]}, {"The answer is New York.": True, "nyc": True, "York": False}),
        ({"answers": {"text": ["4"], "answer_start": [7]}}, {"4": True, "7": False}),
        ({"answer": [1, 2]}, {"[1,2]": True, "1": False}),
        (
            {"answer": "B", "choices": ["Rome", "Paris"]},
            {"Paris": True, "B": True, "A. Paris": False, "Rome": False},
        ),
        ({"answer": "6", "choices": ["4", "6"]}, {"Answer: B": True, "Answer: 6": True, "A": False}),
    ],
)
async def test_each_sample_is_marked_and_can_be_read(row, marks):
    async with commands(ScriptedUpstream(*marks)) as turnward:
        done = await turnward(
            "eval", write_rows({"question": "?", **row}), "-n", len(marks), *NO_JUDGE, "--json"
        )
    [saved] = read_rows(done.json["output"])
    assert {sample["text"]: sample["right"] for sample in saved["samples"]} == marks
    assert done.accuracies["one"] == pytest.approx(sum(marks.values()) / len(marks))


@pytest.mark.parametrize(
    ("row", "flags", "said"),
    [
        ({"answer": 1, "choices": ["Rome", "Paris"]}, [], "counted from 0 or from 1"),
        ({"answer": "Oslo", "choices": ["Rome", "Paris"]}, [], "none of its choices"),
        ({"answer": "Oslo"}, ["--answer", "number"], "not of the kind `number`"),
    ],
)
async def test_an_answer_that_no_sample_could_match_is_refused_unasked(row, flags, said):
    async with commands(upstream := ScriptedUpstream()) as turnward:
        done = await turnward("eval", write_rows({"question": "?", **row}), *flags)
    assert (done.status, said in done.err, upstream.requests) == (1, True, [])


async def test_another_bar_n_or_answer_is_replayed_and_only_what_is_missing_is_bought():
    upstream = ScriptedUpstream(in_turn("So 5.", "So 4."), judge=likes_four)
    async with commands(upstream) as turnward:
        command = ("eval", sums(2), "--skip", "judge", "--json", *SAVED)
        await turnward(*command, "-n", 4)
        paid = len(upstream.requests)
        low = await turnward(*command, "-n", 4, "--accept", 0.05)
        await turnward(*command, "-n", 2)
        write_rows({"question": "0: 2 + 2?", "answer": 6})
        assert (await turnward(*command, "-n", 4)).accuracies["best possible"] == 0
        assert (len(upstream.requests), low.json["methods"][2]["samples"]) == (paid, 1)
        await turnward(*command, "-n", 5)
        assert len(bought(upstream)) == 8 + 1
        await turnward(*command, "-n", 1, temperature=0)
        await turnward(*command, "-n", 5)
        assert len(bought(upstream)) == 8 + 1 + 1


async def test_it_plays_the_checks_that_ask_would():
    settings = {"checks__even": "grep -q '[02468]'", "verify__checks": '["even"]'}
    async with commands(ScriptedUpstream("So 5.", "So 5.", "So 4.")) as turnward:
        done = await turnward("eval", sums(1), "-n", 3, "--json", **settings)
    assert done.accuracies == pytest.approx(
        {"one": 1 / 3, "checks": 1, "vote": 1, "accept": 1, "judge": 1, "best possible": 1}
    )


@pytest.mark.slow
async def test_it_compares_a_cascade_with_the_strong_model_alone_and_draws_it():
    def model(request):
        is_hard = request.prompt.startswith("0")
        return "So 5." if is_hard and request.body["model"] == "cheap" else "So 4."

    async with commands(ScriptedUpstream(model, judge=likes_four)) as turnward:
        command = ("eval", sums(4), "-n", 2, "--models", "cheap,strong", *SAVED)
        settings = {"currency": "EUR", "prices__input": 0, **PRICES}
        result = (await turnward(*command, "--json", "--plot", "p.svg", **settings)).json
        text = (await turnward(*command, **settings)).out
    rows = {row["method"]: row for row in result["methods"]}
    assert [rows[name]["accuracy"] for name in ("one with cheap", "one", "cascade")] == [0.75, 1, 1]
    assert rows["cascade"]["cost"] == pytest.approx(rows["one"]["cost"] * (1 / 100 + 1 / 4))
    assert [row["accuracy"] for row in result["over_n"] if row["method"] == "cascade"] == [0.75, 1]
    assert (result["advice"], "--models cheap,strong" in text, "cost, EUR" in text) == ("cascade", True, True)
    for shown in ("4 questions of rows.jsonl", "cost in EUR", "By the bar", "cascade"):
        assert shown in Path("p.svg").read_text()


async def test_a_cost_that_lacks_the_verifiers_is_not_given():
    async with commands(ScriptedUpstream(in_turn("4", "5"))) as turnward:
        done = await turnward("eval", sums(1), "-n", 2, "--json", prices__output=1, verifier__model="other")
    assert [row["method"] for row in done.json["methods"] if row["cost"] is None] == ["accept", "judge"]


@pytest.mark.parametrize(("questions", "said"), [(4, "within noise"), (24, "a real gain")])
async def test_a_gain_is_real_only_with_enough_questions(questions, said):
    async with commands(ScriptedUpstream(in_turn("4", "5", "4"))) as turnward:
        done = await turnward("eval", sums(questions), "-n", 3, *NO_JUDGE)
    assert f"vote: +33.3 points against one sample, {said}" in done.out
    assert re.search(r"\nvote +67%  1.0 ", done.out)  # At n = 1 it is one sample, whichever came first.
    assert ("at temperature 0 may do as well" in done.out) == (said == "a real gain")
    assert ("Use vote: turnward ask -n 3 --strategy vote" in done.out) == (said == "a real gain")


@pytest.mark.parametrize(
    ("upstream", "flags", "status", "said"),
    [
        ({"verifier": "Both look fine."}, [], 1, "3 of 3 grades failed"),
        (
            {"reply": Reply("Let me", finish_reason="length")},
            NO_JUDGE,
            0,
            "The output limit cut 2 of 2 samples",
        ),
        (
            {"reply": "It is hard to say. Much depends on it."},
            NO_JUDGE,
            0,
            "No final answer was found in 2 of 2 samples",
        ),
        ({}, [*NO_JUDGE, "--check", "sleep 9", "--set", "check_timeout_ms=20"], 0, "A check took over"),
        ({}, [*NO_JUDGE, "--check", "echo ImportError; false"], 0, "Every sample failed a check"),
        ({}, [*NO_JUDGE, "--check", "pytset"], 1, "A check could not run for 1 question"),
    ],
)
async def test_a_broken_run_says_so_beside_its_table(upstream, flags, status, said):
    model = ScriptedUpstream(upstream.get("reply") or in_turn("4", "5"), verifier=upstream.get("verifier"))
    async with commands(model) as turnward:
        done = await turnward("eval", sums(1), "-n", 2, *flags, *SAVED)
        as_json = await turnward("eval", sums(1), "-n", 2, *flags, *SAVED, "--json")
    assert (done.status, f"Warning: {said}" in done.out, "Use " in done.out) == (status, True, False)
    assert (said in as_json.err, as_json.json["advice"], len(bought(model))) == (True, None, 2)
    assert "judge" not in as_json.accuracies


async def test_a_dry_run_counts_what_a_real_one_buys():
    counter = itertools.count()
    async with commands(upstream := ScriptedUpstream(lambda request: f"So {next(counter)}.")) as turnward:
        command = ("eval", sums(2), "-n", 3, "--skip", "judge", "--models", "a,b")
        dry = await turnward(*command, "--dry-run")
        assert upstream.requests == []
        await turnward(*command)
    assert dry.out.startswith(f"At most {len(upstream.requests)} calls")


async def test_a_passage_is_asked_too_and_choices_may_be_counted():
    rows = write_rows(
        {"context": "In France.", "question": "Capital?", "choices": ["Rome", "Paris"], "answer": 1}
    )
    async with commands(upstream := ScriptedUpstream("B")) as turnward:
        done = await turnward("eval", rows, "-n", 1, "--skip", "judge,accept", "--count-from", 0, "--json")
    assert (done.accuracies["one"], upstream.requests[0].prompt[:20]) == (1, "In France.\n\nCapital?")


async def test_the_advised_command_has_the_settings_that_were_measured_but_no_key():
    settings = {"temperature": 0.7, "api_key": "secret", "verifier": '{"api_key": "secret"}'}
    async with commands(ScriptedUpstream("4")) as turnward:
        done = await turnward("eval", sums(1), "-n", 1, *NO_JUDGE, **settings)
    assert "secret" not in done.out
    assert "--model m --set temperature=0.7 --set api_key=..." in done.out


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_small_budget_goes_on_whole_questions(has_begun):
    command = ("eval", sums(20), *NO_JUDGE, "--json", *SAVED)
    async with commands(ScriptedUpstream(Reply("4", delay=0.01))) as turnward:
        if has_begun:
            await turnward(*command, "-n", 1)
        done = await turnward(*command, "-n", 4, "--max-cost", 0.13, prices__output=10_000)
    assert (done.status, done.json["questions"] >= 3, done.json["usage"]["cost"] < 0.17) == (82, True, True)


async def test_a_saved_row_that_was_edited_badly_keeps_its_samples():
    command = ("eval", sums(1), "-n", 1, *NO_JUDGE, *SAVED)
    async with commands(upstream := ScriptedUpstream("So 4.")) as turnward:
        await turnward(*command)
        Path("out").write_text(Path("out").read_text().replace('"cut":false', '"cut":"no"'))
        done = await turnward(*command)
    assert (done.status, "saved row cannot be read" in done.err, len(upstream.requests)) == (1, True, 1)
    assert read_rows()[0]["samples"][0]["text"] == "So 4."
