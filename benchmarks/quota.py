"""How far a tenant passes its quota of tokens: `python -m benchmarks.quota`.

Its turns start at once, on runtimes that share a home, against a scripted model that never ends its reply.
"""

import tempfile
from contextlib import AsyncExitStack

import trio

import turnward
from turnward.runtime.core.node import open_node
from turnward.runtime.settings import sources
from turnward.testing import Reply, ScriptedUpstream

TOKENS_A_SECOND = 100
CASES = [(1_000, 1, 1), (1_000, 1, 20), (1_000, 4, 20), (20_000, 1, 50), (20_000, 4, 50)]
"""The quota, the nodes and the turns."""


async def spent(quota: int, nodes: int, turns: int) -> int:
    model = ScriptedUpstream(Reply(forever="la, ", delay=1 / TOKENS_A_SECOND))

    async def one_turn(runtime: turnward.Runtime) -> None:
        async with runtime.turn("Sing.", tenant="visitor", guard=False) as turn:
            await turn.result()

    async with AsyncExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        url = await stack.enter_async_context(model.serve())
        settings = sources.load({"base_url": url, "model": "m", "home": home, "quota": {"tokens": quota}})
        opened = [await stack.enter_async_context(open_node(settings.settings)) for _ in range(nodes)]
        runtimes = [turnward.Runtime(node) for node in opened]
        async with trio.open_nursery() as nursery:
            for number in range(turns):
                nursery.start_soon(one_turn, runtimes[number % nodes])
        return (await runtimes[0].usage("visitor")).period.tokens


async def main() -> None:
    print("| Quota | Nodes | Turns | Spent | Spent / quota |\n|---|---|---|---|---|")
    for quota, nodes, turns in CASES:
        tokens = await spent(quota, nodes, turns)
        print(f"| {quota:,} | {nodes} | {turns} | {tokens:,} | {tokens / quota:.3f} |")


if __name__ == "__main__":
    trio.run(main)
