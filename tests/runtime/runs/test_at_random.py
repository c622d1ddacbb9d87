"""Whatever a run's turns are doing when it stops, its limits hold and nothing of it goes on."""

import json
import random
from urllib.parse import urlsplit

import pytest
import trio

from tests.support import ASK, HANG, LOOP, PATHS, seeds, server_error
from turnward.actors.kernel.tasks import background
from turnward.actors.turn.budget import Amount
from turnward.protocol.runs import RunLimits
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.gateway.private import open_private_proxy
from turnward.runtime.runs.run import RunOrder
from turnward.runtime.runs.single import SingleRun
from turnward.runtime.settings import sources
from turnward.testing import Reply, ScriptedUpstream


async def post(url, body):
    """On a bare socket, since httpx leaves generators behind when it is cancelled."""
    parts = urlsplit(url)
    content = json.dumps(body)
    head = f"POST {parts.path} HTTP/1.1\r\nhost: {parts.netloc}\r\nconnection: close\r\n"
    with trio.socket.socket() as sock:
        await sock.connect((parts.hostname, parts.port))
        await sock.send(f"{head}content-length: {len(content)}\r\n\r\n{content}".encode())
        while await sock.recv(2**16):
            pass


@pytest.mark.parametrize("seed", seeds(20))
async def test_every_claim_is_settled_and_nothing_is_sent_past_a_limit(seed):
    rng = random.Random(seed)
    replies = [Reply("Fine, thanks.", delay=0.001), "Yes", LOOP, HANG, server_error("Down", 500)]
    upstream = ScriptedUpstream(lambda request: rng.choice(replies))
    most = rng.randint(1, 25)
    limits = rng.choice([RunLimits(requests=most), RunLimits(tokens=100 * most), RunLimits(cost=most / 10)])
    given = {"base_url": "http://scripted.invalid/v1", "api": "client", "home": "home"}
    given |= {"prices": {"input": 1_000, "output": 1_000}, "guard": {"on_hit": "retry"}}

    async def client(url):
        while True:
            api = rng.choice(list(PATHS))
            body = {"model": rng.choice(["m", "m", "m+verify"]), "stream": rng.random() < 0.5}
            body |= {"input": ASK} if api == "responses" else {"messages": ASK, "max_tokens": 999}
            with trio.move_on_after(rng.choice([0.01, 0.1])):
                await post(url + PATHS[api], body)

    async with open_node(sources.load(given).settings, upstream) as node:
        run = SingleRun(RunOrder("sleep", limits=limits), node.turns, node.admin)
        async with (
            run.on_record(),
            open_private_proxy(node, run, run.live.own_part) as destinations,
            background() as nursery,
        ):
            launch = destinations.launch(["/bin/sleep", "100"], None, {}, {})
            for _ in range(rng.randint(1, 6)):
                nursery.start_soon(client, launch.environment["ANTHROPIC_BASE_URL"])
            await run.carry_out(launch.command, launch.environment)
            sent = len(upstream.requests)
            assert (upstream.open, dict(node.turns.live)) == (0, {})
            await trio.sleep(0.05)
    record = run.record
    spent = Amount.of(record.usage)
    assert (record.outcome, len(upstream.requests)) == ("over_budget", sent)
    assert sent <= record.requests <= (limits.requests or record.requests)
    for measure in ("calls", "tokens", "cost"):
        assert run.live.budget.used[measure] == pytest.approx(spent[measure], abs=1e-9)
    assert (
        json.loads(await trio.Path(f"home/runs/{record.id}/record.json").read_text())["requests"]
        == spent.calls
    )
