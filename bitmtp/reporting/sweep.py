"""Evaluations arranged as the paper's table: a row for each way of running a model, a column for each task."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import (
    CONDITIONS,
    RESULTS,
    SCORING_VERSION,
    find_evaluations,
    is_lossy,
    read_record,
    read_samples,
    why_partial,
)
from bitmtp.evaluation.speed import count_capped, measure_speed
from bitmtp.evaluation.task import Sample

Record = dict[str, Any]
STAGES = {"original": "original", "sft": "SFT"}


class Evaluation(NamedTuple):
    record: Record  # its results, or as much of them as an unfinished run has
    samples: list[Sample]

    @property
    def complete(self) -> bool:
        return len(self.samples) == self.record["samples"]

    @property
    def partial(self) -> str:
        """Why this is not the whole task, if it is not."""
        if not self.complete:
            return f"unfinished, {len(self.samples)} of {self.record['samples']} items"
        return why_partial(self.record) if "score" in self.record else "not scored yet"


@dataclass(eq=False)
class Row:
    model: str
    mode: str
    record: Record  # of any of its evaluations
    evaluations: dict[str, Evaluation] = field(default_factory=dict)  # by column

    @property
    def name(self) -> str:
        return f"{self.model}: {self.mode}"


def read_sweep(folder: Path) -> tuple[list[Row], list[str]]:
    """Its rows and columns. Labels name whatever differs, so that unlike things never share a cell."""
    evaluations = [_read(path) for path in find_evaluations(folder)]
    records = [evaluation.record for evaluation in evaluations]
    models = _labelled(records, _model_name, _model_details)
    modes = _labelled(records, _mode_name, lambda r: r["mode"])
    setups = _labelled(records, lambda r: "", _setup)
    versions = _labelled(records, lambda r: "", _versions)  # across tasks too, since a mean takes them together
    tasks = _labelled(records, lambda r: r["task"], _protocol)
    columns = [task + version for task, version in zip(tasks, versions, strict=True)]
    rows: dict[tuple[str, str], Row] = {}
    repeats = Counter[tuple[str, ...]]()
    for evaluation, model, mode, setup, column in zip(evaluations, models, modes, setups, columns, strict=True):
        repeats[model, mode, setup, column] += 1
        count = repeats[model, mode, setup, column]
        label = mode + setup + (f", run {count}" if count > 1 else "")
        rows.setdefault((model, label), Row(model, label, evaluation.record)).evaluations[column] = evaluation
    stage_order = {"original": 0, "sft": 1}
    ordered = sorted(rows.values(), key=lambda row: (stage_order.get(row.record["stage"], 2), models.index(row.model)))
    return ordered, list(dict.fromkeys(columns))


def failed_jobs(folder: Path) -> dict[str, str]:
    """The cause for each job of a sweep that failed and has no results since."""
    notes = [note for note in sorted(folder.rglob("[0-9]*.failed")) if not (note.with_suffix("") / RESULTS).exists()]
    return {str(note.relative_to(folder).with_suffix("")): note.read_text("utf-8").strip() for note in notes}


def _read(folder: Path) -> Evaluation:
    samples = read_samples(folder)
    try:
        if (folder / RESULTS).is_file():
            record = read_record(folder / RESULTS)
        else:
            record = read_record(folder / CONDITIONS) | measure_speed(samples)
        for describe in (_model_name, _model_details, _mode_name, _setup, _protocol, _versions, why_partial):
            describe(record)  # fails here, by its folder
    except (KeyError, TypeError) as error:
        raise BitMTPError(f"the evaluation in {folder} is damaged: it lacks {error}") from error
    return Evaluation({"capped": count_capped(samples)} | record, samples)


def _model_name(record: Record) -> str:
    stage = f"D{record['drafting']['block_size']}" if record["drafting"] else STAGES.get(record["stage"])
    name = "/".join(record["model"].removesuffix("/").removesuffix("/model").split("/")[-2:])
    return f"{name} ({stage})" if stage else name


def _model_details(record: Record) -> Record:
    weights = _short(record["weights_hash"]) or record["model"]
    return {"weights": weights, "config": _short(record["config_hash"]), "thinking": record["thinking"]}


def _mode_name(record: Record) -> str:
    return record["decode"] + (", lossy" if is_lossy(record) else "")


def _setup(record: Record) -> Record:
    int8 = bool(record["quantization"] and record["quantization"]["int8_activations"])
    return {key: record[key] for key in ("hardware", "dtype", "batch_size")} | {"int8": int8} | record["runtime"]


def _protocol(record: Record) -> Record:
    return record["protocol"] | (record["sampling"] or {}) | {"n": record["n"], "data": _short(record["data_hash"])}


def _versions(record: Record) -> Record:
    return {"prompts": record["prompt_version"], "scoring": record.get("scoring_version", SCORING_VERSION)}


def _short(digest: str | None) -> str | None:
    return digest and digest[:6]


def _labelled(records: list[Record], name: Callable[[Record], str], details: Callable[[Record], Record]) -> list[str]:
    """Each record's name, with the details that differ among those of that name: `fused [rows=32]`."""
    alike: dict[str, list[Record]] = {}
    for record in records:
        alike.setdefault(name(record), []).append(details(record))
    differing = {label: list(_differing(group)) for label, group in alike.items()}
    labels = []
    for record in records:
        shown = ", ".join(
            f"{key}={value}" for key in differing[name(record)] if (value := details(record).get(key)) is not None
        )
        labels.append(f"{name(record)} [{shown}]" if shown else name(record))
    return labels


def _differing(group: list[Record]) -> Iterable[str]:
    keys = dict.fromkeys(key for details in group for key in details)
    differing = [key for key in keys if len({json.dumps(details.get(key)) for details in group}) > 1]
    # A hash says nothing to a reader, so it shows only where nothing else tells two apart.
    plain = [key for key in differing if key not in ("data", "config")]
    told_apart = {json.dumps([details.get(key) for key in plain]) for details in group}
    return plain if len(told_apart) == len({json.dumps(details, sort_keys=True) for details in group}) else differing
