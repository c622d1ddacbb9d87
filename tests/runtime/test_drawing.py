"""Votes, `accept`, checks and cascades."""

import json
import os
import random
import shlex
from pathlib import Path

import pytest
import trio

import turnward
from tests.support import HANG, asking, cli, ending, eventually, model_env, scripted, served_before, socket
from turnward.actors.selector.answers import final_answer
from turnward.testing import Reply, ScriptedUpstream


def by_text(text):
    return 0.95 if "good" in text else 0.2


def models_asked(upstream):
    return [request.body["model"] for request in upstream.requests if request.purpose == "generator"]


@pytest.mark.parametrize(
    ("answer", "texts"),
    [
        (
            "1800",
            [r"So \boxed{1{,}800}. Done", "The answer is $1,800.00. I hope so.", "x\n**1800**", "#### 1800"],
        ),
        (
            "paris",
            ['The Answer is "Paris".', "Final answer:\n\nPARIS", "Hm.\n'Paris'\n\n", "**Answer**: paris"],
        ),
        ('{"a":1,"b":[2]}', ['{"b": [2], "a": 1.0}', 'Here:\n```json\n{\n"a": 1,\n"b": [2]\n}\n```\nEnjoy.']),
        ("b", ["The answer is (B).", "答案是：Ｂ。"]),
        ("18", ["The answer is 10 + 8 = 18.", "x = 18"]),
        ("-0.5", ["the answer is −.50"]),
    ],
)
def test_equal_answers_are_found_equal(answer, texts):
    assert [final_answer(text).value for text in texts] == [answer] * len(texts)


def test_any_text_has_an_answer_or_none():
    rng = random.Random(0)
    pieces = ["\\boxed{", "}", "{", "[", "answer is", "```", "\n", "1e999", ".", "-", '"', "7"]
    for _ in range(3_000):
        answer = final_answer("".join(rng.choices(pieces, k=rng.randrange(12))), rng.choice([None, "7"]))
        assert answer is None or answer.value


async def test_a_vote_draws_only_until_its_leader_is_safe_and_asks_no_verifier():
    async with scripted("It is 4.\n4", "5", "The answer is 4.", "4", "4", "Never drawn") as (rt, upstream):
        verdict = await rt.verify("2 + 2?", 64, strategy="vote")
    assert (verdict.votes, verdict.drawn, verdict.stopped) == ({"4": 4, "5": 1}, 5, "agreed")
    assert (verdict.verified, final_answer(verdict.best).value) == (False, "4")
    assert [r.body["messages"] for r in upstream.requests] == [[{"role": "user", "content": "2 + 2?"}]] * 5


async def test_a_slow_sample_does_not_hold_up_a_vote(autojump_clock):
    async with scripted("4", HANG, "4", "4") as (rt, upstream):
        verdict = await rt.verify("2 + 2?", 8, strategy="vote")
        assert upstream.open == 0
    assert ([loss.error.code for loss in verdict.dropped], verdict.votes) == (["settled"], {"4": 3})


async def test_a_vote_stops_drawing_from_a_server_that_refuses():
    async with scripted(Reply(status=401)) as (rt, upstream):
        ended = await ending(rt, "Why?", verify={"n": 64, "strategy": "vote"})
    assert ended.outcome == "failed"
    assert len(upstream.requests) < 7


async def test_select_votes_by_a_marker_or_a_function_with_no_model():
    texts = ["A: 1\nbye", "A: 2\nbye", "so A: 2.0"]
    async with turnward.open_runtime() as rt:
        assert (await rt.select("?", texts, strategy="vote", answer_after="A:")).index == 1
        worded = ["3 million", "She has 3 eggs.", "3", "Not 3"]
        assert (await rt.select("?", worded, strategy="vote")).votes == {"3": 2, "3 million": 1, "not 3": 1}
        assert (await rt.select("?", texts, strategy="vote", answer_after=len)).votes == {"8": 2, "9": 1}


async def test_accept_stops_at_a_good_first_candidate():
    async with scripted("good", judge=by_text) as (rt, _):
        verdict = await rt.verify("Why?", 8, accept=0.9)
    assert (verdict.drawn, verdict.stopped, verdict.verified) == (1, "accepted", True)


async def test_accept_widens_and_cancels_the_rest():
    async with scripted("poor", HANG, "good", judge=by_text) as (rt, upstream):
        verdict = await rt.verify("Why?", 8, accept=0.9)
        assert upstream.open == 0
    assert (verdict.best, verdict.drawn, len(verdict.dropped)) == ("good", 3, 1)


async def test_a_cascade_goes_from_cheap_to_strong_and_shows_the_review():
    async with scripted("poor", "good", judge=by_text, routes={"cheap": {}, "strong": {}}) as (rt, upstream):
        verdict = await rt.verify("Why?", accept=0.9, refine=True, models=["cheap", "strong"])
    assert verdict.models == models_asked(upstream) == ["cheap", "strong"]
    second = next(request for request in upstream.requests if request.body["model"] == "strong")
    assert "It scored 0.2" in second.body["messages"][-1]["content"]


async def test_one_that_fails_a_check_cannot_win_and_is_not_judged():
    async with scripted("good", "poor", "good too", judge=by_text) as (rt, _):
        verdict = await rt.verify("Why?", checks=[lambda text: text == "poor"])
        assert (verdict.best, verdict.verified, verdict.usage.verifier.calls) == ("poor", True, 0)
        verdict = await rt.verify("Why?", checks=[lambda text: 1 / 0])
    assert (verdict.verified, verdict.passed, verdict.error.code) == (False, [False] * 3, "checks_failed")
    assert "ZeroDivisionError" in verdict.reason


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_stop_kills_a_check_and_its_children(tmp_path, how):
    note = trio.Path(tmp_path, "pid")
    await note.touch()
    checks = {"slow": f"sleep 60 & echo $! > {shlex.quote(str(note))}; wait"}
    timeout = 1_000 if how == "timeout" else 60_000
    async with (
        scripted("x", checks=checks, check_timeout_ms=timeout) as (rt, _),
        rt.turn("Why?", verify={"n": 1, "checks": ["slow"]}) as turn,
    ):
        child = int(await eventually(note.read_text))
        if how == "timeout":
            assert "took over" in (await turn.result()).verdict.reason

    async def gone():
        listed = await trio.run_process(
            ["ps", "-o", "stat=", "-p", str(child)], capture_stdout=True, check=False
        )
        return listed.stdout.strip()[:1] in (b"", b"Z")

    assert await eventually(gone)


async def test_a_network_client_can_only_name_the_operators_checks(tmp_path):
    upstream = ScriptedUpstream("3", "4", "5")
    async with served_before(upstream, "--set", "checks.four=grep -q 4") as (url, _), socket(url) as client:
        await client.start(verify={"checks": [f"touch {tmp_path}/ran"]})
        assert (await client.last())["code"] == "bad_setting"
        await client.start(verify={"checks": ["four"]})
        assert (await client.last())["text"] == "4"
    assert not os.path.exists(tmp_path / "ran")


async def test_a_proxied_vote_and_its_dry_run():
    async with asking(ScriptedUpstream("4")) as ask:
        reply = (await ask("messages", turnward={"verify": {"n": 9, "strategy": "vote"}})).json()
    assert reply["turnward"]["verdict"]["votes"] == {"4": 3}
    async with scripted() as (rt, upstream):
        verdict = await rt.verify("Why?", 9, strategy="vote", checks=[pytest.fail], dry_run=True)
    assert (verdict.dry_run, verdict.usage.calls, upstream.requests) == (True, 9, [])


async def test_a_batch_goes_on_where_it_was_killed(tmp_path):
    rows = '{"id":1,"prompt":"a"}\n{"id":2}\n{"id":3,"prompt":"c"}\n'
    output = tmp_path / "out.jsonl"
    args = ("ask", "--jsonl", "-n", "1", "--check", "true", "--output", output)
    upstream = ScriptedUpstream("ok")
    async with upstream.serve() as url:
        assert (await cli(*args, stdin=rows, **model_env(url)))[0] == 1
        output.write_bytes(output.read_bytes()[:-20])
        assert "--resume" in (await cli(*args, stdin=rows, **model_env(url)))[2]
        await cli(*args, "--resume", stdin=rows, **model_env(url))
    saved = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["id"], row.get("text")) for row in saved] == [(1, "ok"), (2, None), (3, "ok")]
    assert len(upstream.requests) == 3


async def test_eval_compares_the_methods_on_shared_samples_and_resumes(tmp_path):
    (tmp_path / "q.csv").write_bytes(
        b'\xef\xbb\xbfQuestion;Answer\r\n\r\n"Two; and two?";4\r\nNo answer;\r\n'
    )
    args = ("eval", tmp_path / "q.csv", "-n", "4", "--output", tmp_path / "out", "--resume")
    upstream = ScriptedUpstream("So 4.", judge=lambda text: 0.9)
    async with upstream.serve() as url:
        status, out, err = await cli(*args, "--plot", tmp_path / "p.svg", **model_env(url))
        again = json.loads((await cli(*args, "--json", **model_env(url)))[1])
    assert (status, len(models_asked(upstream))) == (1, 4)
    assert "within noise" in out
    assert "line 4" in err
    assert "<svg" in (tmp_path / "p.svg").read_text()
    assert [(row["accuracy"], row["samples"]) for row in again["methods"]] == [
        (1, n) for n in (1, 3, 1, 4, 4)
    ]


async def test_eval_takes_no_part_of_an_expression_for_the_answer():
    marks = {r"So \boxed{\frac{1}{2}}": 0, "1/2": 0, "3^2": 0, "So she has 2 apples": 1}
    for reply, accuracy in marks.items():
        Path("q.csv").write_text("question,answer\nWhat is 4 / 2?,2\n")
        async with ScriptedUpstream(reply).serve() as url:
            _, out, _ = await cli("eval", "q.csv", "-n", "1", "--json", **model_env(url))
        assert json.loads(out)["methods"][0]["accuracy"] == accuracy, reply
