"""Accuracy against calls for each strategy, on simulated judges.

    uv run --group benchmarks python -m benchmarks.strategies [--pools 3000] [--plot docs/strategies.svg]

A judge's reward is the sigmoid of a sum: +-0.7 for right or wrong, a lasting misreading of each
candidate, an effect of each criterion and each opponent on it, slot bias, and noise in each call.
The baseline is llm-verifier's default tournament (2 pivots, 4 repeats), simulated on the same judges
without its faults, counting a repeated pair once.
"""

import argparse
import math
from functools import partial
from itertools import combinations
from random import Random
from statistics import fmean, mode
from types import SimpleNamespace

from turnward.actors.selector.decisions import decide, votes
from turnward.actors.selector.strategies import STRATEGIES, Tally
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.answers import FinalAnswer
from turnward.protocol.codec import ByRef
from turnward.protocol.settings import VerifySettings

CRITERIA = 3
JUDGES = {"steady": 0.5, "noisy": 1.4}


class Judge:
    def __init__(self, seed, size, noise):
        rng = Random(seed)
        self.rng = rng
        self.right = [True, False] + [rng.random() < 0.5 for _ in range(size - 2)]
        rng.shuffle(self.right)
        misreading = rng.uniform(0.5, 0.9)
        criterion = rng.uniform(0.2, 0.5)
        opponent = rng.uniform(0.2, 0.5)
        self.noise = noise
        self.bias = rng.uniform(0, 0.5)
        self.lasting = [(0.7 if right else -0.7) + rng.gauss(0, misreading) for right in self.right]
        self.on = [[rng.gauss(0, criterion) for _ in range(CRITERIA)] for _ in range(size)]
        self.against = [[rng.gauss(0, opponent) for _ in range(size)] for _ in range(size)]

    def rewards(self, slots, criterion):
        rewards = []
        for slot, me in enumerate(slots):
            total = self.lasting[me] + (fmean(self.on[me]) if criterion is None else self.on[me][criterion])
            total += (
                self.against[me][slots[slot - 1]] + self.bias * (slot == 0) + self.rng.gauss(0, self.noise)
            )
            rewards.append(1 / (1 + math.exp(-total)))
        return rewards


def ours(judge, name, seed):
    tally = Tally(len(judge.right), CRITERIA)
    strategy = STRATEGIES[name](tally, Random(seed), None, None)
    for matches in strategy.rounds():
        for match in matches:
            rewards = judge.rewards(match.slots, match.criterion)
            if strategy.mode == "duel":
                rewards = [round(19 * reward) / 19 for reward in rewards]
            elif strategy.mode == "pick":
                rewards = [reward if reward == max(rewards) else None for reward in rewards]
            tally.add(match, rewards, [""] * len(rewards))
    return strategy.ranking()[0], len(tally.results)


def baseline(judge, seed):
    size = len(judge.right)
    gaps = {}
    wins = {}

    def play(pairs):
        for a, b in pairs:
            if (a, b) not in gaps:
                forward = [judge.rewards((a, b), k) for k in range(CRITERIA) for _ in range(2)]
                backward = [judge.rewards((b, a), k)[::-1] for k in range(CRITERIA) for _ in range(2)]
                gaps[a, b] = fmean(first - second for first, second in forward + backward)
            preference = 1 / (1 + math.exp(-gaps[a, b]))
            wins.setdefault(a, []).append(preference)
            wins.setdefault(b, []).append(1 - preference)
        return sorted(wins, key=lambda i: -fmean(wins[i]))

    order = Random(seed).sample(range(size), size)
    ranking = play(zip(order, order[1:] + order[:1], strict=True))
    pivots = sorted(ranking[:2])
    rest = ranking[2:]
    winner = play([(other, pivot) for other in rest for pivot in pivots] + list(combinations(pivots, 2)))[0]
    return winner, len(gaps) * 4 * CRITERIA


def measure(size, noise, pools, first_seed):
    """By name: the percentage of pools in which a right candidate won, and the mean number of calls."""
    results = {name: [] for name in [*STRATEGIES, "llm-verifier"]}
    for seed in range(first_seed, first_seed + pools):
        judge = Judge(f"judge {seed}", size, noise)
        for name, rows in results.items():
            winner, calls = ours(judge, name, seed) if name in STRATEGIES else baseline(judge, seed)
            rows.append((100 * judge.right[winner], calls))
    return {name: tuple(map(fmean, zip(*rows, strict=True))) for name, rows in results.items()}


def question(seed, count):
    """Each sample's answer, where "0" is right, and its score from a steady judge that sees it alone."""
    rng = Random(f"question {seed}")
    ease = rng.betavariate(0.7, 0.3)
    answers = rng.choices("0123456", [ease, *((1 - ease) / (2.45 * rank) for rank in range(1, 7))], k=count)
    misreading = [(0.7 if answer == "0" else -0.7) + rng.gauss(0, 0.7) for answer in answers]
    scores = [fmean(1 / (1 + math.exp(-x - rng.gauss(0, 0.5))) for _ in range(CRITERIA)) for x in misreading]
    return answers, scores


def drawn(answers, scores, options):
    entrants = []
    while not (decision := decide(entrants, options)).stopped:
        for i in range(len(entrants), len(entrants) + decision.draw):
            grade = SimpleNamespace(score=scores[i], over_budget=False, error=None) if options.bar else None
            entrants.append(Entrant(body=ByRef(answers[i]), answer=FinalAnswer.of(answers[i]), grade=grade))
    best = (
        max(entrants, key=lambda entrant: entrant.score).text if options.bar else next(iter(votes(entrants)))
    )
    return best, len(entrants) * (1 + CRITERIA * bool(options.bar))


def measure_drawing(questions, first_seed, n=16):
    """The same figures, where the calls are samples as well as judgements."""
    ways = {
        "one sample": lambda answers, scores: (answers[0], 1),
        "vote": partial(drawn, options=VerifySettings(n=n, strategy="vote")),
        f"majority of {n}": lambda answers, scores: (mode(answers), n),
        "accept 0.7": partial(drawn, options=VerifySettings(n=n, accept=0.7)),
        f"judge all {n}": lambda answers, scores: (answers[scores.index(max(scores))], n * (1 + CRITERIA)),
    }
    asked = [question(seed, n) for seed in range(first_seed, first_seed + questions)]
    played = {name: [way(*samples) for samples in asked] for name, way in ways.items()}
    return {
        name: (100 * fmean(answer == "0" for answer, _ in rows), fmean(calls for _, calls in rows))
        for name, rows in played.items()
    }


def plot(table, drawing, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 3, figsize=(14, 3.8), sharey=True, layout="constrained")
    for (size, judge), results in table.items():
        axis = axes[(5, 8).index(size)]
        axis.set(xscale="log", xlabel="calls", title=f"{size} candidates (filled: steady judge; open: noisy)")
        for colour, (name, (accuracy, calls)) in enumerate(results.items()):
            style = {"label": name} if judge == "steady" else {"fillstyle": "none"}
            axis.plot(calls, accuracy, "o", color=f"C{colour}", markersize=8, **style)
    axes[2].set(xscale="log", xlabel="calls, samples included", title="Drawing up to 16 samples")
    for name, (accuracy, calls) in drawing.items():
        axes[2].plot(calls, accuracy, "s", markersize=8, label=name)
    axes[2].legend(loc="lower right")
    axes[0].set_ylabel("a right candidate wins, %")
    axes[1].legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pools", type=int, default=3_000)
    parser.add_argument("--seed", type=int, default=1_000_000)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    table = {(n, j): measure(n, noise, args.pools, args.seed) for n in (5, 8) for j, noise in JUDGES.items()}
    for (size, judge), results in table.items():
        best, most = results["llm-verifier"]
        print(f"\n{size} candidates, {judge} judge")
        for name, (accuracy, calls) in results.items():
            cost = f"{calls:7.1f} calls ({most / calls:.2f} x fewer)"
            print(f"  {name:13}{accuracy:6.1f}% ({accuracy - best:+.1f}){cost}")
    drawing = measure_drawing(args.pools, args.seed)
    print("\nDrawing, steady judge")
    for name, (accuracy, calls) in drawing.items():
        print(f"  {name:16}{accuracy:6.1f}%{calls:7.1f} calls")
    if args.plot:
        plot(table, drawing, args.plot)
