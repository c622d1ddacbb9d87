"""Abstentions, a caller's own finder, and Math-Verify."""

import importlib.util

import psutil
import pytest
import trio

import turnward
from tests.support import eventually, scripted
from turnward.runtime.flows import math_processes

TOO_HARD = r"\boxed{9^{9^{9^{9}}} + x}"


async def vote(texts, **options):
    async with scripted(check_timeout_ms=options.pop("check_timeout_ms", 60_000)) as (rt, _):
        return await rt.select("Which?", texts, strategy="vote", **options)


def math_children():
    children = psutil.Process().children(recursive=True)
    return [
        child
        for child in children
        if child.status() != "zombie" and "math_child" in " ".join(child.cmdline())
    ]


async def test_the_verdict_says_how_many_abstained():
    verdict = await vote(["Well.\nLet me know if that helps!", "Answer: 4", "I don't know.", "It is 4."])
    assert (verdict.index, verdict.votes, verdict.abstained) == (1, {"4": 2}, 2)
    assert "2 more abstained" in verdict.reason
    verdict = await vote(["Answer: Rome", "Answer: Rome."], answer="number")
    assert (verdict.error.code, verdict.abstained, verdict.votes) == ("no_answer", 2, None)


async def test_sign_offs_do_not_end_a_drawing_as_agreed():
    replies = [f"It comes to {n}.\n\nLet me know if you need anything else!" for n in (41, 40, 43, 40, 44)]
    async with scripted(*replies) as (rt, _):
        verdict = await rt.verify("How many?", 5, strategy="vote")
    assert (verdict.answer, verdict.drawn, verdict.stopped) == ("40", 5, "all_drawn")


async def test_a_function_that_finds_the_answer_has_a_timeout(autojump_clock):
    async def last_word(text):
        await trio.sleep(3_600 if "slow" in text else 0)
        return text.split()[-1]

    verdict = await vote(["slow 1", "a 2.0", "b 2"], answer_after=last_word, check_timeout_ms=500)
    assert (verdict.votes, verdict.abstained) == ({"2": 2}, 1)
    assert "`answer_after` took over 500 ms" in verdict.reason


async def test_what_a_function_finds_is_the_whole_answer():
    texts = ["yes, no", "yes, yes", "So the answer is 4. Or 5", "So the answer is 4. Or 6"]
    assert len((await vote(texts, answer_after=str.strip)).votes) == len(texts)


async def test_math_is_refused_without_its_extra_before_anything_is_bought(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    async with scripted("4") as (rt, upstream):
        with pytest.raises(turnward.OperatorError, match="extra `math`"):
            await rt.verify("Why?", strategy="vote", answer="math")
    assert upstream.requests == []


@pytest.mark.slow
async def test_math_verify_joins_equal_mathematics_and_nothing_else():
    same = [
        r"\boxed{\frac{\sqrt{2}}{2}}",
        r"The answer is $\frac{1}{\sqrt2}$.",
        r"Hm. So we get $2^{-1/2}$ here.",
    ]
    others = [
        "Answer: 5 km",
        "Answer: 5 miles",
        "The answer is not 5.",
        "0.0000001",
        "0.0000002",
        "Answer: Rome",
    ]
    verdict = await vote([*same, *others], answer="math")
    assert list(verdict.votes.values()) == [3, *[1] * len(others)]
    assert math_children() == []


@pytest.mark.slow
async def test_math_verify_is_killed_at_its_timeout_and_the_vote_goes_on(monkeypatch):
    monkeypatch.setattr(math_processes, "MOST_SECONDS", 2)
    verdict = await vote([TOO_HARD, r"\boxed{2}", "Answer: 2"], answer="math")
    assert (verdict.index, verdict.votes["2"]) == (1, 2)
    assert "Math-Verify could not" in verdict.reason


@pytest.mark.slow
async def test_a_stop_kills_math_verify_before_the_turn_ends(monkeypatch):
    monkeypatch.setattr(math_processes, "MOST_SECONDS", 600)

    async def is_at_work():
        return any(child.cpu_times().user > 3 for child in math_children())

    async with scripted(TOO_HARD, r"\boxed{2}") as (rt, _):
        async with rt.turn("Why?", verify={"n": 2, "strategy": "vote", "answer": "math"}):
            await eventually(is_at_work)
        assert math_children() == []
