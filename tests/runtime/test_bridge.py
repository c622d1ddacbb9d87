import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnward
from tests.support import HANG, LOOK, LOOP, calls_look, last_conversation
from turnward.testing import Reply, ScriptedUpstream


def test_cancelling_an_asyncio_task_stops_the_upstream_at_any_moment():
    upstream = ScriptedUpstream(HANG)

    async def main():
        async with turnward.open_asyncio_runtime(transport=upstream) as rt:
            for number in range(50):
                task = asyncio.create_task(rt.verify("Why?"))
                await asyncio.sleep(number / 5_000)
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                assert upstream.open == 0

    asyncio.run(main())
    assert upstream.requests


def test_an_asyncio_tool_runs_on_its_own_loop_and_has_unwound_when_the_turn_ends():
    async def main():
        began = asyncio.Event()
        log = []

        async def wait() -> str:
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                log.append("unwound")

        async with turnward.open_asyncio_runtime(
            transport=ScriptedUpstream(Reply(tool_calls=[("wait", {})]))
        ) as rt:
            async with rt.turn("Why?", tools=[wait]) as turn:
                await began.wait()
            return turn.ended.outcome, list(log)

    assert asyncio.run(main()) == ("cancelled", ["unwound"])


def test_plain_threads_share_a_runtime_and_leaving_a_block_stops_its_turn():
    upstream = ScriptedUpstream(HANG, "Fine", judge=float)
    with turnward.open_sync_runtime(transport=upstream) as rt, ThreadPoolExecutor(4) as threads:
        with rt.turn("Why?") as turn:
            next(event for event in turn if isinstance(event, turnward.Delta))
        assert (turn.ended.outcome, upstream.open) == ("cancelled", 0)
        verdicts = threads.map(lambda n: rt.select(f"Which {n}?", ["0.1", "0.9"]), range(8))
        assert [verdict.index for verdict in verdicts] == [1] * 8
        with pytest.raises(turnward.TurnwardError, match="candidates"):
            rt.select("Which?", [])
    with pytest.raises(turnward.TurnwardError, match="colour"), turnward.open_sync_runtime(colour=1):
        pass


def test_a_sync_turn_can_answer_any_tool_that_it_accepts():
    upstream = ScriptedUpstream(calls_look(), "Done")
    with (
        turnward.open_sync_runtime(transport=upstream) as rt,
        rt.turn("Why?", tools=[LOOK], tool_timeout_ms=5_000) as turn,
    ):
        for event in turn:
            if isinstance(event, turnward.ToolCalled):
                turn.tool_result(event, "seen")
    assert (turn.ended.text, last_conversation(upstream)[-1]) == ("Done", "seen")


def test_the_three_runtimes_offer_the_same_calls():
    def calls(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert calls(turnward.Runtime) == calls(turnward.AsyncioRuntime) == calls(turnward.SyncRuntime)
    assert calls(turnward.TurnHandle) | {"name", "ended"} == calls(turnward.SyncTurn)
    with turnward.open_sync_runtime(transport=ScriptedUpstream(LOOP)) as rt, rt.observe() as notices:
        rt.configure(guard={"repeats": 7})
        with rt.turn("Why?") as turn:
            assert turn.result().hit.repeats == 7
        assert (next(n for n in notices if n.kind == "hit").turn, rt.acknowledge()) == (turn.name, 1)
