"""`turnward eval`: whether choosing among samples pays, as a table or a plot with its uncertainty."""

import math
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.codec import drop_none
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import VERIFIED
from turnward.runtime.doors.cli.batch import Answered, Row, RowBatch, add_batch_flags
from turnward.runtime.doors.cli.eval_trial import (
    BEST_POSSIBLE,
    METHODS,
    KnownQuestion,
    Played,
    Trial,
    read_questions,
)
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, print_json, spent
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.flows.checks import Examiner, Examiners
from turnward.runtime.settings.overrides import verify_settings_with
from turnward.runtime.settings.routing import Routing


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("file", help="JSON Lines or .csv, with `question` and `answer` or `check`")
    parser.add_argument("-n", type=int, default=8, help="samples for each question (default: 8)")
    parser.add_argument("--accept", type=float, metavar="SCORE", help=f"(default: {VERIFIED})")
    parser.add_argument("--answer-after", metavar="TEXT", help="what precedes a final answer")
    parser.add_argument("--criteria", help="the name or path of a rubric")
    parser.add_argument(
        "--check", action="append", default=[], metavar="CMD", help="says what is right; $ROW has the row"
    )
    parser.add_argument("--skip", action="append", default=[], choices=METHODS[1:], help="leave a method out")
    parser.add_argument("--limit", type=int, metavar="COUNT", help="only the first questions")
    parser.add_argument("--plot", nargs="?", const="eval.png", type=Path, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    parser.add_argument("--dry-run", action="store_true", help="count calls and tokens, and call nothing")
    add_batch_flags(parser)
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    paid = Spend()
    plot = plotter(Path(args.plot)) if args.plot else None
    rows = (await read_questions(args.file))[: args.limit]
    if not rows:
        raise TurnwardError("bad_input", f"{args.file} has no questions.")
    methods = [method for method in METHODS if method not in args.skip]
    trials: list[dict[str, Played]] = []

    def collect(answered: Answered) -> None:
        if answered.ok:
            trials.append(codec.validated(msgspec.to_builtins(answered.output["methods"]), dict[str, Played]))

    async def answer(row: Row) -> Answered:
        question = KnownQuestion.of(row)
        names = [*shell.checks, *filter(None, [question.check])]
        if question.answer is None and not names:
            raise TurnwardError("bad_input", "The row has no `answer` or `check`, and there is no --check.")
        checks = [Examiners(settings).named(name, {"ROW": row.data.decode()}) for name in names]
        examiner = Examiner([] if args.dry_run else checks, settings.check_timeout_ms, None)
        trial = Trial(Runtime(node), options, question, examiner, args.dry_run, paid)
        played = await trial.run(methods)
        answers = [trial.samples[index].entrant.answer for index in range(options.n)]
        return Answered({"id": question.id, "answers": answers, "methods": played}, True)

    async def next_row() -> Row | None:
        return next(unread, None)

    async with shell.node(extra=drop_none(**{"verify.criteria": args.criteria})) as node:
        settings = node.settings
        unread = iter(rows)
        accept = next(bar for bar in (args.accept, settings.verify.accept, VERIFIED) if bar is not None)
        own = drop_none(n=args.n, accept=accept, refine=False, answer_after=args.answer_after)
        options = verify_settings_with(settings.verify, own)
        if not args.dry_run:
            Routing(settings).generator(options.model_for(0))
        args.jobs = min(args.jobs, settings.limits.turns // options.n)
        terms = (options, methods, settings.model, settings.verifier.model, args.check)
        status = await RowBatch(args, next_row, answer, len(rows), terms).run(collect)
    if args.dry_run:
        print(f"At most {spent(paid)}.")
    elif trials:
        summaries = summarise(trials)
        failed = len(rows) - len(trials)
        if args.json:
            print_json({"questions": len(trials), "failed": failed, "methods": summaries, "usage": paid})
        else:
            print(f"{len(trials)} of {len(rows)} questions. Spending is for one question.\n")
            print(table(summaries))
            print(f"This run made {spent(paid)}.")
        if plot:
            plot(summaries)
    return status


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
