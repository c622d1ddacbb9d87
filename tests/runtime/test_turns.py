import httpx
import pytest
import trio

import turnward
from tests.support import HANG, LOOP, ending, of, run, scripted, text_of
from turnward import CandidateEnded, Delta, Ended, Hit, Started
from turnward.testing import Reply, ScriptedUpstream

QUALITY = {"Mercury": 0.95, "Venus": 0.3, "Mars": 0.1}


async def test_a_plain_turn_streams_exact_text_with_no_gap_in_seq():
    async with scripted(Reply("  Hello,\n\tworld ", reasoning="hm")) as (rt, _):
        events = await run(rt)
    assert [type(events[0]), type(events[-1])] == [Started, Ended]
    assert [event.seq for event in events] == list(range(len(events)))
    assert text_of(events) == events[-1].text == "  Hello,\n\tworld "
    assert not events[-1].usage.estimated


@pytest.mark.parametrize("size", [1, 7, 500])
async def test_a_hit_closes_the_upstream_before_ended_and_no_text_follows_its_offset(size):
    async with scripted(Reply(forever="I should check the file again. " * 20, chunk=size)) as (rt, upstream):
        async with rt.turn("Why?", session="s") as turn:
            events = [(event, upstream.open) async for event in turn]
        [record] = await rt.hits()
    (hit, _), (ended, still_open) = events[-2:]
    assert (hit.rule, hit.offset, hit.cancelled, ended.outcome, still_open) == (
        "cycle",
        155,
        True,
        "guarded",
        0,
    )
    assert len(text_of([event for event, _ in events])) == len(ended.text) == 155
    assert ended.usage.generator.estimated
    assert ended.usage.output_tokens > 0
    assert (record.session, record.turn, record.unit, record.cancelled) == ("s", turn.name, hit.unit, True)


@pytest.mark.parametrize("guard", [{"on_hit": "report"}, {"cancel": False}])
async def test_report_gives_one_hit_a_stream_and_lets_the_turn_finish(guard):
    looping = "Round and round. " * 30
    async with scripted(Reply(looping, reasoning=looping)) as (rt, _):
        events = await run(rt, guard=guard)
    assert [(hit.stream, hit.cancelled) for hit in of(Hit, events)] == [
        ("reasoning", False),
        ("answer", False),
    ]
    assert (events[-1].outcome, events[-1].text, text_of(events)) == ("completed", looping, looping)


async def test_streams_are_watched_apart_and_the_guard_can_be_switched_off():
    async with scripted(Reply("Once again. " * 3, reasoning="Once again. " * 3), "Once again. " * 30) as (
        rt,
        _,
    ):
        assert not of(Hit, await run(rt))
        assert not of(Hit, await run(rt, guard=False))


async def test_alarm_off_still_cuts_and_records():
    async with scripted(LOOP, guard={"alarm": False}) as (rt, _):
        assert (await run(rt))[-1].outcome == "guarded"
        assert [hit.alarm for hit in await rt.hits()] == [False]


async def test_leaving_the_block_stops_the_turn_even_on_an_exception():
    with pytest.raises(KeyError):
        async with scripted(HANG) as (rt, upstream):
            try:
                async with rt.turn("Why?") as turn:
                    await upstream.until(lambda: upstream.open)
                    raise KeyError
            finally:
                seen = (upstream.open, turn.ended.outcome)
    assert seen == (0, "cancelled")


async def test_candidates_run_at_once_and_the_best_wins(autojump_clock):
    replies = [Reply(text, delay=1, chunk=9) for text in QUALITY]
    async with scripted(*replies, judge=QUALITY.get) as (rt, upstream):
        events = await run(rt, verify={"n": 3})
        assert trio.current_time() < 4
    verdict = events[-1].verdict
    usage = events[-1].usage
    assert (verdict.best, verdict.verified, verdict.grading) == ("Mercury", True, "full")
    assert verdict.score == pytest.approx(0.95)
    assert [text_of(events, candidate=i) for i in range(3)] == verdict.candidates
    assert all(delta.candidate is not None for delta in of(Delta, events))
    assert (usage.generator.calls, usage.verifier.calls) == (3, verdict.calls)
    assert usage.calls == len(upstream.requests)


async def test_a_candidate_that_loops_fails_or_is_empty_is_dropped_and_the_rest_go_on():
    async with scripted(LOOP, Reply(status=400), " ", "Mercury") as (rt, _):
        events = await run(rt, verify={"n": 4})
    verdict = events[-1].verdict
    assert (events[-1].outcome, verdict.best, verdict.ranking) == ("completed", "Mercury", [verdict.index])
    assert sorted(e.outcome for e in of(CandidateEnded, events)) == [
        "completed",
        "failed",
        "failed",
        "guarded",
    ]
    assert len(verdict.dropped) == verdict.scores.count(None) == 3


@pytest.mark.parametrize(("reply", "outcome"), [(LOOP, "guarded"), (Reply(status=400), "failed")])
async def test_with_no_survivor_the_turn_ends_as_its_candidates_did(reply, outcome):
    async with scripted(reply) as (rt, _):
        assert (await run(rt, verify=True))[-1].outcome == outcome
        with pytest.raises(turnward.TurnwardError):
            await rt.verify("Why?")


@pytest.mark.parametrize("verifier", [Reply("down", status=500), "I cannot say."])
async def test_when_grading_fails_a_survivor_stands_with_no_score_and_the_cause(autojump_clock, verifier):
    async with scripted(*QUALITY, verifier_replies=verifier) as (rt, _):
        verdict = await rt.verify("Why?")
    assert (verdict.grading, verdict.score, verdict.verified) == ("none", None, False)
    assert verdict.best in QUALITY
    assert verdict.failed_calls
    assert verdict.error.message in verdict.reason


async def test_a_cancel_during_grading_stops_every_judgement():
    async with (
        scripted(*QUALITY, verifier_replies=HANG) as (rt, upstream),
        rt.turn("Why?", verify=True) as turn,
    ):
        await upstream.until(lambda: len(upstream.requests) > 5)
        turn.cancel()
        asked = len(upstream.requests)
        assert (await turn.result()).outcome == "cancelled"
        assert (upstream.open, len(upstream.requests)) == (0, asked)


async def test_a_slow_owner_gets_merged_deltas_then_holds_the_upstream_then_is_stopped(autojump_clock):
    endless = Reply(forever="abcd", delay=0.001)
    async with (
        scripted(endless, limits={"unread_chars": 1_000}) as (rt, upstream),
        rt.turn("?", guard=False) as turn,
    ):
        await trio.sleep(30)
        assert (upstream.open, upstream.requests[0].chunks_sent < 300) == (1, True)
        await trio.sleep(40)
        events = [event async for event in turn]
    assert (len(events), events[-1].error.code, text_of(events)) == (3, "stalled", events[-1].text)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"verify": {"n": 99}}, r"`\$\.n`"), ({"guard": {"repaets": 2}}, "repaets"), ({"colour": 1}, "colour")],
)
async def test_a_bad_option_is_refused_by_name(options, named):
    async with scripted() as (rt, upstream):
        with pytest.raises(turnward.TurnwardError, match=named):
            await run(rt, **options)
    assert not upstream.requests


async def test_a_second_reader_is_refused_and_the_first_sees_the_end():
    async with scripted(HANG) as (rt, _), rt.turn("Why?") as turn, trio.open_nursery() as nursery:
        nursery.start_soon(turn.result)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(turnward.TurnwardError, match="Another task"):
            await turn.result()
        turn.cancel()


async def test_a_cancel_leaves_the_callers_transport_open():

    class ClusterTurns(ScriptedUpstream):
        closes = 0

        async def aclose(self):
            self.closes += 1

    async with turnward.open_runtime(transport=(upstream := ClusterTurns(HANG))) as rt:
        async with rt.turn("Why?") as turn:
            await upstream.until(lambda: upstream.open)
            turn.cancel()
        assert upstream.closes == 0


async def test_a_transport_is_asked_for_the_server_that_the_environment_names(monkeypatch):
    upstream = ScriptedUpstream()
    urls = []

    async def forward(request):
        urls.append(str(request.url))
        return await upstream.handle_async_request(request)

    async with upstream.serve() as base_url:
        monkeypatch.setenv("TURNWARD_BASE_URL", base_url)
        monkeypatch.setenv("TURNWARD_MODEL", "m")
        async with turnward.open_runtime(transport=httpx.MockTransport(forward)) as rt:
            await ending(rt, "Why?")
    assert urls == [f"{base_url}/chat/completions"]


async def test_a_crash_beside_an_expected_failure_is_reported(caplog):

    def both(request):
        raise ExceptionGroup("two tasks", [turnward.TurnwardError("timeout", "Slow."), ZeroDivisionError()])

    async with turnward.open_runtime(transport=ScriptedUpstream(both)) as rt:
        ended = await ending(rt, "Why?")
    assert "ZeroDivisionError" in f"{ended.error} {caplog.text}"
