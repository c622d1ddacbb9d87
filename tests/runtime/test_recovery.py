import pytest

import turnward
from tests.support import LOOP, of, run, scripted, text_of
from turnward import Discard, Hit
from turnward.testing import Reply, ScriptedUpstream

RETRY = {"on_hit": "retry"}


async def test_a_guarded_turn_says_where_the_loop_began():
    async with scripted(LOOP) as (rt, _):
        ended = (await run(rt))[-1]
    assert ended.text[: ended.loop_start].count("check the file") == 1
    assert ended.text[: ended.loop_start].startswith("Let me think. ")


async def test_retry_drops_the_tail_and_samples_again_with_a_nudge():
    async with scripted(LOOP, " It is fine.") as (rt, upstream):
        events = await run(rt, guard=RETRY)
    ended = events[-1]
    [discard] = of(Discard, events)
    (first, second) = upstream.requests
    assert (ended.outcome, ended.text.count("check the file")) == ("completed", 1)
    assert text_of(events) == ended.text == second.body["messages"][1]["content"] + " It is fine."
    assert discard.keep == of(Hit, events)[0].start
    assert (first.finished, "repeat" in second.prompt) == (False, True)


@pytest.mark.parametrize("looping", [LOOP, Reply(reasoning="Hmm, wait. " * 99)])
async def test_retry_gives_up_at_the_second_hit(looping):
    async with scripted(looping) as (rt, upstream):
        events = await run(rt, guard=RETRY)
        assert len(await rt.hits()) == 2
    assert (events[-1].outcome, len(upstream.requests)) == ("guarded", 2)
    assert text_of(events) == events[-1].text


async def test_in_best_of_n_retry_replaces_the_lost_candidate():
    async with scripted(LOOP, "Venus", "Mercury") as (rt, _):
        events = await run(rt, verify={"n": 2}, guard=RETRY)
    verdict = events[-1].verdict
    assert (sorted(verdict.candidates), verdict.dropped) == (["Mercury", "Venus"], [])
    assert [text_of(events, candidate=i) for i in range(2)] == verdict.candidates


async def test_a_turn_chooses_its_profile_and_a_last_line_is_checked():
    rows = "\n".join(f"worker {i} is healthy" for i in range(12))
    async with scripted(rows) as (rt, _):
        assert (await run(rt))[-1].hit.offset == len(rows)
        assert (await run(rt, guard={"profile": "patient"}))[-1].outcome == "completed"
        assert (await run(rt, guard={"numbered_lines": 13}))[-1].outcome == "completed"


async def test_the_guard_still_watches_after_a_retry_whose_kept_text_would_hit(autojump_clock):
    tolerated = "Practise this line. " * 8 + "# From here on the default profile is in force. "
    upstream = ScriptedUpstream(
        Reply(tolerated, forever="Look at the file. ", delay=0.01), Reply("Let me check again. " * 100)
    )
    async with (
        turnward.open_runtime(transport=upstream, guard={"on_hit": "retry", "profile": "patient"}) as rt,
        rt.turn("Why?") as turn,
    ):
        async for event in turn:
            if isinstance(event, turnward.Delta) and "#" in event.text:
                rt.configure(guard={"profile": "default"})
    assert turn.ended.outcome == "guarded"
