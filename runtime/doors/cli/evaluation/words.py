"""The result of `eval` as text: what went wrong, the table, the curves, and the advice."""

import shlex
from collections.abc import Callable, Iterator
from itertools import groupby

from turnward.runtime.doors.cli.evaluation.replay import Comparisons
from turnward.runtime.doors.cli.evaluation.summary import SIGNIFICANT, Evaluation, MethodSummary, Troubles
from turnward.runtime.doors.cli.shell import counted, money


def troubles_of(trouble: Troubles) -> Iterator[str]:
    samples = counted(trouble.samples, "sample")
    grades = counted(trouble.grades, "grade")
    if trouble.checks_not_run:
        yield f"A check could not run for {counted(trouble.checks_not_run, 'question')}. No figure has them."
    if trouble.failed_grades:
        yield f"{trouble.failed_grades} of {grades} failed. {trouble.grading_error}"
    if trouble.nothing_was_graded:
        yield "The methods that need the verifier are left out."
    if trouble.weak_grades:
        cause = "" if trouble.failed_grades else f" {trouble.grading_error}"
        yield f"{trouble.weak_grades} of {grades} had a fault.{cause}"
    if trouble.cut_samples:
        yield f"The output limit cut {trouble.cut_samples} of {samples}. Raise max_output_tokens."
    if trouble.lost_samples:
        yield f"{trouble.lost_samples} of {samples} looped, were refused or were empty. They count as wrong."
    if trouble.without_an_answer:
        advice = "They count as wrong. Ask for one after `Answer:`, or pass --answer."
        yield f"No final answer was found in {trouble.without_an_answer} of {samples}. {advice}"
    if trouble.checks_timed_out:
        yield f"A check took over check_timeout_ms for {trouble.checks_timed_out} of {samples}."
    elif trouble.fault_of_all:
        yield f"Every sample failed a check, so it may be broken. {trouble.fault_of_all[:300]}"
    if trouble.too_hard_to_compare:
        yield f"Math-Verify ran out of time in {counted(trouble.too_hard_to_compare, 'question')}."


def account_of(result: Evaluation, comparisons: Comparisons, settings: list[str]) -> Iterator[str]:
    """`settings` are the flags that `ask` needs beside those of the method."""
    yield f"{result.questions} of {result.questions + result.failed} questions. Spending is for one question."
    yield from (f"Warning: {line}" for line in troubles_of(result.trouble))
    if not result.questions:
        return
    yield ""
    yield from _table(result)
    yield ""
    yield from _differences(result)
    if comparisons.options.n > 1:
        yield from _curves(result, result.over_n, "n", lambda row: row.n)
    yield from _curves(result, result.over_accept, "--accept", lambda row: row.accept or 0)
    yield ""
    yield from _advice(result, comparisons, settings)


def label_of(row: MethodSummary) -> str:
    return f"{row.kind} with {row.model}" if row.model else row.kind


def _width(result: Evaluation) -> int:
    return max(len(label_of(row)) for row in result.methods) + 1


def _table(result: Evaluation) -> Iterator[str]:
    line = f"{{:{_width(result)}}}" + "{:>9}{:>16}{:>9}{:>9} {:>11}{:>9}"
    cost = f"cost, {result.currency}" if any(row.cost for row in result.methods) else "cost"
    yield line.format("", "accuracy", "95% interval", "samples", "tokens", cost, "seconds")
    for row in result.methods:
        interval = f"{row.low:.0%} to {row.high:.0%}"
        cost = "-" if row.cost is None else money(row.cost)
        spending = (f"{row.samples:.1f}", f"{row.tokens:.0f}", cost, f"{row.seconds:.1f}")
        yield line.format(label_of(row), f"{row.accuracy:.1%}", interval, *spending)


def _differences(result: Evaluation) -> Iterator[str]:
    baseline = result.baseline
    against = f"one sample of {baseline.model}" if baseline.model else "one sample"
    for row in result.methods:
        if row is baseline or row.kind == "best possible":
            continue
        points = 100 * (row.accuracy - baseline.accuracy)
        sure = "a real gain" if points > 0 else "a real loss"
        if row.p_value >= SIGNIFICANT:
            sure = "within noise"
        yield f"{label_of(row)}: {points:+.1f} points against {against}, {sure} (p = {row.p_value:.2g})."


def _curves(
    result: Evaluation, points: list[MethodSummary], name: str, value_of: Callable[[MethodSummary], float]
) -> Iterator[str]:
    if not points:
        return
    width = _width(result)
    yield f"\nAccuracy, and samples drawn, by {name}:"
    yield " " * width + "".join(f"{value:>11g}" for value in dict.fromkeys(map(value_of, points)))
    for label, curve in groupby(points, label_of):
        yield f"{label:{width}}" + "".join(f"{f'{row.accuracy:.0%} {row.samples:4.1f}':>11}" for row in curve)


def _advice(result: Evaluation, comparisons: Comparisons, settings: list[str]) -> Iterator[str]:
    if not result.advice:
        yield "No method is advised, since too much of this run went wrong or was not done."
        return
    row = result.best_buy()
    why = "It is the most accurate of those with a real gain."
    if row.p_value >= SIGNIFICANT:
        why = f"No method shows a real gain on {counted(result.questions, 'question')}."
    if row is not result.baseline and row.p_value >= SIGNIFICANT:
        why += " This one did as well for less."
    yield f"Use {_in_words(row)}: turnward ask {shlex.join([*_flags_of(row, comparisons), *settings])}"
    yield f"{why} 1,000 questions would take {_price_of_many(row, result)}."
    if row.n > 1:
        yield "One sample at temperature 0 may do as well. To see, run this with -n 1 --set temperature=0."
    if cheaper := result.cheaper_than(row):
        price = _price_of_many(cheaper, result)
        yield f"For less, {_in_words(cheaper)} had {cheaper.accuracy:.1%}, at {price}."
    if (best := result.most_accurate()).accuracy > row.accuracy:
        yield f"More questions would show whether {_in_words(best)}, with {best.accuracy:.1%}, is better."


def _in_words(row: MethodSummary) -> str:
    return label_of(row).replace("one", "one sample", 1) if row.kind == "one" else label_of(row)


def _price_of_many(row: MethodSummary, result: Evaluation) -> str:
    if result.is_priced:
        return f"{money(1_000 * result.price_of(row))} {result.currency}"
    return f"{1_000 * row.tokens:,.0f} tokens"


def _flags_of(row: MethodSummary, comparisons: Comparisons) -> list[str]:
    options = comparisons.options
    flags = ["-n", str(row.n)]
    if row.kind == "vote":
        flags += ["--strategy", "vote"]
        flags += ["--answer", options.answer] if options.answer != "auto" else []
        flags += ["--answer-after", options.answer_after] if options.answer_after else []
    elif row.kind != "judge":
        flags += ["--accept", f"{row.accept or 0:g}"]
    if models := options.models if row.kind == "cascade" else [*filter(None, [row.model])]:
        flags += ["--models", ",".join(models)]
    return flags
