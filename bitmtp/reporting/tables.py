"""The tables of evaluations, and the notes that go with them."""

from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

from bitmtp.evaluation.results import is_outdated
from bitmtp.reporting.comparison import FEW_MODELS, MEAN, Cell, Comparison, Count, Line
from bitmtp.reporting.estimates import SPREAD_NOTE, Estimate, written
from bitmtp.reporting.formats import Table
from bitmtp.reporting.names import grouped, listed
from bitmtp.reporting.paper import Figures, published
from bitmtp.reporting.sweep import Record

PAPER = "the paper, on an H20"
CAVEATS: list[tuple[Callable[[Record], object], str]] = [
    (is_outdated, "prompts or scoring are an earlier version's, and the scores do not compare with today's"),
    (methodcaller("get", "capped"), "the cap cut some replies short; the details count them"),
    (methodcaller("get", "cut_prompts"), "some prompts were cut, as the authors' harness cuts them"),
    (methodcaller("get", "looping"), "some replies loop, which is easy to draft; the last table leaves them out"),
]


def further_tables(comparison: Comparison) -> dict[str, Table]:
    """By title, those that follow the main table."""
    tables = {"Details": details_table(comparison)}
    if _columns_where(comparison, methodcaller("get", "looping")):
        tables["Without looping replies"] = loops_table(comparison)
    return tables


def main_table(comparison: Comparison) -> Table:
    """The paper's table, with the paper's own figures under the rows that it has."""
    lines = comparison.lines
    timed = {column for line in lines for column, cell in line.cells.items() if cell.speed}
    filled = [column for column in comparison.columns if any(column in line.cells for line in lines)]
    spans = {column: 3 if column in timed else 1 for column in filled}
    overall = [line.cells.get(comparison.headline, Cell()) for line in lines]
    extras = {
        "tokens a pass": [written(cell.per_pass, ".2f") for cell in overall],
        "agreement with start": [_agreement(cell) for cell in overall],
        "seeds": [str(len(line.rows)) for line in lines] if _is_pooled(comparison) else [],
        "speed-ups divide by": [] if _common_divisor(lines) else list(map(_divisor, lines)),
    }
    extras = {title: cells for title, cells in extras.items() if set(cells) - {"-"}}
    rows = []
    for at, line in enumerate(lines):
        figures = [text for column, span in spans.items() for text in _brief(comparison, line, column)[:span]]
        rows.append([line.row.model, line.row.mode, *figures, *(cells[at] for cells in extras.values())])
        if theirs := _published(line):
            found = [x for column, span in spans.items() for x in (*theirs.get(column, (None, None)), None)[:span]]
            figures = ["-" if x is None else f"{x:,}" for x in found]
            rows.append([PAPER, line.row.record["decode"], *figures, *["-"] * len(extras)])
    header = [title for span in spans.values() for title in ("score", "tok/s", "speed-up")[:span]]
    groups = (
        [("", 1)] * 2 + [(comparison.title(column), span) for column, span in spans.items()] + [("", 1)] * len(extras)
    )
    return Table(["model", "decode", *header, *extras], rows, groups)


def details_table(comparison: Comparison) -> Table:
    is_pooled = _is_pooled(comparison)

    def figures(column: str, cell: Cell) -> dict[str, str]:
        return {
            "items": str(cell.items or "-"),
            "seeds": str(cell.seeds) if is_pooled else "-",
            "score": written(cell.score, _score_style(comparison, column), interval=True),
            "lenient": written(cell.lenient, ".1f"),
            "tok/s": written(cell.speed, ",.0f", interval=True),
            "speed-up": written(cell.speed_up, ".2f", "x", interval=True),
            "tokens a pass": written(cell.per_pass, ".2f"),
            "first token, ms": written(cell.first_token_ms, ",.1f"),
            "same as ar": _count(cell.same_as_ar),
            "agreement with start": _agreement(cell),
            "cut by the cap": "-" if cell.capped is None else str(cell.capped),
            "partial": cell.partial or "-",
        }

    rows = [_labels(comparison, column, line) | figures(column, cell) for column, line, cell in _cells(comparison)]
    return Table.of(rows).without_empty_columns()


def loops_table(comparison: Comparison) -> Table:
    """Each figure over all replies, and over those that do not loop."""

    def figures(cell: Cell) -> dict[str, str]:
        speed, divisor = cell.speed_without_loops, cell.baseline_speed_without_loops
        return {
            "looping": _count(cell.looping),
            "tokens a pass": written(cell.per_pass, ".2f"),
            "tokens a pass without": written(cell.per_pass_without_loops, ".2f"),
            "speed-up": written(cell.speed_up, ".2f", "x"),
            "speed-up without": written(speed and divisor and speed / divisor, ".2f", "x"),
        }

    timed = [(column, line, cell) for column, line, cell in _cells(comparison) if cell.speed]
    return Table.of([_labels(comparison, column, line) | figures(cell) for column, line, cell in timed])


def numbers_table(comparison: Comparison) -> Table:
    """The main table with one number to a cell, for programs."""
    with_paper, is_pooled = any(map(_published, comparison.lines)), _is_pooled(comparison)
    with_lenient = _columns_where(comparison, lambda record: record.get("lenient_score") is not None)
    with_start = any(line.start for line in comparison.lines)

    def numbers(name: str, estimate: Estimate | None, interval: bool = False) -> dict[str, float | None]:
        found = {name: estimate.value if estimate else None}
        if interval:
            found |= zip((f"{name} low", f"{name} high"), (estimate and estimate.interval) or (None, None), strict=True)
        if is_pooled:
            found[f"{name} sd"] = estimate.spread if estimate else None
        return {key: None if value is None else round(value, 3) for key, value in found.items()}

    def figures(line: Line, column: str) -> dict[str, Any]:
        cell, theirs = line.cells.get(column, Cell(seeds=0)), _published(line).get(column, (None, None))
        found: dict[str, Any] = {"metric": comparison.metrics[column]} if column in comparison.metrics else {}
        for name, estimate in (("score", cell.score), ("tok/s", cell.speed), ("speed-up", cell.speed_up)):
            found |= numbers(name, estimate, interval=True)
        found |= {"same as ar": _share(cell.same_as_ar), "partial": cell.partial, "cut by the cap": cell.capped}
        found |= numbers("tokens a pass", cell.per_pass)
        if column in with_lenient:
            found |= numbers("lenient score", cell.lenient)
        if with_start:
            found |= numbers("agreement with start", cell.agreement) | {"same as start": _share(cell.same_as_start)}
        if is_pooled:
            found["seeds"] = cell.seeds
        if with_paper:
            found |= zip(("paper score", "paper tok/s"), theirs, strict=True)
        return {f"{column} {name}": value for name, value in found.items()}

    return Table.of([
        {"model": line.row.model, "decode": line.row.mode, "speed-ups divide by": line.baseline and line.baseline.name}
        | {key: line.row.record[key] for key in ("hardware", "batch_size")}
        | {key: value for column in comparison.columns for key, value in figures(line, column).items()}
        | ({"starting model": line.start and line.start.name} if with_start else {})
        | {"paths": " ".join(dict.fromkeys(row.record["model"] for row in line.rows))}
        for line in comparison.lines
    ])  # fmt: skip


def notes(comparison: Comparison) -> Iterator[str]:
    lines = comparison.lines
    records = [line.row.record for line in lines]
    setups = dict.fromkeys(f"{record['hardware']}, at batch {record['batch_size']}" for record in records)
    yield f"Each task has its score / tok/s / speed-up. Measured on {'; '.join(setups)}, without prefill."
    if divisor := _common_divisor(lines):
        yield f"Speed-ups divide by {divisor}."
    if any(record["batch_size"] > 1 for record in records):
        yield "Above batch 1, tok/s is the total of the batch, and does not compare with the paper's."
    if comparison.metrics:
        named = listed(map(comparison.title, comparison.metrics))
        left_out = ", which the mean leaves out" * (MEAN in comparison.columns)
        yield f"Scores are percentages, except in {named}{left_out}."
    if len({line.row.model for line in lines}) > FEW_MODELS and comparison.headline not in comparison.metrics:
        yield "Starting models come first, and then the others by their score and their tokens a pass."
    if comparison.headline != comparison.columns[-1]:
        yield f"Most rows lack a task, so tokens a pass, agreement and the plots are those of {comparison.headline}."
    yield from _agreement_notes(lines)
    if _is_pooled(comparison):
        yield SPREAD_NOTE
    if short := [line.row.name for line in lines if any(cell.seeds < len(line.rows) for cell in line.cells.values())]:
        yield f"In {listed(short)}, some seeds lack a finished evaluation; the details count those in each cell."
    if any(cell.partial for line in lines for cell in line.cells.values()):
        yield "† marks a partial run; the details say how."
    for applies, caveat in CAVEATS:
        if columns := _columns_where(comparison, applies):
            yield f"In {', '.join(columns)}, {caveat}."
    yield from comparison.refusals
    yield "The details give 95% intervals over items, not over repeated runs."


def _agreement_notes(lines: list[Line]) -> Iterator[str]:
    tuned = [line for line in lines if line.start and any(cell.speed for cell in line.cells.values())]
    compared = grouped(tuned, lambda line: any(cell.same_as_start for cell in line.cells.values()))
    starts = grouped(compared.get(True, []), lambda line: line.start and line.start.model)
    if starts:
        start = next(iter(starts)) if len(starts) == 1 else "its starting model"
        yield (
            f"Agreement is how often a model picks the token that {start} picked after the same text. "
            "In brackets are the replies that are the same throughout."
        )
    if len(starts) > 1:
        for start, found in starts.items():
            yield f"{start} is the starting model of {listed(line.row.model for line in found)}."
    if unmatched := [line.row.model for line in compared.get(False, [])]:
        yield f"No agreement for {listed(unmatched)}: the starting model has no replies under the same protocol."


def _cells(comparison: Comparison) -> list[tuple[str, Line, Cell]]:
    columns, lines = comparison.columns, comparison.lines
    return [(column, line, line.cells[column]) for column in columns for line in lines if column in line.cells]


def _labels(comparison: Comparison, column: str, line: Line) -> dict[str, str]:
    return {"task": comparison.title(column), "model": line.row.model, "decode": line.row.mode}


def _is_pooled(comparison: Comparison) -> bool:
    return any(len(line.rows) > 1 for line in comparison.lines)


def _columns_where(comparison: Comparison, holds: Callable[[Record], object]) -> list[str]:
    return list(dict.fromkeys(column for line in comparison.lines for column, record in line.records if holds(record)))


def _published(line: Line) -> Figures:
    columns = {record["task"]: column for column, record in line.records}
    return {columns.get(task, MEAN): pair for task, pair in published(line.row.record, set(columns)).items()}


def _divisor(line: Line) -> str:
    if line.baseline is None or not any(cell.speed_up for cell in line.cells.values()):
        return "-"
    return f"the model's own {line.baseline.mode}" if line.baseline.model == line.row.model else line.baseline.name


def _common_divisor(lines: list[Line]) -> str | None:
    """What all speed-ups divide by, if a note can say so and spare the table a column."""
    divided = [line for line in lines if _divisor(line) != "-"]
    pairs = [(line.row, line.baseline) for line in divided if line.baseline]
    wordings = (
        set(map(_divisor, divided)),
        {baseline.name for _, baseline in pairs},
        {f"the matching ar of {baseline.model}" for _, baseline in pairs},
        {"each model's own matching ar" if row.model == baseline.model else None for row, baseline in pairs},
    )
    return next((found.pop() for found in wordings if len(found) == 1), None)


def _score_style(comparison: Comparison, column: str) -> str:
    return ".4f" if column in comparison.metrics else ".1f"


def _brief(comparison: Comparison, line: Line, column: str) -> list[str]:
    cell = line.cells.get(column, Cell())
    score = written(cell.score, _score_style(comparison, column)) + " †" * bool(cell.partial)
    return [score, written(cell.speed, ",.0f"), written(cell.speed_up, ".2f", "x")]


def _agreement(cell: Cell) -> str:
    return f"{written(cell.agreement, '.1f', '%')} ({_count(cell.same_as_start)})" if cell.agreement else "-"


def _count(count: Count | None) -> str:
    return f"{count[0]}/{count[1]}" if count else "-"


def _share(count: Count | None) -> float | None:
    return round(count[0] / count[1], 4) if count else None
