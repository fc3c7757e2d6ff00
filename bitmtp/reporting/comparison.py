"""Each row beside plain decoding and its starting model: scores, rates, speed-ups and agreement, pooled over seeds."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitmtp.evaluation.results import is_lossy, metric_name
from bitmtp.reporting.estimates import Estimate, mean, pooled, rate, share
from bitmtp.reporting.names import grouped, listed
from bitmtp.reporting.sweep import Evaluation, Record, Row, arrange

MEAN = "mean"
# A speed-up is formed only between rows that agree on these, and within a column, which has one protocol.
SAME_FOR_SPEED = ("hardware", "dtype", "batch_size", "shape", "thinking")
SAME_ARITHMETIC = ("group_size", "embedding", "int8_activations")  # the rule that chose the codes does not matter
SAME_FOR_OUTPUTS = ("model", "weights_hash", "config_hash", "thinking", "quantization", "hardware", "dtype")
SAME_FOR_REPLIES = ("task", "protocol", "prompt_version", "sampling")  # the last includes the seed
FEW_MODELS = 10  # more are ranked, and only so many get colours of their own
Count = tuple[int, int]  # so many of so many replies


class Cell(NamedTuple):
    score: Estimate | None = None
    lenient: Estimate | None = None
    speed: Estimate | None = None
    baseline_speed: Estimate | None = None
    speed_up: Estimate | None = None
    per_pass: Estimate | None = None
    first_token_ms: Estimate | None = None
    speed_without_loops: Estimate | None = None
    baseline_speed_without_loops: Estimate | None = None
    per_pass_without_loops: Estimate | None = None
    agreement: Estimate | None = None  # percent of the starting model's tokens: see `_token_agreement`
    same_as_start: Count | None = None
    same_as_ar: Count | None = None
    looping: Count | None = None
    capped: int | None = None
    items: int | None = None
    seeds: int = 1
    partial: str = ""


FIGURES = Cell._fields[: Cell._fields.index("same_as_start")]
TIMED = FIGURES[FIGURES.index("speed") : FIGURES.index("agreement")]
COUNTS = ("same_as_start", "same_as_ar", "looping")


class Line(NamedTuple):
    rows: list[Row]  # one for each seed
    baseline: Row | None  # what its speed-ups divide by
    start: Row | None  # the model that it was trained from
    cells: dict[str, Cell]

    @property
    def row(self) -> Row:
        return self.rows[0]

    @property
    def records(self) -> list[tuple[str, Record]]:
        """Of every evaluation, with its column."""
        return [(column, one.record) for row in self.rows for column, one in row.evaluations.items()]


class Comparison(NamedTuple):
    columns: list[str]  # the tasks, then their mean if there are several
    headline: str  # the column that plots and rankings use: the mean, unless most rows lack a task
    metrics: dict[str, str]  # of the columns whose score is not a percentage
    lines: list[Line]
    refusals: list[str]  # why some rows have no speed-up

    def title(self, column: str) -> str:
        return f"{column} ({self.metrics[column]})" if column in self.metrics else column


def compare(evaluations: list[Evaluation], names: list[str]) -> Comparison:
    rows, tasks = arrange(evaluations, names)
    metrics = {task: name for row in rows for task, one in row.evaluations.items() if (name := metric_name(one.record))}
    own = {(row, task): _own_cell(one, tasks.index(task)) for row in rows for task, one in row.evaluations.items()}
    plain = [row for row in rows if not row.record["mode"]["drafts"]]
    baselines, twins = grouped(plain, _speed_key), grouped(plain, _outputs_key)
    by_hash = grouped((row for row in rows if not is_lossy(row.record)), lambda row: row.record["model_hash"])
    originals = [row for row in plain if row.record["stage"] == "original" and not row.record["has_drafter"]]
    lines, refused = [], []
    for row in rows:
        baseline, start = _nearest(row, baselines.get(_speed_key(row), [])), _start(row, by_hash, originals)
        twin, cells = _nearest(row, twins.get(_outputs_key(row), [])), {}
        for task, evaluation in row.evaluations.items():
            cell, theirs = own[row, task], baseline.evaluations.get(task) if baseline else None
            if baseline and theirs and theirs.complete and evaluation.complete:
                cell = _beside(cell, own[baseline, task])
            elif cell.speed and evaluation.complete:
                refused.append((row.name, task, _why_not(row, baseline, [found[0] for found in baselines.values()])))
            with_start = _paired_replies(evaluation, start)
            cells[task] = cell._replace(
                same_as_ar=_identical(_paired_replies(evaluation, twin)),
                same_as_start=_identical(with_start),
                agreement=_token_agreement(with_start),
            )
        lines.append(Line([row], baseline, start, cells))
    lines = [_pool(seeds, tasks, metrics) for seeds in grouped(lines, lambda line: line.row.name).values()]
    refusals = [
        f"No speed-up for {listed(name for name, _, _ in found)} on {listed(task for _, task, _ in found)}: {reason}."
        for reason, found in grouped(refused, lambda refusal: refusal[2]).items()
    ]
    columns = tasks + [MEAN] * (len(tasks) > 1)
    filled = Counter(column for line in lines for column in line.cells)
    headline = MEAN if 2 * filled[MEAN] >= len(lines) else max(tasks, key=filled.__getitem__)
    return Comparison(columns, headline, metrics, _ordered(lines, headline, headline not in metrics), refusals)


def _own_cell(evaluation: Evaluation, seed: int) -> Cell:
    def exact(value: float | None, scale: float = 1) -> Estimate | None:
        return None if value is None else Estimate(value * scale)

    record, replies = evaluation.record, evaluation.replies.values()
    without_loops, is_percentage = record.get("without_loops", {}), "score" in record and record["percent"]
    return Cell(
        score=share(record["score"], record["n"], seed) if is_percentage else exact(record.get("score")),
        lenient=exact(record.get("lenient_score")),
        speed=rate([one.decoded for one in replies], [one.seconds for one in replies], seed) if replies else None,
        per_pass=exact(record.get("tokens_per_pass")),
        first_token_ms=exact(record.get("seconds_to_first_token"), 1e3),
        speed_without_loops=exact(without_loops.get("tokens_per_second")),
        per_pass_without_loops=exact(without_loops.get("tokens_per_pass")),
        looping=(record["looping"], len(replies)) if "looping" in record and replies else None,  # since 0.5.0
        capped=record["capped"],
        items=record["n"],
        partial=evaluation.partial,
    )


def _beside(cell: Cell, baseline: Cell) -> Cell:
    return cell._replace(
        baseline_speed=baseline.speed,
        baseline_speed_without_loops=baseline.speed_without_loops,
        speed_up=cell.speed and baseline.speed and cell.speed / baseline.speed,
    )


def _paired_replies(ours: Evaluation, other: Row | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The tokens of both rows' replies to the same prompts. One row may have run more of the task than the other."""
    found = other.evaluations.values() if other else ()
    alike = [one for one in found if all(one.record[key] == ours.record[key] for key in SAME_FOR_REPLIES)]
    theirs = {(at, reply.prompt_hash): reply.token_ids for one in alike for at, reply in one.replies.items()}
    keyed = [((at, reply.prompt_hash), reply.token_ids) for at, reply in ours.replies.items()]
    return [(tokens, theirs[key]) for key, tokens in keyed if key in theirs]


def _identical(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Count | None:
    return (sum(ours.tobytes() == theirs.tobytes() for ours, theirs in pairs), len(pairs)) if pairs else None


def _token_agreement(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Estimate | None:
    """How often two models pick the same token after the same text. So a reply counts up to its first difference."""
    agreeing = compared = 0
    for ours, theirs in pairs:
        differs = np.append(ours[: len(theirs)] != theirs[: len(ours)], True)
        agreeing += (shared := int(differs.argmax()))
        compared += shared + (shared < max(len(ours), len(theirs)))
    return Estimate(100 * agreeing / compared) if compared else None


def _pool(seeds: list[Line], tasks: list[str], metrics: dict[str, str]) -> Line:
    """The seeds of one row as one line, with its mean over tasks."""
    cells = {}
    for task in tasks:
        found = [(line.cells[task], one) for line in seeds if (one := line.row.evaluations.get(task))]
        # An evaluation that is unfinished or unscored would skew the others, so it counts only where all are.
        furthest = grouped(found, lambda pair: (pair[1].complete, "score" in pair[1].record))
        if furthest:
            cells[task] = _pooled_cell([cell for cell, _ in furthest[max(furthest)]])
    if len(tasks) > 1 and len(cells) == len(tasks):
        if all(cell.seeds == len(seeds) for cell in cells.values()):
            cells[MEAN] = _pooled_cell([_mean_cell(line.cells, metrics) for line in seeds])
        else:
            cells[MEAN] = _mean_cell(cells, metrics)
    baseline = next((line.baseline for line in seeds if line.baseline), None)
    return Line([line.row for line in seeds], baseline, next((line.start for line in seeds if line.start), None), cells)


def _pooled_cell(cells: list[Cell]) -> Cell:
    capped = None if cells[0].capped is None else sum(cell.capped or 0 for cell in cells)
    partial = next((cell.partial for cell in cells if cell.partial), "")
    figures = _each(FIGURES, cells, pooled) | _each(COUNTS, cells, _total)
    return Cell(**figures, capped=capped, items=cells[0].items, seeds=len(cells), partial=partial)


def _mean_cell(by_task: dict[str, Cell], metrics: dict[str, str]) -> Cell:
    """The speed-up is the ratio of mean rates, as in the paper. Tasks that generate nothing have no rate."""
    cells = list(by_task.values())
    timed = [cell for cell in cells if cell.speed or cell.partial.startswith("unfinished")]
    whole = Cell(**_each((*TIMED, "agreement"), timed, mean), **_each(COUNTS, cells, _total))
    return whole._replace(
        score=mean([cell.score for task, cell in by_task.items() if task not in metrics]),
        speed_up=whole.speed and whole.baseline_speed and whole.speed / whole.baseline_speed,
        seeds=min(cell.seeds for cell in cells),
        partial="of partial runs" if any(cell.partial for cell in cells) else "",
    )


def _each(fields: Sequence[str], cells: list[Cell], combine: Callable[[list[Any]], Any]) -> dict[str, Any]:
    return {name: combine([getattr(cell, name) for cell in cells]) for name in fields}


def _total(counts: list[Count | None]) -> Count | None:
    found = [count for count in counts if count]
    return (sum(some for some, _ in found), sum(total for _, total in found)) if found else None


def _ordered(lines: list[Line], column: str, higher_is_better: bool) -> list[Line]:
    """The original and the SFT model come first. Of many models, the starting ones do, and then the best."""
    models, starts = grouped(lines, lambda line: line.row.model), {line.start.model for line in lines if line.start}

    def rank(model: str) -> tuple[float, ...]:
        record = models[model][0].row.record
        if len(models) <= FEW_MODELS:
            return (2 if record["has_drafter"] else {"original": 0, "sft": 1}.get(record["stage"], 2),)
        cells = [line.cells.get(column, Cell()) for line in models[model]]
        score = max(cell.score.value if cell.score and higher_is_better else -1 for cell in cells)
        return model not in starts, -score, -max(cell.per_pass.value if cell.per_pass else 0 for cell in cells)

    return [line for model in sorted(models, key=rank) for line in models[model]]


def _speed_conditions(row: Row) -> Record:
    record = row.record | (row.record["quantization"] or {})
    # Results of format 1 record no shape, so only their own model is known to match.
    model = None if record["shape"] else record["model"]
    return {key: record.get(key) for key in (*SAME_FOR_SPEED, *SAME_ARITHMETIC)} | {"model": model}


def _speed_key(row: Row) -> tuple[Any, ...]:
    return tuple(_speed_conditions(row).values())


def _outputs_key(row: Row) -> str:
    return json.dumps([row.record[key] for key in SAME_FOR_OUTPUTS], sort_keys=True)


def _start(row: Row, by_hash: dict[str, list[Row]], originals: list[Row]) -> Row | None:
    """A lossless row of the model that its training started from or, failing that, of its original on the Hub."""
    record, origin = row.record, row.record.get("origin") or {}
    start_hash = (record["training"] or {}).get("start_hash")
    candidates = by_hash.get(start_hash, []) if start_hash else []
    if not candidates and origin.get("revision") and record["stage"] != "original":
        candidates = [other for other in originals if other.record.get("origin") == origin]

    def nearness(other: Row) -> tuple[int, ...]:
        same = [row.record[key] == other.record[key] for key in ("hardware", "dtype", "batch_size")]
        return _shared_tasks(row, other), row.seeds[1] == other.seeds[1], *same, not other.record["mode"]["drafts"]

    alike = [other for other in candidates if other.record["thinking"] == record["thinking"]]
    return max(alike, key=nearness, default=None)


def _nearest(row: Row, candidates: list[Row]) -> Row | None:
    """As in the paper, the SFT model on the same runtime comes first, and then the row's own model."""

    def nearness(other: Row) -> tuple[int, ...]:
        ours, theirs = row.record, other.record
        own = row.model == other.model, row.seeds[1] == other.seeds[1], row.seeds[0] == other.seeds[0]
        return _shared_tasks(row, other), ours["runtime"] == theirs["runtime"], theirs["stage"] == "sft", *own

    return max(candidates, key=nearness, default=None)


def _shared_tasks(row: Row, other: Row) -> int:
    return len(row.evaluations.keys() & other.evaluations.keys())


def _why_not(row: Row, baseline: Row | None, plain: list[Row]) -> str:
    if baseline:
        return f"{baseline.name} has no whole run under the same protocol"
    if not plain:
        return "the sweep has no decode=ar"
    ours = _speed_conditions(row)
    fewest = min(
        ([key for key, value in _speed_conditions(other).items() if ours[key] != value] for other in plain), key=len
    )
    return f"the nearest ar run differs in {', '.join(fewest)}"
