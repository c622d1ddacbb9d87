import random

import pytest
import trio

import turnward
from tests.support import HANG, LOOP, gateway, of, run, served_before, socket, text_of
from turnward.testing import Reply, ScriptedUpstream

STORY = " ".join(random.Random(0).randbytes(3).hex() + str(n * n) for n in range(60))


@pytest.mark.parametrize("seed", range(5))
async def test_a_turn_resumed_again_and_again_has_no_gap_or_repeat(seed):
    rng = random.Random(seed)
    upstream = ScriptedUpstream(Reply(STORY, delay=0.001))
    events = []
    async with gateway(upstream) as door:
        while not events or events[-1]["type"] != "ended":
            async with socket(door.url) as ws:
                if events:
                    await ws.send("resume", session="s", after=events[-1]["seq"])
                else:
                    await ws.start(session="s", detach=True, guard=False)
                for _ in range(rng.randint(1, 9)):
                    events += await ws.until("started", "delta", "ended")
                    if events[-1]["type"] == "ended":
                        break
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert "".join(event["text"] for event in events[1:-1]) == STORY
    assert len(upstream.requests) == 1


async def test_a_turn_that_nobody_resumes_is_stopped_and_a_late_resume_is_told():
    upstream = ScriptedUpstream(HANG)
    async with gateway(upstream, limits={"detach_ms": 100}) as door:
        async with socket(door.url) as ws:
            await ws.start(detach=True)
            session = (await ws.until("delta"))[0]["session"]
        await upstream.until(lambda: not upstream.open)
        async with socket(door.url) as ws:
            await ws.send("resume", session=session, after=0)
            assert (await ws.last())["code"] == "cannot_resume"


async def test_a_resume_from_before_the_replay_buffer_or_after_the_end_says_so():
    upstream = ScriptedUpstream(Reply(STORY, delay=0.001))
    async with gateway(upstream, limits={"replay_bytes": 300}) as door, socket(door.url) as ws:
        await ws.start(session="s", detach=True, guard=False)
        last = (await ws.last())["seq"]
        for after, said in [(0, "limits.replay_bytes"), (last + 5, "Nothing follows")]:
            await ws.send("resume", session="s", after=after)
            assert said in (await ws.last())["message"]


async def test_a_resume_takes_the_turn_from_its_old_connection():
    async with gateway(ScriptedUpstream(HANG)) as door, socket(door.url) as old, socket(door.url) as new:
        await old.start(session="s", detach=True)
        await old.until("delta")
        await new.send("resume", session="s")
        assert (await old.last())["code"] == "superseded"
        await new.send("cancel", session="s")
        assert (await new.last())["outcome"] == "cancelled"


async def test_the_client_has_the_embedded_interface():
    async def add(a: int, b: int) -> int:
        return a + b

    replies = LOOP, Reply(tool_calls=[("add", {"a": 2, "b": 3})]), lambda r: r.body["messages"][-1]["content"]
    upstream = ScriptedUpstream(*replies, "bad", "good", HANG, judge=lambda text: 0.9 * (text == "good"))
    async with gateway(upstream, token="t0ken") as door, turnward.connect(door.url, token="t0ken") as client:
        assert of(turnward.Hit, await run(client))
        assert text_of(await run(client, tools=[add])) == "5"
        assert (await client.verify("Why?", n=2)).best == "good"
        assert (await client.select("Why?", ["good", "bad"])).index == 0
        async with client.turn("Why?") as turn:
            await upstream.until(lambda: upstream.open)
        assert turn.ended.outcome == "cancelled"
        with pytest.raises(turnward.TurnwardError, match="repeats"):
            await run(client, guard={"repeats": 0})
        with pytest.raises(turnward.TurnwardError, match="401"):
            async with turnward.connect(door.url):
                pass


async def test_the_client_resumes():
    async with gateway(ScriptedUpstream(Reply(STORY, delay=0.001))) as door:
        async with (
            turnward.connect(door.url) as client,
            client.turn("Why?", detach=True, guard=False) as turn,
        ):
            events = [await anext(turn) for _ in range(3)]
        async with (
            turnward.connect(door.url) as client,
            client.resume(turn.name, events[0].session, events[-1].seq) as turn,
        ):
            events += [event async for event in turn]
    assert text_of(events) == STORY


async def test_the_client_says_when_the_gateway_has_gone():
    async def serve(task_status):
        with trio.CancelScope() as scope:
            async with gateway(ScriptedUpstream(HANG)) as door:
                task_status.started((door.url, scope))
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        url, scope = await nursery.start(serve)
        with pytest.raises(turnward.TurnwardError, match="closed"):
            async with turnward.connect(url) as client, client.turn("Why?") as turn:
                scope.cancel()
                await turn.result()


async def test_after_a_refused_command_leaving_the_clients_block_still_stops_the_turn_and_its_tools():
    began = trio.Event()
    unwound = []

    async def wait() -> str:
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.2)
            unwound.append(True)

    upstream = ScriptedUpstream(Reply(tool_calls=[("wait", {})]))
    async with gateway(upstream) as door, turnward.connect(door.url) as client:
        async with client.turn("Why?", tools=[wait]) as turn:
            await began.wait()
            with pytest.raises(turnward.TurnwardError, match="online"):
                await turn.step("x")
        assert (turn.ended.outcome, unwound) == ("cancelled", [True])


async def test_a_cancel_of_a_detached_turn_arrives_though_the_client_leaves_at_once():
    async with served_before(upstream := ScriptedUpstream(HANG)) as (url, _):
        async with turnward.connect(url) as client, client.turn("Why?", detach=True) as turn:
            await upstream.until(lambda: upstream.open)
            turn.cancel()
        with trio.move_on_after(3):
            await upstream.until(lambda: not upstream.open)
        assert upstream.open == 0


async def test_a_client_can_resume_its_own_detached_turn():
    async with served_before(ScriptedUpstream(HANG)) as (url, _), turnward.connect(url) as client:
        async with client.turn("Why?", detach=True, deadline_ms=1_000) as turn:
            started = await anext(turn)
        async with client.resume(turn.name, started.session, after=started.seq) as resumed:
            ended = await resumed.result()
    assert (ended.outcome, ended.text) == ("timed_out", "Thinking")
