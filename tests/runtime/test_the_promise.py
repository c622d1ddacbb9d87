"""When a turn stops, all work for it stops."""

import random

import pytest
import trio

from tests.support import LOOP, of, run, scripted
from turnward import Ended
from turnward.testing import Reply, grades


def tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    return 1 + sum(tasks(child) for nursery in task.child_nurseries for child in nursery.child_tasks)


@pytest.mark.parametrize("seed", range(200))
async def test_a_stop_at_any_moment_leaves_one_ended_and_nothing_else(autojump_clock, seed):
    rng, late, working = random.Random(seed), [], set()

    def victim_stopped():
        job = rt._turns.live.get(((None, "s"), "victim"))
        return job is None or job.turn.stopped

    def model(request):
        if request.body["model"] == "bystander":
            return (
                grades(request, lambda text: 0.9)
                if request.purpose == "verifier"
                else Reply("Calm.", delay=2)
            )
        if victim_stopped():
            late.append(request)
        if request.purpose == "verifier":
            reply = grades(request, lambda text: rng.choice([0.1, 0.1, 0.6]))
        elif "tools" in request.body and rng.random() < 0.7:
            menu = [("work", {"n": rng.randrange(99)}), ("verify_answer", {"question": "Inner?"})]
            reply = Reply(tool_calls=rng.choices(menu, [3, 1], k=rng.randint(1, 3)), chunk=30)
        else:
            return rng.choice([Reply(f"Answer {rng.random()}", delay=0.1)] * 6 + [LOOP, Reply(status=500)])
        reply.delay = rng.choice([0, 0.1])
        return reply

    async def work(n: int) -> int:
        if victim_stopped():
            late.append("tool")
        working.add(token := object())
        try:
            await trio.sleep(rng.choice([0, 0.1, 1]))
        finally:
            working.discard(token)
        return n

    async def bystander():
        others.append((await run(rt, model="bystander", verify=True))[-1])

    reason = rng.choice(["cancel", "leave", "replace", "deadline_ms", "max_calls", "max_tokens"])
    options = {
        "verify": rng.choice([None, {"generation": "raw"}, {"generation": "subagent"}]),
        "auto_verify": rng.random() < 0.3,
        "track": rng.choice([None, {"patience": 2}]),
        "guard": {"on_hit": rng.choice(["cancel", "retry"])},
        **rng.choice([{}, *[{"tools": [work], "builtin_tools": ["verify_answer"]}] * 3]),
    }
    if bound := {"deadline_ms": 3_000, "max_calls": 20, "max_tokens": 3_000}.get(reason):
        options[reason] = rng.randint(1, bound)
    others, events = [], []
    async with scripted(model, verifier_replies=model) as (rt, upstream):
        await trio.sleep(1)
        before = tasks()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bystander)
            async with rt.turn("Why?", turn="victim", session="s", **options) as turn:
                await trio.sleep(rng.choice([0, 0.1, 0.3, 1, 2]))
                for _ in range(rng.randrange(60)):
                    await trio.lowlevel.checkpoint()
                if reason == "cancel":
                    turn.cancel()
                elif reason == "replace":
                    await run(rt, model="bystander", session="s", replaces="victim")
                if reason != "leave":
                    events = [event async for event in turn]
                    assert len(of(Ended, events)) == 1
                    assert [event.seq for event in events] == list(range(len(events)))
            assert not working
            assert all(r.closed for r in upstream.requests if r.body["model"] != "bystander")
        await trio.sleep(600)
        assert (late, tasks(), upstream.open) == ([], before, 0)
    assert (others[0].text, others[0].verdict.grading) == ("Calm.", "full")
    assert getattr(turn.ended.error, "code", None) not in ("internal", "actor_crashed")
