import random
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support import seeds
from turnward.actors.kernel.actor import Child, Ref, Restarts, TooManyCrashes, supervise
from turnward.actors.kernel.bus import Bus
from turnward.actors.kernel.tasks import background
from turnward.actors.kernel.turn import CANCELLED, Turn
from turnward.protocol.codec import Ask
from turnward.protocol.errors import Stop, TurnwardError


class Do(Ask[int]):
    what: str
    seconds: float = 0


class Worker:
    def __init__(self, log):
        self.log = log
        self.handled = 0

    async def handle(self, message, turn):
        self.handled += 1
        self.log.append("began after the stop" if turn and turn.stopped else "began")
        try:
            await trio.sleep(message.seconds)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.001)
            self.log.append("unwound")
        if message.what == "crash":
            raise ZeroDivisionError
        if message.what == "refuse":
            raise TurnwardError("refused", "no")
        return self.handled


@asynccontextmanager
async def worker(capacity=4, jobs=64, **policy):
    ref = Ref("Worker", capacity)
    log = []
    restarts = []
    async with background() as nursery:
        await nursery.start(
            supervise, [Child(ref, Do, lambda: Worker(log), jobs)], restarts.append, Restarts(**policy)
        )
        yield ref, log, restarts


async def outcome(ref, message, into):
    try:
        into.append(await ref.ask(message, None))
    except TurnwardError as error:
        into.append(error.code)


async def test_a_crash_restarts_the_actor_and_fails_only_its_own_call(autojump_clock):
    results = []
    async with worker() as (ref, _, restarts):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(outcome, ref, Do("work", 5), results)
            nursery.start_soon(outcome, ref, Do("crash", 1), results)
        assert results == ["actor_crashed", 2]
        assert restarts == ["Worker"]
        assert await ref.ask(Do("work"), None) == 1


async def test_expected_failures_and_bad_messages_use_none_of_the_restart_budget(autojump_clock):
    results = []
    async with worker(max_crashes=1) as (ref, _, restarts):
        for message in [Do("refuse"), Do(5)] * 5:
            await outcome(ref, message, results)
    assert (set(results), restarts) == ({"refused", "bad_message"}, [])


async def test_too_many_crashes_escalate_and_strand_no_caller(autojump_clock):
    ref = Ref("Worker", 1)
    results = []

    async def doomed():
        with pytest.raises(TooManyCrashes):
            await supervise(
                [Child(ref, Do, lambda: Worker([]), 64)], lambda name: None, Restarts(max_crashes=2)
            )

    async with trio.open_nursery() as nursery:
        nursery.start_soon(doomed)
        for _ in range(5):
            nursery.start_soon(outcome, ref, Do("work", 1e6), results)
        for _ in range(3):
            await outcome(ref, Do("crash", 1), results)
    await outcome(ref, Do("work"), results)
    assert sorted(results) == ["actor_crashed"] * 3 + ["actor_stopped"] * 6


async def test_crashes_outside_the_window_are_forgotten(autojump_clock):
    async with worker(max_crashes=1, window=10) as (ref, _, restarts):
        for _ in range(3):
            await outcome(ref, Do("crash", 11), [])
    assert len(restarts) == 3


@pytest.mark.parametrize("seed", seeds(60))
async def test_no_job_starts_after_its_turn_stops_or_outlives_it(autojump_clock, seed):
    rng = random.Random(seed)
    turn = Turn()
    async with worker(capacity=2) as (ref, log, _), trio.open_nursery() as nursery:

        async def work():
            async with trio.open_nursery() as calls:
                for _ in range(8):
                    child = Turn(turn)
                    calls.start_soon(child.run, lambda child=child: ref.ask(Do("work", 1), child))

        async def stop():
            for _ in range(rng.randrange(20)):
                await trio.lowlevel.checkpoint()
            turn.stop(Stop("guarded"))
            turn.stop(CANCELLED)

        nursery.start_soon(stop)
        assert await turn.run(work) == Stop("guarded")
        at_the_end = list(log)
        await trio.sleep(10)
    assert log == at_the_end
    assert log.count("began") == log.count("unwound")


async def test_a_lagging_observer_is_told_so_and_delays_nobody():
    bus = Bus(int)
    with bus.subscribe(2) as slow, bus.subscribe(10) as quick:
        for number in range(4):
            bus.publish(number)
        await wait_all_tasks_blocked()
        assert [await anext(quick) for _ in range(4)] == [0, 1, 2, 3]
        assert [await anext(slow) for _ in range(2)] == [0, 1]
        with pytest.raises(TurnwardError, match="fell behind"):
            await anext(slow)


async def test_each_restart_waits_twice_as_long_up_to_the_most(autojump_clock):
    waits = []
    async with worker(backoff=1, max_backoff=4, window=100) as (ref, _, _):
        for _ in range(5):
            began = trio.current_time()
            await outcome(ref, Do("crash"), [])
            waits.append(round(trio.current_time() - began))
    assert waits == [0, 1, 2, 4, 4]


async def test_a_mailbox_bounds_the_jobs_that_run_at_once(autojump_clock):
    async with worker(jobs=2) as (ref, log, _), trio.open_nursery() as nursery:
        for _ in range(7):
            nursery.start_soon(outcome, ref, Do("work", 10), [])
        await trio.sleep(5)
        assert log == ["began"] * 2
    assert round(trio.current_time()) == 40


async def test_a_crash_in_a_turns_job_spends_no_restart_and_delays_nobody(autojump_clock):
    async with worker(max_crashes=1, backoff=60, max_backoff=60) as (ref, _, restarts):
        for _ in range(30):
            with pytest.raises(TurnwardError, match="crashed"):
                await ref.ask(Do("crash"), Turn())
        assert await ref.ask(Do("work"), Turn()) == 1
    assert (len(restarts), trio.current_time() < 1) == (30, True)
