"""Training runs: their curves, and a table of their held-out figures, pooled over seeds."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import folders_with, job_order, read_json
from bitmtp.reporting.comparison import FEW_MODELS
from bitmtp.reporting.estimates import SPREAD_NOTE, Estimate, pooled, written
from bitmtp.reporting.formats import Table
from bitmtp.reporting.names import Trained, differences, grouped, listed
from bitmtp.training.runs import RECORD, describe_training, read_run

# By title, each metric and its number format.
HELD_OUT = {
    "next-token loss": ("val/next_token_loss", ".3f"),
    "agreement with start": ("val/start_agreement", ".1%"),
    "tokens a pass": ("val/tokens_per_pass", ".2f"),
    "next-token accuracy": ("val/next_token_accuracy", ".1%"),
    "draft loss": ("val/draft_loss", ".3f"),
    "first draft's accuracy": ("val/draft_accuracy_1", ".1%"),
}
TRAINING = {
    "next-token loss": "next_token_loss",
    "draft loss": "draft_loss",
    "learning rate": "learning_rate",
    "gradient norm": "gradient_norm",
    "flip rate": "flip_rate",
    "rows a second": "rows_per_second",
}
ORIGINAL_LOSS = "val/original_loss"


class Run(NamedTuple):
    trained: Trained
    planned_steps: int
    steps: int
    figures: dict[str, float]  # the last of each metric
    curves: dict[str, np.ndarray]  # by metric, [2, entries]: steps and values

    @property
    def finished(self) -> bool:
        return bool(self.trained.training["finished"])


class Pool(NamedTuple):
    """The runs that differ in their seed alone."""

    name: str
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """Figures from different steps make no mean, so unfinished runs give way to finished ones, or the furthest."""
        return [run for run in self.runs if run.finished] or [max(self.runs, key=lambda run: run.steps)]

    def figure(self, metric: str) -> Estimate | None:
        return pooled([Estimate(run.figures[metric]) for run in self.counted if metric in run.figures])

    @property
    def steps(self) -> str:
        run, done = self.counted[0], sorted({run.steps for run in self.counted})
        if not run.finished:
            return f"{run.steps:,} of {run.planned_steps:,} †"
        return f"{done[0]:,}" if len(done) == 1 else f"{done[0]:,} to {done[-1]:,}"  # a callback may stop a run

    @property
    def seeds(self) -> str:
        finished = sum(run.finished for run in self.runs)
        return str(finished) if finished == len(self.runs) else f"{finished} of {len(self.runs)}"


def find_runs(roots: list[Path]) -> list[Run]:
    """Other tools write a run.json too."""
    folders = folders_with(roots, RECORD)
    return [_read(folder) for folder in folders if {"format_version", "finished"} <= read_json(folder / RECORD).keys()]


def pool_runs(runs: list[Run], names: list[str]) -> list[Pool]:
    """Many are ranked. Tokens a pass come first, since losses do not compare across objectives and block sizes."""
    by_name = grouped(range(len(runs)), names.__getitem__)
    pools = [Pool(name, [runs[at] for at in found]) for name, found in by_name.items()]

    def rank(pool: Pool) -> tuple[float, ...]:
        per_pass, loss = pool.figure("val/tokens_per_pass"), pool.figure("val/loss") or pool.figure("loss")
        return not pool.counted[0].finished, -per_pass.value if per_pass else 0, loss.value if loss else math.inf

    return sorted(pools, key=rank) if len(pools) > FEW_MODELS else pools


def held_out_metrics(pools: list[Pool]) -> dict[str, tuple[str, str]]:
    """`HELD_OUT`, and what `callbacks=task` scored."""
    logged = dict.fromkeys(metric for pool in pools for run in pool.runs for metric in run.figures)
    of_tasks = [metric for metric in logged if metric.startswith("val/") and metric.count("/") > 1]
    titles = [
        metric.removeprefix("val/").replace("/", " ").replace("tokens_per_pass", "tokens a pass") for metric in of_tasks
    ]
    return HELD_OUT | {title: (metric, ".2f") for title, metric in zip(titles, of_tasks, strict=True)}


def training_table(pools: list[Pool]) -> Table:
    metrics = held_out_metrics(pools) | {"start's loss": (ORIGINAL_LOSS, ".3f")}
    if any(pool.figure("loss") and not pool.figure("val/loss") for pool in pools):
        metrics["training loss"] = "loss", ".3f"
    metrics["rows a second"] = "rows_per_second", ",.0f"
    several = any(len(pool.runs) > 1 for pool in pools)
    return Table.of([
        {"model": pool.name, "seeds": pool.seeds if several else "-", "steps": pool.steps}
        | {title: written(pool.figure(metric), style) for title, (metric, style) in metrics.items()}
        for pool in pools
    ]).without_empty_columns()  # fmt: skip


def training_numbers(pools: list[Pool]) -> Table:
    """Every metric with one number to a cell, and every setting that differs, for programs."""
    metrics = sorted({metric for pool in pools for run in pool.counted for metric in run.figures})
    settings = differences([pool.runs[0].trained.recipe for pool in pools], [""] * len(pools))
    keys = dict.fromkeys(key for own in settings for key in own)

    def row(pool: Pool, own: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        runs = pool.counted
        yield from {"model": pool.name, "seeds": len(runs), "finished": runs[0].finished}.items()
        yield "steps", max(run.steps for run in runs)
        yield from ((key, None if own.get(key) is None else str(own[key])) for key in keys)
        for metric in metrics:
            figure = pool.figure(metric)
            yield from ((metric, figure and figure.value), (f"{metric} sd", figure and figure.spread))
        yield "paths", " ".join(str(run.trained.folder) for run in runs)

    return Table.of([dict(row(pool, own)) for pool, own in zip(pools, settings, strict=True)])


def training_notes(pools: list[Pool], failed: set[Path]) -> Iterator[str]:
    """The report says elsewhere why the `failed` jobs did."""
    runs = [run for pool in pools for run in pool.runs]
    validated = [run for run in runs if "val/loss" in run.figures]
    if validated:
        yield "Figures are those of each run's last validation, on held-out data. Rows a second are its training speed."
    if len({_held_out_data(run) for run in validated}) > 1:
        yield "Runs on different data, or on different draws of data.limit, hold out different examples."
    if without := [str(run.trained.folder) for run in runs if run.finished and "val/loss" not in run.figures]:
        yield f"Nothing was held out in {listed(without)}."
    if len(pools) > FEW_MODELS:
        yield "Rows are ordered by their tokens a pass, and then by their loss."
    if any(len(pool.counted) > 1 for pool in pools):
        yield SPREAD_NOTE
    if stopped := [run for run in runs if not run.finished and run.trained.folder not in failed]:
        yield f"Not finished: {listed(f'{run.trained.folder} at step {run.steps:,}' for run in stopped)}."
    if not all(run.finished for run in runs):
        yield "A row counts only its finished runs. † marks one that has none, and shows its furthest run so far."


def _held_out_data(run: Run) -> tuple[Any, ...]:
    training, recipe = run.trained.training, run.trained.recipe
    draw = recipe.get("data.limit") and (recipe["data.limit"], training["seed"])
    return training["data_version"], str(recipe.get("data.validation")), draw


def _read(folder: Path) -> Run:
    record, curves = read_run(folder), _read_curves(folder)
    named = folder.resolve() if folder.name in ("", "..") else folder
    try:
        trained, figures = Trained(named, describe_training(record)), dict(record.get("metrics") or {})
        planned = steps = int(record["steps"])
    except (KeyError, TypeError, ValueError) as error:
        raise BitMTPError(f"{folder / RECORD} is damaged: it lacks {error}") from error
    if not record["finished"]:
        # Step 0's figures are the starting model's, and would flatter a run that failed at once.
        figures = {metric: float(values[-1]) for metric, (at, values) in curves.items() if at[-1]}
        steps = int(max((at[-1] for at, _ in curves.values()), default=0))
    if "rows_per_second" in curves:
        figures["rows_per_second"] = float(median(curves["rows_per_second"][1]))  # unlike the last, it is steady
    return Run(trained, planned, steps, figures, curves)


def _read_curves(folder: Path) -> dict[str, np.ndarray]:
    """Each start or resumption has a file. It replaces what earlier ones logged after their last checkpoint."""
    entries: list[dict[str, float]] = []
    for path in sorted(folder.glob("logs/*/metrics.csv"), key=job_order):
        if later := _read_entries(path):
            # A resumed run first logs a step after its checkpoint's, so what is kept really led up to it.
            entries = [entry for entry in entries if entry["step"] < later[0]["step"]] + later
    curves: dict[str, dict[float, float]] = {}
    for entry in entries:
        for metric in entry.keys() - {"step", "epoch"}:
            curves.setdefault(metric, {})[entry["step"]] = entry[metric]
    return {metric: np.array([list(curves[metric]), list(curves[metric].values())]) for metric in sorted(curves)}


def _read_entries(path: Path) -> list[dict[str, float]]:
    """A last line without an end is one that the run is still writing, or was killed in."""
    try:
        rows = csv.DictReader(path.read_text("utf-8-sig").split("\n")[:-1])
        return [{name: float(cell) for name, cell in row.items() if cell} for row in rows if row["step"]]
    except (ValueError, TypeError, KeyError, csv.Error) as error:
        raise BitMTPError(f"cannot read {path} as a run's metrics: {one_line(error)}") from error
