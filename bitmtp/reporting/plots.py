"""Speed, quality against speed, acceptance by position, and training curves. A model has one colour in them all."""

import io
import math
from collections.abc import Callable
from itertools import cycle, zip_longest
from statistics import fmean
from textwrap import fill
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from bitmtp.evaluation.results import is_lossy
from bitmtp.reporting.comparison import FEW_MODELS, Comparison, Line
from bitmtp.reporting.estimates import Estimate
from bitmtp.reporting.sweep import Record
from bitmtp.reporting.training import ORIGINAL_LOSS, TRAINING, Pool, Run, held_out_metrics
from bitmtp.text import escape_terminal

COLOURS = [*(colormaps["tab10"](at) for at in range(10) if at != 7), "black"]  # its grey would pass for `OTHERS`
MARKERS = "osD^vPX*<>phHd8"
OTHERS = "0.82"  # the grey of models that have no colour of their own
BACKGROUND: dict[str, Any] = {"zorder": 1.5, "rasterized": True}  # as paths, hundreds of them would take megabytes
LOSSY: dict[str, Any] = {"hatch": "///", "edgecolor": "white", "linewidth": 0}
MOST_POINTS = 150  # of a curve; a longer one is averaged over neighbouring entries
Colours = dict[str, Any]  # by the name of a model


def colours_of(models: list[str]) -> Colours:
    return dict(zip(list(dict.fromkeys(models))[:FEW_MODELS], COLOURS, strict=False))


class Styles(NamedTuple):
    """The colour shows the model, and the marker the decoding mode. With one model, the colour is free for the mode."""

    colours: Colours
    markers: dict[str, str]
    by_mode: Colours | None

    def of(self, line: Line) -> dict[str, Any]:
        colour = self.by_mode[line.row.mode] if self.by_mode else self.colours.get(line.row.run, OTHERS)
        return {"color": colour, "marker": self.markers[line.row.mode]} | (BACKGROUND if colour == OTHERS else {})

    def legend(self, lines: list[Line], bars: bool = False) -> dict[str, Artist]:
        modes = dict.fromkeys(line.row.mode for line in lines)
        if self.by_mode and bars:
            return {mode: Patch(color=self.by_mode[mode]) for mode in modes}
        colours = self.by_mode or dict.fromkeys(modes, "0.3")
        of_modes = {mode: Line2D([], [], color=colours[mode], marker=self.markers[mode], ls="") for mode in modes}
        models = {} if self.by_mode else {line.row.run: line.row.model for line in lines}
        return _legend_of_models(models, self.colours) | ({} if bars else of_modes)


def evaluation_plots(comparison: Comparison, colours: Colours) -> dict[str, Figure]:
    """By title. A plot with nothing to show is left out."""
    modes = list(dict.fromkeys(line.row.mode for line in comparison.lines))
    by_mode = dict(zip(modes, cycle(COLOURS))) if len(colours) == 1 else None
    styles = Styles(colours, dict(zip(modes, cycle(MARKERS))), by_mode)
    figures = {
        "Speed": _speed(comparison, styles),
        "Quality against speed": _scatter(_quality, comparison, styles),
        "Acceptance by position": _scatter(_acceptance, comparison, styles),
    }
    return {title: figure for title, figure in figures.items() if figure}


def training_plots(pools: list[Pool], colours: Colours) -> dict[str, Figure]:
    held_out = {title: metric for title, (metric, _) in held_out_metrics(pools).items()}
    figures = {
        "Held-out curves": _curves(held_out, pools, colours),
        "Training curves": _curves(TRAINING, pools, colours),
    }
    return {title: figure for title, figure in figures.items() if figure}


def to_svg(figure: Figure) -> str:
    """The same figure gives the same text."""
    text = io.StringIO()
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _speed(comparison: Comparison, styles: Styles) -> Figure | None:
    column = comparison.headline
    timed = [(line, cell, cell.speed) for line in comparison.lines if (cell := line.cells.get(column)) and cell.speed]
    bars = [bar for bar in timed if bar[0].row.run in styles.colours]
    if not bars:
        return None
    lines, names = [line for line, _, _ in bars], [line.row.mode + " †" * bool(cell.partial) for line, cell, _ in bars]
    legend = styles.legend(lines, bars=True)
    if any(is_lossy(line.row.record) for line in lines):
        legend |= {"lossless": Patch(facecolor="0.5"), "lossy": Patch(facecolor="0.5", **LOSSY)}
    labels = [fill(_plain(name), 50) for name in names]
    axes = _axes(0.9 + 0.26 * _text_lines(labels))
    for place, (line, _, speed) in enumerate(bars):
        look = {"facecolor": styles.of(line)["color"]} | (LOSSY if is_lossy(line.row.record) else {})
        axes.bar_label(axes.barh(place, speed.value, xerr=_errors(speed), **look), fmt="{:,.0f}", padding=4)
    axes.set_yticks(range(len(bars)), labels)
    axes.set(xlabel=f"tok/s, {_plain(column)}", ylim=(len(bars) - 0.5, -0.5))
    axes.margins(x=0.15)
    if len(bars) < len(timed):
        axes.set_title(f"The table's first {FEW_MODELS} models", loc="right", fontsize=8)
    return _finished(cast(Figure, axes.figure), legend)


def _scatter(plot: Callable[..., bool], comparison: Comparison, styles: Styles) -> Figure | None:
    axes = _axes(4)
    drawn = [line for line in comparison.lines if plot(axes, comparison, line, styles.of(line))]
    if not drawn:
        return None
    legend = styles.legend(drawn)
    if any(line.get_linestyle() == "--" for line in axes.lines):
        legend["without looping replies"] = Line2D([], [], color="0.3", linestyle="dashed")
    axes.grid(alpha=0.3)
    return _finished(cast(Figure, axes.figure), legend)


def _axes(height: float) -> Axes:
    return Figure((10, height), layout="constrained").subplots()


def _finished(figure: Figure, legend: dict[str, Artist]) -> Figure:
    """With its legend on the right, and tall enough for that."""
    labels = [fill(_plain(label), 44) for label in legend]
    figure.legend(legend.values(), labels, loc="outside right upper", frameon=False, fontsize=9)
    figure.set_figheight(max(figure.get_figheight(), 0.3 + 0.21 * _text_lines(labels)))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _legend_of_models(labels: dict[str, str], colours: Colours) -> dict[str, Artist]:
    legend: dict[str, Artist] = {label: Patch(color=colours[name]) for name, label in labels.items() if name in colours}
    if others := len(labels.keys() - colours.keys()):
        legend[f"{others} more"] = Patch(color=OTHERS)
    return legend


def _text_lines(labels: list[str]) -> int:
    return sum(len(label.splitlines()) for label in labels)


def _plain(text: str) -> str:
    """Matplotlib would read dollars as mathematics, and SVG cannot hold control characters."""
    return escape_terminal(text).replace("$", r"\$")


def _quality(axes: Axes, comparison: Comparison, line: Line, style: dict[str, Any]) -> bool:
    cell = line.cells.get(column := comparison.headline)
    if not (cell and cell.score and cell.speed):
        return False
    metric = comparison.metrics.get(column, "score (%)")
    axes.set(xlabel=_plain(f"tok/s, {column}"), ylabel=_plain(f"{metric}, {column}"))
    errors = (None, None) if style["color"] == OTHERS else (_errors(cell.score), _errors(cell.speed))
    axes.errorbar(cell.speed.value, cell.score.value, *errors, elinewidth=0.7, **style)
    return True


def _acceptance(axes: Axes, comparison: Comparison, line: Line, style: dict[str, Any]) -> bool:
    records = [record for _, record in line.records]
    if not (shares := _mean_shares(records)):
        return False
    others = _mean_shares([record.get("without_loops", {}) for record in records])
    if others and any(record.get("looping") for record in records) and style["color"] != OTHERS:
        axes.plot(range(1, len(others) + 1), others, linestyle="dashed", fillstyle="none", **style)
    axes.set(xlabel="draft", ylabel="verifying passes that accepted it", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.plot(range(1, len(shares) + 1), shares, **style)
    return True


def _mean_shares(records: list[Record]) -> list[float]:
    curves = [record.get("acceptance", {}).get("by_position") for record in records]
    return [fmean(position) for position in zip_longest(*filter(None, curves), fillvalue=0)]


def _errors(estimate: Estimate) -> list[list[float]]:
    low, high = estimate.interval or (estimate.value, estimate.value)
    return [[estimate.value - low], [high - estimate.value]]


def _curves(metrics: dict[str, str], pools: list[Pool], colours: Colours) -> Figure | None:
    """A panel for each metric that some run logged."""
    runs = [run for pool in pools for run in pool.runs]
    metrics = {title: metric for title, metric in metrics.items() if any(metric in run.curves for run in runs)}
    if not metrics:
        return None
    across = 2 if len(metrics) in (2, 4) else min(len(metrics), 3)
    down = math.ceil(len(metrics) / across)
    figure = Figure((3 + 3.2 * across, 2.7 * down), layout="constrained")
    pools = [pool for pool in pools if any(run.curves.keys() & metrics.values() for run in pool.runs)]
    legend = _legend_of_models({pool.name: pool.name for pool in pools}, colours)
    for number, (title, metric) in enumerate(metrics.items(), 1):
        axes = figure.add_subplot(down, across, number)
        for pool in pools:
            legend |= _draw_pool(axes, pool, metric, colours.get(pool.name, OTHERS))
        if metric == "val/next_token_loss":
            for loss in sorted({run.figures[ORIGINAL_LOSS] for run in runs if ORIGINAL_LOSS in run.figures}):
                legend["the starting model"] = axes.axhline(loss, color="0.3", linestyle="dashed", linewidth=1)
        axes.set(xlabel="step")
        axes.set_title(_plain(title), fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        _scale(axes, metric)
    return _finished(figure, legend)


def _draw_pool(axes: Axes, pool: Pool, metric: str, colour: Any) -> dict[str, Artist]:
    """The mean over finished seeds within their range, and each unfinished run apart. Returns what needs a legend."""
    legend: dict[str, Artist] = {}
    look = {"color": colour, "linewidth": 1.3} | (BACKGROUND if colour == OTHERS else {})
    runs = [run for run in pool.runs if metric in run.curves]
    if finished := [run for run in runs if run.finished]:
        steps, values = _aligned(finished, metric)
        axes.plot(steps, values.mean(0), marker="." if len(steps) < 15 else "", **look)
        if len(finished) > 1 and colour != OTHERS:
            axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
            legend["range over seeds"] = Patch(color="0.3", alpha=0.2, linewidth=0)
    for run in runs:
        if not run.finished:
            steps, [values] = _aligned([run], metric)
            axes.plot(steps, values, linestyle="dotted", marker="x", markevery=[-1], **look)
            legend["unfinished"] = Line2D([], [], color="0.3", linestyle="dotted", marker="x")
    return legend


def _aligned(runs: list[Run], metric: str) -> tuple[np.ndarray, np.ma.MaskedArray]:
    """Steps, and each run's values there: those of the run that logged the most, masked past a shorter one's end."""
    curves = [run.curves[metric] for run in runs]
    steps = max(curves, key=lambda curve: curve.shape[1])[0]
    table = np.array([steps, *(np.interp(steps, at, values, np.nan, np.nan) for at, values in curves)])
    starts = np.arange(0, len(steps), math.ceil(len(steps) / MOST_POINTS))
    table = np.add.reduceat(table, starts, 1) / np.diff([*starts, len(steps)])
    return table[0], np.ma.masked_invalid(table[1:])


def _scale(axes: Axes, metric: str) -> None:
    """A loss falls tenfold and more, which on a linear axis would hide how runs differ at their end."""
    low, high = axes.dataLim.intervaly
    if "accuracy" in metric or "agreement" in metric:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        bottom, top = axes.get_ylim()
        axes.set_ylim(top=min(top, 1 + (1 - bottom) / 20))  # a flat line would get room far above 100%
    elif low > 0 and high > 20 * low and metric.endswith(("loss", "norm", "learning_rate")):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
