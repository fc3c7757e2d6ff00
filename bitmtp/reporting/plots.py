"""Quality against speed, and acceptance by position."""

import io
from itertools import zip_longest
from statistics import fmean
from textwrap import fill
from typing import Any, cast

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bitmtp.reporting.comparison import Comparison, Line
from bitmtp.reporting.estimates import Estimate

MARKERS = "osD^vP"


def draw(comparison: Comparison) -> dict[str, Figure]:
    """By title. A plot with nothing to show is left out."""
    figures = {}
    for title, plot in (("Quality against speed", _quality), ("Acceptance by position", _acceptance)):
        axes = Figure((9, 4), layout="constrained").subplots()
        several = len({line.row.model for line in comparison.lines}) > 1
        drawn = {}
        for number, line in enumerate(comparison.lines):
            style = {"color": colormaps["tab10"](number % 10), "marker": MARKERS[number % len(MARKERS)]}
            if (artist := plot(axes, line, comparison.columns[-1], style)) is not None:
                drawn[line.row.name if several else line.row.mode] = artist
        if drawn:
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
            labels = [fill(label, 44).replace("$", r"\$") for label in drawn]
            axes.legend(drawn.values(), labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=8)
            figures[title] = cast(Figure, axes.figure)
    return figures


def to_svg(figure: Figure) -> str:
    """The same figure gives the same text."""
    text = io.StringIO()
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _quality(axes: Axes, line: Line, column: str, style: dict[str, Any]) -> Any:
    cell = line.cells.get(column)
    if not (cell and cell.score and cell.speed):
        return None
    name = column.replace("$", r"\$")
    axes.set(xlabel=f"tok/s, {name}", ylabel=f"score, {name}")
    return axes.errorbar(
        cell.speed.value, cell.score.value, _errors(cell.score), _errors(cell.speed), elinewidth=1, **style
    )


def _acceptance(axes: Axes, line: Line, column: str, style: dict[str, Any]) -> Any:
    records = [one.record for one in line.row.evaluations.values()]
    if not (shares := _mean_shares(records)):
        return None
    if any(record.get("looping") for record in records):
        others = _mean_shares([record.get("without_loops", {}) for record in records])
        axes.plot(range(1, len(others) + 1), others, linestyle="dashed", fillstyle="none", **style)
        axes.set_title("Dashed: without looping replies", loc="right", fontsize=8)
    axes.set(xlabel="draft", ylabel="verifying passes that accepted it", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes.plot(range(1, len(shares) + 1), shares, **style)[0]


def _mean_shares(records: list[dict[str, Any]]) -> list[float]:
    curves = [record.get("acceptance", {}).get("by_position") for record in records]
    return [fmean(position) for position in zip_longest(*filter(None, curves), fillvalue=0)]


def _errors(estimate: Estimate) -> list[list[float]]:
    low, high = estimate.interval or (estimate.value, estimate.value)
    return [[estimate.value - low], [high - estimate.value]]
