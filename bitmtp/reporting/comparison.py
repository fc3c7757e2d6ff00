"""Each row beside plain decoding: scores, rates, speed-ups and identical outputs."""

from pathlib import Path
from typing import NamedTuple

from bitmtp.reporting.estimates import Estimate, mean, rate, share
from bitmtp.reporting.sweep import Evaluation, Row, failed_jobs, read_sweep

MEAN = "mean"
# A speed-up is formed only between rows that agree on these, and within a column, which has one protocol.
SAME_FOR_SPEED = ("hardware", "dtype", "batch_size", "shape", "thinking")
SAME_ARITHMETIC = ("group_size", "embedding", "int8_activations")  # the rule that chose the codes does not matter
SAME_FOR_OUTPUTS = ("model", "weights_hash", "config_hash", "thinking", "quantization", "hardware", "dtype")


class Cell(NamedTuple):
    score: Estimate | None
    speed: Estimate | None
    speed_up: Estimate | None
    identical: tuple[int, int] | None  # outputs equal to those of this model's `ar`, and how many were compared
    partial: str


class Line(NamedTuple):
    row: Row
    baseline: Row | None  # what its speed-ups divide by
    cells: dict[str, Cell]


class Comparison(NamedTuple):
    title: str
    columns: list[str]  # the tasks, then their mean if there are several
    lines: list[Line]
    refusals: list[str]  # why some rows have no speed-up
    failures: dict[str, str]  # by job


def compare(folder: Path) -> Comparison:
    rows, tasks = read_sweep(folder)
    plain = [row for row in rows if not row.record["mode"]["drafts"]]
    speeds = {(row, task): _speed(one, tasks.index(task)) for row in rows for task, one in row.evaluations.items()}
    lines, refusals = [], []
    for row in rows:
        baseline = _nearest(row, [other for other in plain if not _differences(row, other)])
        twins = [other for other in plain if all(other.record[key] == row.record[key] for key in SAME_FOR_OUTPUTS)]
        twin, cells, divisors = _nearest(row, twins), {}, []
        for task, evaluation in row.evaluations.items():
            speed, divisor = speeds[row, task], None
            if (
                baseline
                and task in baseline.evaluations
                and baseline.evaluations[task].complete
                and evaluation.complete
            ):
                divisor = speeds[baseline, task]
            if speed and not divisor and evaluation.complete:
                refusals.append(f"{row.name} has no speed-up on {task}: {_why_not(row, baseline, plain)}.")
            identical = _identical(evaluation, twin.evaluations.get(task) if twin else None)
            score = _score(evaluation, tasks.index(task))
            cells[task] = Cell(score, speed, speed and divisor and speed / divisor, identical, evaluation.partial)
            divisors.append(divisor)
        if len(tasks) > 1 and len(cells) == len(tasks):
            cells[MEAN] = _mean_cell(row, cells, divisors)
        lines.append(Line(row, baseline, cells))
    return Comparison(folder.resolve().name, tasks + [MEAN] * (len(tasks) > 1), lines, refusals, failed_jobs(folder))


def _score(evaluation: Evaluation, seed: int) -> Estimate | None:
    record = evaluation.record
    if "score" not in record:
        return None
    return share(record["score"], record["n"], seed) if record["percent"] else Estimate(record["score"], None)


def _speed(evaluation: Evaluation, seed: int) -> Estimate | None:
    timed = [sample for sample in evaluation.samples if "decoded" in sample]
    return rate([s["decoded"] for s in timed], [s["decode_seconds"] for s in timed], seed) if timed else None


def _identical(ours: Evaluation, plain: Evaluation | None) -> tuple[int, int] | None:
    theirs = {s["index"]: s["token_ids"] for s in plain.samples if "token_ids" in s} if plain else {}
    same = [sample["token_ids"] == theirs[sample["index"]] for sample in ours.samples if sample["index"] in theirs]
    return (sum(same), len(same)) if same else None


def _mean_cell(row: Row, cells: dict[str, Cell], divisors: list[Estimate | None]) -> Cell:
    """The speed-up is the ratio of mean rates, as in the paper. Tasks that generate nothing have no rate."""
    score = mean([cell.score for task, cell in cells.items() if row.evaluations[task].record.get("percent", True)])
    timed = [
        (cell, divisor)
        for cell, divisor in zip(cells.values(), divisors, strict=True)
        if cell.speed or cell.partial.startswith("unfinished")
    ]
    speed, divisor = mean([cell.speed for cell, _ in timed]), mean([divisor for _, divisor in timed])
    counts = [cell.identical for cell in cells.values() if cell.identical]
    identical = (sum(same for same, _ in counts), sum(total for _, total in counts)) if counts else None
    partial = "of partial runs" if any(cell.partial for cell in cells.values()) else ""
    return Cell(score, speed, speed and divisor and speed / divisor, identical, partial)


def _differences(row: Row, other: Row) -> list[str]:
    # Results of format 1 record no shape, so only their own model is known to match.
    keys = SAME_FOR_SPEED if row.record["shape"] else (*SAME_FOR_SPEED, "model")
    ours, theirs = (one.record | (one.record["quantization"] or {}) for one in (row, other))
    return [key for key in (*keys, *SAME_ARITHMETIC) if ours.get(key) != theirs.get(key)]


def _nearest(row: Row, candidates: list[Row]) -> Row | None:
    """As in the paper, the SFT model on the same runtime comes first, and then the row's own model."""

    def nearness(other: Row) -> tuple[int, ...]:
        ours, theirs = row.record, other.record
        shared = len(row.evaluations.keys() & other.evaluations.keys())
        return shared, ours["runtime"] == theirs["runtime"], theirs["stage"] == "sft", row.model == other.model

    return max(candidates, key=nearness, default=None)


def _why_not(row: Row, baseline: Row | None, plain: list[Row]) -> str:
    if baseline:
        return f"{baseline.name} has no whole run under the same protocol"
    if not plain:
        return "the sweep has no decode=ar"
    fewest = min((_differences(row, other) for other in plain), key=len)
    return f"the nearest ar run differs in {', '.join(fewest)}"
