"""Speed, quality against speed, and acceptance by position."""

import io
from collections.abc import Callable
from itertools import zip_longest
from statistics import fmean
from textwrap import fill
from typing import Any, cast

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bitmtp.evaluation.results import is_lossy
from bitmtp.reporting.comparison import Comparison, Line
from bitmtp.reporting.estimates import Estimate

MARKERS = "osD^vP"


def draw(comparison: Comparison) -> dict[str, Figure]:
    """By title. A plot with nothing to show is left out."""
    several = len({line.row.model for line in comparison.lines}) > 1
    column = comparison.columns[-1]

    def label(line: Line) -> str:
        mark = " †" if column in line.cells and line.cells[column].partial else ""
        return _plain(line.row.name if several else line.row.mode) + mark

    lines = {label(line): line for line in comparison.lines}
    figures = {
        "Speed": _speed(lines, column),
        "Quality against speed": _with_legend(_quality, lines, column),
        "Acceptance by position": _with_legend(_acceptance, lines, column),
    }
    return {title: figure for title, figure in figures.items() if figure}


def to_svg(figure: Figure) -> str:
    """The same figure gives the same text."""
    text = io.StringIO()
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _speed(lines: dict[str, Line], column: str) -> Figure | None:
    timed = [
        (label, line, cell.speed) for label, line in lines.items() if (cell := line.cells.get(column)) and cell.speed
    ]
    if not timed:
        return None
    labels = [fill(label, 70) for label, _, _ in timed]
    axes = _axes(0.7 + 0.32 * _text_lines(labels))
    for place, (_, line, speed) in enumerate(timed):
        color = "silver" if is_lossy(line.row.record) else "tab:blue"
        bar = axes.barh(place, speed.value, xerr=_errors(speed), color=color)
        axes.bar_label(bar, fmt="{:,.0f}", padding=4)
    axes.set_yticks(range(len(timed)), labels)
    axes.set(xlabel=f"tok/s, {_plain(column)}", ylim=(len(timed) - 0.5, -0.5))
    axes.margins(x=0.15)
    return cast(Figure, axes.figure)


def _with_legend(plot: Callable[..., Any], lines: dict[str, Line], column: str) -> Figure | None:
    labels = [fill(label, 44) for label in lines]
    axes, drawn = _axes(max(4, 0.2 * _text_lines(labels))), {}
    for number, (label, line) in enumerate(zip(labels, lines.values(), strict=True)):
        style = {"color": colormaps["tab10"](number % 10), "marker": MARKERS[number % len(MARKERS)]}
        if (artist := plot(axes, line, column, style)) is not None:
            drawn[label] = artist
    if not drawn:
        return None
    axes.grid(alpha=0.3)
    axes.legend(drawn.values(), drawn, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=8)
    return cast(Figure, axes.figure)


def _axes(height: float) -> Axes:
    axes = Figure((9, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _text_lines(labels: list[str]) -> int:
    return sum(len(label.splitlines()) for label in labels)


def _plain(text: str) -> str:
    """Matplotlib would read dollars as mathematics."""
    return text.replace("$", r"\$")


def _quality(axes: Axes, line: Line, column: str, style: dict[str, Any]) -> Any:
    cell = line.cells.get(column)
    if not (cell and cell.score and cell.speed):
        return None
    name = _plain(column)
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
