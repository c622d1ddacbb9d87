"""When a turn stops, all work for it stops."""

import math
import random
import threading

import pytest
import trio

from tests import rig
from tests.support import HANG, LOOP, of, run, scripted, seeds
from turnward import Ended, Started, TurnwardError
from turnward.actors.turn.sink import Outlet
from turnward.protocol.commands import Start
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import Grant, SessionKey
from turnward.runtime.agent.flow import AgentFlow
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.python.embedded import owned
from turnward.runtime.flows import live
from turnward.runtime.flows.live import Caller
from turnward.runtime.state import StoreError
from turnward.runtime.state.history import Histories
from turnward.runtime.state.vault import MemoryVault
from turnward.testing import Reply, ScriptedUpstream, grades


def tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    return 1 + sum(tasks(child) for nursery in task.child_nurseries for child in nursery.child_tasks)


@pytest.mark.parametrize("seed", seeds(200))
async def test_a_stop_at_any_moment_leaves_one_ended_and_nothing_else(autojump_clock, seed):
    rng = random.Random(seed)
    late = []
    working = set()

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
    others = []
    events = []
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


def break_the_ending(monkeypatch, rng):
    """One of the steps after the victim's work raises."""
    owner, name, is_victims = rng.choice(
        [
            (AgentFlow, "so_far", lambda flow, stop: flow._command.turn == "victim"),
            (Histories, "append", lambda histories, session, *rest: session.tenant == "victim"),
            (live, "messages_of", lambda entries: any(entry.text == "Mine?" for entry in entries)),
            (Outlet, "put", lambda outlet, event: outlet._turn == "victim" and isinstance(event, Started)),
        ]
    )
    sound = getattr(owner, name)
    fault = rng.choice(
        [ZeroDivisionError(), RecursionError(), TurnwardError("unsupported", "It cannot be said.")]
    )

    def broken(*arguments):
        if is_victims(*arguments):
            raise fault
        return sound(*arguments)

    monkeypatch.setattr(owner, name, broken)


def break_the_store(monkeypatch, rng):
    """For a while the victim's writes are slow, fail, or succeed and then report failure."""
    swap = MemoryVault.swap
    mended_at = trio.current_time() + 60

    async def unreliable(vault, key, *rest):
        if not key.startswith("victim") or trio.current_time() > mended_at:
            return await swap(vault, key, *rest)
        await trio.sleep(rng.choice([0, 0, 0.2, 5]))
        swapped = rng.random() < 0.8 and await swap(vault, key, *rest)
        if not swapped or rng.random() < 0.3:
            raise StoreError("The disk is failing.")
        return True

    monkeypatch.setattr(MemoryVault, "swap", unreliable)


@pytest.mark.parametrize("seed", seeds(150))
async def test_faults_in_an_ending_or_the_store_leave_one_ended_and_hurt_no_other_tenant(
    autojump_clock, monkeypatch, seed
):
    rng = random.Random(seed)
    endings = {"victim": [], "innocent": []}

    def model(request):
        if request.prompt != "Mine?":
            return Reply("Calm.", delay=0.3)
        return rng.choice(
            [Reply("An answer.", delay=0.2)] * 3
            + [LOOP, HANG, Reply(status=500), Reply(raw=[b"data: {\n\n"])]
        )

    async def converse(tenant, message, stop_after):
        command = Start(turn=tenant, session="s", message=message)
        caller = Caller(grant=Grant(tenant=tenant, issued=1, expires=math.inf))
        for _ in range(4):
            async with owned(node.turns, command, "s", caller) as turn:
                events = []
                stopped_at = math.inf
                with trio.move_on_after(stop_after()):
                    events += [await anext(turn)]
                    while not turn.ended:
                        events += [await anext(turn)]
                if not turn.ended:
                    stopped_at = trio.current_time()
                    turn.cancel()
                    events += [event async for event in turn]
            assert trio.current_time() < stopped_at + 1
            assert [event.seq for event in events] == list(range(len(events)))
            assert of(Ended, events) == events[-1:]
            endings[tenant].append(turn.ended)

    for fault in rng.choice([[break_the_ending], [break_the_store], [break_the_ending, break_the_store]]):
        fault(monkeypatch, rng)
    settings = Settings(base_url="http://scripted.invalid/v1", model="m")
    async with open_node(settings, upstream := ScriptedUpstream(model)) as node:
        await trio.sleep(1)
        before = tasks()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(converse, "victim", "Mine?", lambda: rng.choice([0, 0.1, 0.5, 1, 20]))
            nursery.start_soon(converse, "innocent", "And mine?", lambda: math.inf)
        await trio.sleep(120)
        assert (tasks(), upstream.open, node.admin.problems()) == (before, 0, [])
        assert len(await node.sessions.messages(SessionKey("innocent", "s"))) == 8
        for tenant, ended in endings.items():
            account = (await node.admin.tenants.usage(tenant))[tenant]
            spent = sum(one.usage.input_tokens + one.usage.output_tokens for one in ended)
            assert (account.total.tokens, account.running) == (spent, 0)
    assert [(ended.outcome, ended.warnings) for ended in endings["innocent"]] == [("completed", [])] * 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_worker_that_dies_or_freezes_at_any_moment_hurts_no_tenant_of_another(serve, model, seed):
    rng = random.Random(seed)
    streaming = set()

    def answers(sock, request):
        streaming.add(sock)
        try:
            return rig.answers(sock, request)
        finally:
            streaming.discard(sock)

    gateway = serve(model(answers), workers=2, history=rng.choice(["memory", "stored"]))
    victim = gateway.on_worker(0, gateway.ws, gateway.mint("victim"))
    innocent = gateway.on_worker(1, gateway.ws, token := gateway.mint("innocent"))
    http = gateway.on_worker(1, gateway.http, token)
    for name in "abc":
        rig.send(victim, "start", name, message="slow 2000", session=name, detach=rng.random() < 0.5)
    rig.soon(lambda: len(streaming) == 3)
    fault = threading.Timer(
        rng.uniform(0, 1), gateway.workers[0].kill if seed % 2 else gateway.workers[0].suspend
    )
    fault.start()
    outcomes = []
    while gateway.workers[0].is_running() or len(outcomes) < 10:
        outcomes.append(rig.turn(innocent, message=f"slow {rng.randrange(6)}", session="s")["outcome"])
    assert set(outcomes) == {"completed"}
    assert len(http.get("/api/sessions/s/messages").json()["messages"]) == 2 * len(outcomes)
    assert http.get("/api/usage").json()["tenants"]["innocent"]["total"]["tokens"] == 15 * len(outcomes)
    rig.soon(lambda: not streaming and len(gateway.ps.children()) == 2)
    rig.soon(lambda: rig.health(http)["status"] == "ok")
