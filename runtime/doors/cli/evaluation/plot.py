"""The plot of `eval`: accuracy against spending, and its curves over n and the bar."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from turnward.protocol.errors import TurnwardError
from turnward.runtime.doors.cli.evaluation.replay import Method
from turnward.runtime.doors.cli.evaluation.summary import Evaluation, MethodSummary
from turnward.runtime.doors.cli.evaluation.words import label_of, troubles_of
from turnward.runtime.doors.cli.shell import counted, money

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "os^Dv*"
_WIDE_RANGE = 100


def require_a_plot(path: Path) -> None:
    """Raise now, before anything is paid for, if the plot could not be saved."""
    try:
        import matplotlib.figure  # noqa: F401
    except ModuleNotFoundError as error:
        raise TurnwardError("missing_extra", f"--plot needs the extra `plot`: {error}.") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise TurnwardError("bad_input", "--plot takes a .png, .svg or .pdf file, in a folder that exists.")


class _Look(NamedTuple):
    color: str
    marker: str
    linestyle: str
    alpha: float = 0.7
    """Points may lie on each other."""


def _look_of(row: MethodSummary, result: Evaluation) -> _Look:
    """A colour for each method, and a marker for each model."""
    models = list(dict.fromkeys(other.model for other in result.methods))
    marker = _MARKERS[models.index(row.model) % len(_MARKERS)]
    return _Look(f"C{get_args(Method).index(row.kind)}", marker, ":" if row.kind == "best possible" else "-")


def save_plot(result: Evaluation, name: str, path: Path) -> None:
    import matplotlib

    # Names are shown as they are, and an SVG's words can be searched.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        try:
            _figure_of(result, name).savefig(path)
        except OSError as error:
            raise TurnwardError("bad_input", f"Cannot write {path}: {error.strerror}.") from None


def _figure_of(result: Evaluation, name: str) -> "Figure":
    from matplotlib.figure import Figure

    has_bars = bool(result.over_accept)
    figure = Figure(figsize=(13 if has_bars else 10, 5), layout="constrained")
    spending, by_n, *by_bar = figure.subplots(1, 3 if has_bars else 2, sharey=True)
    _draw_spending(spending, result)
    _draw_curves(by_n, result, result.over_n, lambda row: row.n)
    by_n.set(title="By the most samples", xlabel="n")
    by_n.locator_params("x", integer=True)
    for axes in by_bar:
        _draw_curves(axes, result, result.over_accept, lambda row: row.accept or 0)
        axes.set(title="By the bar", xlabel="--accept")
    figure.suptitle(f"Ways to choose an answer, on {counted(result.questions, 'question')} of {name}")
    if warnings := [line.partition(". ")[0] for line in troubles_of(result.trouble)]:
        figure.supxlabel("\n".join(warnings), color="firebrick", fontsize="small")
    figure.legend(*spending.get_legend_handles_labels(), loc="outside right center")
    return figure


def _draw_spending(axes: "Axes", result: Evaluation) -> None:
    rows = result.methods
    for row in rows:
        errors = [[100 * max(0, row.accuracy - row.low)], [100 * max(0, row.high - row.accuracy)]]
        look = _look_of(row, result)._asdict()
        axes.errorbar(
            result.price_of(row), 100 * row.accuracy, errors, capsize=3, label=label_of(row), **look
        )
    unit = f"cost in {result.currency}" if result.is_priced else "tokens"
    axes.set(title="By spending, with 95% intervals", xlabel=f"{unit} for a question", ylabel="accuracy, %")
    prices = [result.price_of(row) for row in rows]
    if max(prices) > _WIDE_RANGE * min(prices) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda price, _: money(price))
        axes.tick_params("x", which="minor", labelbottom=False)
    else:
        axes.set_xlim(left=0)
        axes.locator_params("x", nbins=5)


def _draw_curves(
    axes: "Axes", result: Evaluation, points: list[MethodSummary], value_of: Callable[[MethodSummary], float]
) -> None:
    for _, group in groupby(points, label_of):
        curve = list(group)
        look = _look_of(curve[0], result)._asdict()
        axes.plot([*map(value_of, curve)], [100 * row.accuracy for row in curve], markersize=4, **look)
