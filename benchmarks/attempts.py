"""Accuracy against cost for each way of settling attempts, by replaying recorded runs through the Selector.

    uv run --group benchmarks python -m benchmarks.attempts FILE [--orders 10] [--plot docs/attempts.svg]

A line of FILE is one run: `set`, `task`, `passed`, `seconds` and, if known, `cost` and `output_tokens`. A
replayed attempt takes its recorded time, on a virtual clock, and one that is stopped costs its share of that.
Where the file has no cost, time stands in for it. The total is given in units of one run of every task, and
leaves out checks and judgements. Each task is replayed in several random orders.

The check is perfect: it says what the benchmark's own tests said. The judge is simulated, since the file has
no grades: its reward is the sigmoid of +-0.7 for right or wrong, plus a lasting misreading with a deviation
of 1.
"""

import argparse
import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import trio
from trio.testing import MockClock

from turnward.protocol.actor_messages import Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.commands import Attempts
from turnward.protocol.settings import Settings
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.python.embedded import owned
from turnward.runtime.flows import Conclusion
from turnward.runtime.flows.drawing import Drawing
from turnward.runtime.flows.live import Caller
from turnward.runtime.flows.verification import Selection
from turnward.runtime.runs.attempts.order import AttemptsOrder
from turnward.testing import ScriptedUpstream

REPORTED = {"2.1": 88.0}
"""What LLM-as-a-Verifier reports for its verifier, on all five runs."""
CAVEATS = (
    "Recorded runs, replayed. The check is perfect and the judge is simulated. The cost has neither.\n"
    "Finishing first is no proof: the recorded times may include grading, and where giving up is quick the "
    "shortest run does worse than a random one."
)


class Way(NamedTuple):
    order: AttemptsOrder
    checks: bool = False
    clock: str = "seconds"


WAYS = {
    "one run": Way(AttemptsOrder(count=1)),
    "first to finish": Way(AttemptsOrder(count=5)),
    "first to finish, by output tokens": Way(AttemptsOrder(count=5), clock="output_tokens"),
    "--check": Way(AttemptsOrder(count=5), checks=True),
    "--check --jobs 5": Way(AttemptsOrder(count=5, jobs=5), checks=True),
    "--judge (simulated)": Way(AttemptsOrder(count=5, judge=True)),
    "--accept 0.6 (simulated)": Way(AttemptsOrder(count=5, judge=True, accept=0.6)),
}


def cost_of(run):
    return run.get("cost") or run["seconds"]


class Replay(Drawing):
    def __init__(self, verification, way, runs, rng):
        order = way.order
        case = verification.case("The task.", verification.rubric_for_runs(None), judged=order.judge)
        options = order.options(verification.settings.verify)
        super().__init__(Selection(verification, case, options, order.at_once(has_checks=way.checks)))
        self.way = way
        self.runs = runs
        self.rewards = [1 / (1 + math.exp(-rng.gauss(0.7 if run["passed"] else -0.7, 1))) for run in runs]
        self.spent = 0
        self.is_right = False

    async def run(self, turn):
        async with self.drawing():
            await self.draw(turn)
            verdict = await self._choose(turn)
        is_applied = self.way.order.is_content_with(verdict.score)
        self.is_right = is_applied and self.runs[verdict.index]["passed"]
        return Conclusion()

    def so_far(self, stop):
        raise AssertionError(stop)

    def _enter(self, parent, index):
        return parent.for_candidate(index, is_subagent=False)

    async def _see_through(self, parent, index):
        run = self.runs[index]
        clock = self.way.clock
        takes = run[clock] / fmean(one[clock] for one in self.runs)
        began = trio.current_time()
        await self._turns[index].run(partial(trio.sleep, takes))
        self.spent += cost_of(run) * (trio.current_time() - began) / takes
        passed = run["passed"] or not self.way.checks
        self._arrive(index, Entrant(body=ByRef(repr(self.rewards[index])), passed=passed))


async def replay(node, way, runs, rng):
    """Whether the winner is right, and what it cost."""
    replays = []

    def flow(verification):
        replays.append(Replay(verification, way, runs, rng))
        return replays[0]

    async with owned(node.turns, Attempts(turn="replay"), "replay", Caller(trusted=True, flow=flow)) as turn:
        assert (await turn.result()).outcome == "completed"
    return replays[0].is_right, replays[0].spent


async def measure(tasks, orders):
    """By way: the percentage of right winners, and the mean cost. Each run goes first equally often."""
    results = {}
    one_run = fmean(cost_of(run) for runs in tasks for run in runs)
    settings = Settings(base_url="http://judge.invalid/v1", model="judge", price_table=False)
    for name, way in WAYS.items():
        if not all(run.get(way.clock) for runs in tasks for run in runs):
            continue
        rng = Random(0)
        shuffled = [rng.sample(runs, len(runs)) for runs in tasks for _ in range(math.ceil(orders / 5))]
        turned = [runs[first:] + runs[:first] for runs in shuffled for first in range(len(runs))]
        async with open_node(settings, ScriptedUpstream(judge=float)) as node:
            rows = [await replay(node, way, runs, rng) for runs in turned]
        results[name] = (100 * fmean(right for right, _ in rows), fmean(cost for _, cost in rows) / one_run)
    return results


def plot(table, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(table), figsize=(12, 4.4), sharey=True, layout="constrained", squeeze=False
    )
    for axis, (name, results) in zip(axes[0], table.items(), strict=True):
        axis.set(xlabel="cost, in runs", title=f"Terminal-Bench {name}, five runs of each task")
        for way, (accuracy, cost) in results.items():
            axis.plot(cost, accuracy, "o", color=f"C{list(WAYS).index(way)}", markersize=8, label=way)
        if name in REPORTED:
            axis.plot(5, REPORTED[name], "kx", markersize=8, label="LLM-as-a-Verifier, as reported")
    axes[0][0].set_ylabel("the winner is right, %")
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside right center")
    figure.supxlabel(CAVEATS, fontsize="small")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--orders", type=int, default=10)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    sets = defaultdict(lambda: defaultdict(list))
    for line in filter(str.strip, args.file.read_text("utf-8-sig").splitlines()):
        run = json.loads(line)
        sets[run["set"]][run["task"]].append(run)
    table = {
        name: trio.run(measure, list(tasks.values()), args.orders, clock=MockClock(autojump_threshold=0))
        for name, tasks in sets.items()
    }
    for name, results in table.items():
        print(f"\nTerminal-Bench {name}, {len(sets[name])} tasks")
        for way, (accuracy, cost) in results.items():
            print(f"  {way:36}{accuracy:6.1f}%{cost:7.2f} runs")
    print(f"\n{CAVEATS}")
    if args.plot:
        plot(table, args.plot)
