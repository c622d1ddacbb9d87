"""Accuracy with its uncertainty, as a table and as a plot."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from msgspec import Struct

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.evaluation.trial import BEST_POSSIBLE, Played

Z = 1.96
SIGNIFICANT = 0.05


class MethodSummary(Struct):
    """How one way of choosing did over all the questions. Spending is the mean for one question."""

    method: str
    accuracy: float
    low: float
    high: float
    """Wilson's 95% interval."""
    samples: float
    tokens: float
    cost: float | None
    seconds: float
    p_value: float
    """Of its difference from one sample, by McNemar's exact test."""


def summarise(trials: Sequence[Mapping[str, Played]]) -> list[MethodSummary]:
    return [_summary(method, trials) for method in trials[0]]


def _summary(method: str, trials: Sequence[Mapping[str, Played]]) -> MethodSummary:
    played = [trial[method] for trial in trials]
    count = len(trials)
    accuracy = len([one for one in played if one.right]) / count
    centre = (accuracy + Z**2 / (2 * count)) / (1 + Z**2 / count)
    spread = Z * math.sqrt(accuracy * (1 - accuracy) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    changes = [trial[method].right for trial in trials if trial[method].right != trial["one"].right]
    gained = changes.count(True)
    lost = changes.count(False)
    tail = sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1)) / 2 ** (gained + lost)
    costs = [one.bill.cost for one in played if one.bill.cost is not None]
    return MethodSummary(
        method,
        accuracy,
        max(0, centre - spread),
        min(1, centre + spread),
        samples=fmean(one.samples for one in played),
        tokens=fmean(one.bill.tokens for one in played),
        cost=sum(costs) / count if costs else None,
        seconds=fmean(one.bill.seconds for one in played),
        p_value=min(1, 2 * tail),
    )


def table(summaries: list[MethodSummary]) -> str:
    lines = [
        f"{'':14}{'accuracy':>9}{'95% interval':>16}{'samples':>9}{'tokens':>9}{'cost':>11}{'seconds':>9}"
    ]
    for row in summaries:
        interval = f"{row.low:.0%} to {row.high:.0%}"
        cost = "-" if row.cost is None else f"{row.cost:.3g}"
        spending = f"{row.samples:9.1f}{row.tokens:9.0f}{cost:>11}{row.seconds:9.1f}"
        lines.append(f"{row.method:14}{row.accuracy:9.1%}{interval:>16}{spending}")
    lines.append("")
    for row in summaries[1:-1]:
        points = 100 * (row.accuracy - summaries[0].accuracy)
        sure = "a real gain" if points > 0 else "a real loss"
        if row.p_value >= SIGNIFICANT:
            sure = "within noise"
        lines.append(
            f"{row.method}: {points:+.1f} points against one sample, {sure} (p = {row.p_value:.2g})."
        )
    return "\n".join(lines)


def plotter(path: Path) -> Callable[[list[MethodSummary]], None]:
    """The function that saves the plot.

    It raises now, before anything is paid for, if that could not be done.
    """
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"--plot needs the extra `plot`: {error}.") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise TurnwardError("bad_input", "--plot takes a .png, .svg or .pdf file, in a folder that exists.")

    def plot(summaries: list[MethodSummary]) -> None:
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        priced = all(row.cost for row in summaries)
        axes = figure.subplots()
        for row in summaries[:-1]:
            errors = [[100 * max(0, row.accuracy - row.low)], [100 * max(0, row.high - row.accuracy)]]
            spent = (row.cost or 0) if priced else row.tokens
            axes.errorbar(spent, 100 * row.accuracy, errors, fmt="o", capsize=4, label=row.method)
        axes.axhline(100 * summaries[-1].accuracy, linestyle=":", color="grey", label=BEST_POSSIBLE)
        axes.set(xlabel=f"{'cost' if priced else 'tokens'} for a question", ylabel="accuracy, %")
        axes.set_xlim(left=0)
        axes.legend()
        figure.savefig(path)

    return plot
