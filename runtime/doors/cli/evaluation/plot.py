"""The plot of `eval`: accuracy against spending, and its curves over n and the bar."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.evaluation.summary import Evaluation, MethodSummary
from turnward.runtime.doors.cli.evaluation.words import label_of, troubles_of, was_played
from turnward.runtime.doors.cli.shell import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def require_a_plot(path: Path) -> None:
    """Raise now, before anything is paid for, if the plot could not be saved."""
    try:
        import matplotlib.figure  # noqa: F401
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"--plot needs the extra `plot`: {error}.") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise TurnwardError("bad_input", "--plot takes a .png, .svg or .pdf file, in a folder that exists.")


def save_plot(result: Evaluation, name: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = [row for row in result.methods if was_played(row, result)]
    colours = {label_of(row): f"C{place % 10}" for place, row in enumerate(shown)}
    over_accept = [row for row in result.over_accept if was_played(row, result)]
    # Names are shown as they are, and an SVG's words can be searched.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(13 if over_accept else 10, 5), layout="constrained")
        panels = list(figure.subplots(1, 3 if over_accept else 2, sharey=True, squeeze=False)[0])
        _draw_spending(panels[0], shown, result, colours)
        _draw_curves(
            panels[1], [row for row in result.over_n if was_played(row, result)], lambda row: row.n, colours
        )
        panels[1].set(title="By the most samples", xlabel="n")
        panels[1].xaxis.get_major_locator().set_params(integer=True)
        if over_accept:
            _draw_curves(panels[2], over_accept, lambda row: row.accept or 0, colours)
            panels[2].set(title="By the bar", xlabel="--accept")
        figure.suptitle(f"Ways to choose an answer, on {counted(result.questions, 'question')} of {name}")
        if warnings := [line.partition(". ")[0] for line in troubles_of(result.trouble)]:
            figure.supxlabel("\n".join(warnings), color="firebrick", fontsize="small")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
        try:
            figure.savefig(path)
        except OSError as error:
            raise TurnwardError("bad_input", f"Cannot write {path}: {error.strerror}.") from None


def _draw_spending(
    axes: "Axes", rows: list[MethodSummary], result: Evaluation, colours: dict[str, str]
) -> None:
    for row in rows:
        label = label_of(row)
        if row.kind == "best possible":
            axes.axhline(100 * row.accuracy, linestyle=":", color=colours[label], label=label)
            continue
        errors = [[100 * max(0, row.accuracy - row.low)], [100 * max(0, row.high - row.accuracy)]]
        axes.errorbar(
            result.price_of(row),
            100 * row.accuracy,
            errors,
            fmt="o",
            capsize=4,
            color=colours[label],
            label=label,
        )
    unit = f"cost in {result.currency}" if result.is_priced else "tokens"
    axes.set(title="By spending, with 95% intervals", xlabel=f"{unit} for a question", ylabel="accuracy, %")
    axes.set_xlim(left=0)
    axes.locator_params("x", nbins=5)


def _draw_curves(
    axes: "Axes",
    points: list[MethodSummary],
    value_of: Callable[[MethodSummary], float],
    colours: dict[str, str],
) -> None:
    for label, group in groupby(points, label_of):
        curve = list(group)
        style = ":" if curve[0].kind == "best possible" else ".-"
        axes.plot([*map(value_of, curve)], [100 * row.accuracy for row in curve], style, color=colours[label])
