"""What crosses a mailbox on the way to a verdict, and what is left of a turn afterwards."""

import gc

import pytest
import trio

import turnward
from tests.support import HANG, ending, scripted
from turnward.actors.turn.model_turn import ModelTurn
from turnward.testing import ScriptedUpstream, grades


async def test_a_deadline_keeps_the_judgements_that_the_selector_had_bought(autojump_clock):
    def verifier(request):
        return grades(request, float) if len(upstream.requests) <= 3 else HANG

    async with scripted(verifier_replies=verifier) as (rt, upstream):
        options = {"strategy": "round_robin", "criteria": ["Is it right?"], "deadline_ms": 1_000}
        verdict = await rt.select("Which?", ["0.2", "0.9", "0.5"], **options)
    assert (verdict.grading, verdict.error.code, verdict.calls) == ("partial", "deadline", 3)
    assert (verdict.best, verdict.candidates) == ("0.9", ["0.2", "0.9", "0.5"])


async def test_a_deadline_keeps_the_grades_of_those_that_were_judged_as_they_arrived(autojump_clock):
    def verifier(request):
        return HANG if request.candidates == ["0.3"] else grades(request, float)

    async with scripted("0.1", "0.6", "0.3", verifier_replies=verifier) as (rt, _):
        verdict = await rt.verify("Which?", 3, accept=0.9, deadline_ms=1_000)
    assert (verdict.best, verdict.score) == ("0.6", pytest.approx(0.6))


class Unprintable:
    def __bool__(self):
        return False

    def __repr__(self):
        return "caf\udce9"


async def test_one_candidates_unencodable_words_cost_only_that_candidate():
    def fail(request):
        raise turnward.TurnwardError("upstream_error", "caf\udce9")

    async with scripted(fail, "bad", "good") as (rt, _):
        verdict = await rt.verify("Which?", 3, checks=[lambda text: text == "good" or Unprintable()])
    assert (verdict.best, verdict.dropped[0].error.message) == ("good", "caf?")


async def test_a_routes_params_may_hold_what_only_json_can_say():
    async with scripted("Fine.", params={"seed": 2**64}) as (rt, upstream):
        assert (await ending(rt, "Why?")).text == "Fine."
    assert upstream.requests[0].body["seed"] == 2**64


async def test_an_idle_connection_keeps_no_turn_alive():
    async with (
        ScriptedUpstream().serve() as base_url,
        turnward.open_runtime(base_url=base_url, model="m") as rt,
    ):
        await ending(rt, "Why?", turn="ended long ago")
        await trio.testing.wait_all_tasks_blocked()
        gc.collect()
        held = [one for one in gc.get_objects() if type(one) is ModelTurn]
    assert "ended long ago" not in [turn.context.turn for turn in held]
