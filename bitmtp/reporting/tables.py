"""The report's tables, and the notes that go with them."""

from collections.abc import Callable, Iterator
from operator import methodcaller
from statistics import fmean
from typing import Any

from bitmtp.evaluation.results import is_outdated
from bitmtp.reporting.comparison import MEAN, Cell, Comparison, Line
from bitmtp.reporting.estimates import Estimate
from bitmtp.reporting.formats import Table
from bitmtp.reporting.paper import Figures, published
from bitmtp.reporting.sweep import Record, Row

PAPER = "the paper, on an H20"
CAVEATS: list[tuple[Callable[[Record], object], str]] = [
    (is_outdated, "prompts or scoring are an earlier version's, and the scores do not compare with today's"),
    (methodcaller("get", "capped"), "the cap cut some replies short; the details count them"),
    (methodcaller("get", "cut_prompts"), "some prompts were cut, as the authors' harness cuts them"),
    (methodcaller("get", "looping"), "some replies loop, which is easy to draft; the last table leaves them out"),
]


def shown_tables(comparison: Comparison) -> dict[str, Table]:
    """By title, those that follow the main table."""
    tables = {"Details": details_table(comparison)}
    if _columns_where(comparison, methodcaller("get", "looping")):
        tables["Without looping replies"] = loops_table(comparison)
    return tables


def main_table(comparison: Comparison) -> Table:
    """The paper's table, with the paper's own figures under the rows that it has."""
    rows = []
    for line in comparison.lines:
        cells = [_brief(line.cells.get(column)) for column in comparison.columns]
        rows.append([line.row.model, line.row.mode, *cells, _divisor(line)])
        if theirs := _published(line):
            pairs = [theirs.get(column) for column in comparison.columns]
            cells = [" / ".join("-" if x is None else f"{x:,}" for x in pair) if pair else "-" for pair in pairs]
            rows.append([PAPER, line.row.record["decode"], *cells, "-"])
    return Table(["model", "decode", *comparison.columns, "speed-ups divide by"], rows)


def details_table(comparison: Comparison) -> Table:
    rows = []
    for column in comparison.columns:
        for row, _, cells in comparison.lines:
            if cell := cells.get(column):
                record = row.evaluations[column].record if column != MEAN else {}
                per_pass, first = record.get("tokens_per_pass"), record.get("seconds_to_first_token")
                lenient = record.get("lenient_score")
                rows.append([
                    column, row.model, row.mode, str(record.get("n", "-")),
                    _with_interval(cell.score, ".1f"), "-" if lenient is None else f"{lenient:.1f}",
                    _with_interval(cell.speed, ",.0f"), _with_interval(cell.speed_up, ".2f", "x"),
                    f"{per_pass:.2f}" if per_pass else "-", f"{first * 1e3:,.1f}" if first else "-",
                    "{}/{}".format(*cell.identical) if cell.identical else "-",
                    str(record.get("capped", "-")), cell.partial or "-",
                ])  # fmt: skip
    speed = ["tok/s", "speed-up", "tokens a pass", "first token, ms"]
    header = ["items", "score", "lenient", *speed, "same as ar", "cut by the cap", "partial"]
    return Table(["task", "model", "decode", *header], rows)


def loops_table(comparison: Comparison) -> Table:
    """Each figure over all replies, and over those that do not loop."""
    rows = []
    for column in comparison.columns:
        for row, baseline, cells in comparison.lines:
            if (cell := cells.get(column)) and cell.speed:
                tasks = [task for task in row.evaluations if cells[task].speed] if column == MEAN else [column]
                records = [row.evaluations[task].record for task in tasks]
                rate = _mean_without_loops(row, tasks, "tokens_per_second")
                divisor = baseline and cell.speed_up and _mean_without_loops(baseline, tasks, "tokens_per_second")
                per_pass = _mean_without_loops(row, tasks, "tokens_per_pass")
                counted = all("looping" in record for record in records)  # results before 0.5.0 have no count
                rows.append([
                    column, row.model, row.mode,
                    f"{sum(r['looping'] for r in records)}/{sum(r['n'] for r in records)}" if counted else "-",
                    f"{fmean(r['tokens_per_pass'] for r in records):.2f}", f"{per_pass:.2f}" if per_pass else "-",
                    f"{cell.speed_up.value:.2f}x" if cell.speed_up else "-",
                    f"{rate / divisor:.2f}x" if rate and divisor else "-",
                ])  # fmt: skip
    header = ["looping", "tokens a pass", "tokens a pass without", "speed-up", "speed-up without"]
    return Table(["task", "model", "decode", *header], rows)


def numbers_table(comparison: Comparison) -> Table:
    """The main table with one number to a cell, for programs."""
    with_paper = any(map(_published, comparison.lines))
    with_lenient = _columns_where(comparison, lambda record: record.get("lenient_score") is not None)

    def figures(line: Line) -> Iterator[tuple[str, Any]]:
        theirs = _published(line)
        for column in comparison.columns:
            cell = line.cells.get(column) or Cell(None, None, None, None, "")
            for name, estimate in (("score", cell.score), ("tok/s", cell.speed), ("speed-up", cell.speed_up)):
                values = (estimate.value, *(estimate.interval or (None, None))) if estimate else (None,) * 3
                for suffix, value in zip(("", " low", " high"), values, strict=True):
                    yield f"{column} {name}{suffix}", None if value is None else round(value, 3)
            yield f"{column} same as ar", cell.identical and round(cell.identical[0] / cell.identical[1], 4)
            yield f"{column} partial", cell.partial
            record = one.record if (one := line.row.evaluations.get(column)) else {}
            yield f"{column} cut by the cap", record.get("capped")
            if column in with_lenient:
                yield f"{column} lenient score", (lenient := record.get("lenient_score")) and round(lenient, 3)
            if with_paper:
                yield from zip(
                    (f"{column} paper score", f"{column} paper tok/s"), theirs.get(column, (None, None)), strict=True
                )

    rows = [
        {"model": line.row.model, "decode": line.row.mode, "speed-ups divide by": line.baseline and line.baseline.name}
        | {key: line.row.record[key] for key in ("hardware", "batch_size")}
        | dict(figures(line))
        for line in comparison.lines
    ]
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def notes(comparison: Comparison) -> list[str]:
    records = [line.row.record for line in comparison.lines]
    setups = dict.fromkeys(f"{record['hardware']}, at batch {record['batch_size']}" for record in records)
    found = [f"A task's cell is score / tok/s / speed-up. Measured on {'; '.join(setups)}, without prefill."]
    if any(record["batch_size"] > 1 for record in records):
        found.append("Above batch 1, tok/s is the total of the batch, and does not compare with the paper's.")
    if any(cell.partial for line in comparison.lines for cell in line.cells.values()):
        found.append("† marks a partial run; the details say how.")
    for applies, caveat in CAVEATS:
        if columns := _columns_where(comparison, applies):
            found.append(f"In {', '.join(columns)}, {caveat}.")
    found += [f"Job {job} failed, so its results are missing: {cause}" for job, cause in comparison.failures.items()]
    return [*found, *comparison.refusals, "The details give 95% intervals over items, not over repeated runs."]


def _columns_where(comparison: Comparison, holds: Callable[[Record], object]) -> list[str]:
    evaluations = (pair for line in comparison.lines for pair in line.row.evaluations.items())
    return list(dict.fromkeys(column for column, evaluation in evaluations if holds(evaluation.record)))


def _mean_without_loops(row: Row, tasks: list[str], figure: str) -> float | None:
    values = [row.evaluations[task].record.get("without_loops", {}).get(figure) for task in tasks]
    return fmean(values) if all(values) else None


def _published(line: Line) -> Figures:
    columns = {evaluation.record["task"]: column for column, evaluation in line.row.evaluations.items()}
    return {columns.get(task, MEAN): pair for task, pair in published(line.row.record, set(columns)).items()}


def _divisor(line: Line) -> str:
    if line.baseline is None or not any(cell.speed_up for cell in line.cells.values()):
        return "-"
    return line.baseline.mode if line.baseline.model == line.row.model else line.baseline.name


def _brief(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    parts = [f"{cell.score.value:.1f}" if cell.score else "-"]
    if cell.speed:
        parts += [f"{cell.speed.value:,.0f}", f"{cell.speed_up.value:.2f}x" if cell.speed_up else "-"]
    return " / ".join(parts) + (" †" if cell.partial else "")


def _with_interval(estimate: Estimate | None, style: str, unit: str = "") -> str:
    if estimate is None:
        return "-"
    interval = estimate.interval
    return f"{estimate.value:{style}}{unit}" + (
        f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    )
