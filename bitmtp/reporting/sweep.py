"""Evaluations arranged as the paper's table: a row for each way of running a model, a column for each task."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import (
    CONDITIONS,
    RESULTS,
    SCORING_VERSION,
    is_lossy,
    read_record,
    read_samples,
    why_partial,
)
from bitmtp.evaluation.speed import count_capped, measure_speed
from bitmtp.evaluation.task import Sample
from bitmtp.reporting.names import Trained, bracketed, differences, grouped, name_runs, short_path
from bitmtp.training.runs import BEST_FOLDER, MODEL_FOLDER

Record = dict[str, Any]
STAGES = {"original": "original", "sft": "SFT"}
SHOWN_ITEMS = 2  # of each task, in the page


class Reply(NamedTuple):
    prompt_hash: int
    token_ids: np.ndarray
    decoded: int
    seconds: float


class Evaluation(NamedTuple):
    """A large sweep's samples would not fit in memory whole, so only what the report needs is kept."""

    record: Record  # its results, or as much of them as an unfinished run has
    done: int  # samples
    replies: dict[int, Reply]  # by item
    shown: list[Sample]

    @property
    def complete(self) -> bool:
        return self.done == self.record["samples"]

    @property
    def partial(self) -> str:
        """Why this is not the whole task, if it is not."""
        if not self.complete:
            return f"unfinished, {self.done} of {self.record['samples']} items"
        return why_partial(self.record) if "score" in self.record else "not scored yet"


@dataclass(eq=False)
class Row:
    """One seed of a row of the table."""

    run: str  # the model's name in the training table and in plots
    model: str  # that, with its stage
    mode: str
    seeds: tuple[int | None, int]  # of training, and of the evaluation
    record: Record  # of any of its evaluations
    evaluations: dict[str, Evaluation] = field(default_factory=dict)  # by column

    @property
    def name(self) -> str:
        return f"{self.model}: {self.mode}"


def read_evaluation(folder: Path) -> Evaluation:
    samples = read_samples(folder)
    try:
        if (folder / RESULTS).is_file():
            record = read_record(folder / RESULTS)
        else:
            record = read_record(folder / CONDITIONS) | measure_speed(samples)
        for describe in (_stage, _weights, _mode_name, _setup, _protocol, _versions, _seeds, why_partial):
            describe(record)  # fails here, by its folder
        replies = {sample["index"]: _reply(sample) for sample in samples if "decoded" in sample}
    except (KeyError, TypeError) as error:
        raise BitMTPError(f"the evaluation in {folder} is damaged: it lacks {error}") from error
    shown = [sample for sample in samples[:SHOWN_ITEMS] if sample["index"] < SHOWN_ITEMS and "text" in sample]
    return Evaluation({"capped": count_capped(samples)} | record, len(samples), replies, shown)


def name_models(runs: list[Trained], evaluations: list[Evaluation]) -> tuple[list[str], list[str]]:
    """A name for each training run, and for each evaluation's model. An evaluated run has the same name in both."""
    known, everything = grouped(range(len(runs)), lambda at: _identity(runs[at])), list(runs)
    elsewhere: dict[tuple[str, str], int] = {}

    def position(record: Record) -> int:
        path = PurePath(record["model"])
        run = Trained(path.parent if path.name in (MODEL_FOLDER, BEST_FOLDER) else path, record["training"])
        if alike := known.get(_identity(run)):
            ending = str(run.folder)[::-1]
            return max(alike, key=lambda at: len(commonprefix([ending, str(runs[at].folder)[::-1]])))
        if (key := (_identity(run), short_path(run.folder))) not in elsewhere:
            elsewhere[key] = len(everything)
            everything.append(run)
        return elsewhere[key]

    records = [evaluation.record for evaluation in evaluations]
    positions = [position(record) if record["training"] else None for record in records]
    names = name_runs(everything)
    models = [
        short_path(record["model"]) if at is None else names[at] + _checkpoint(record["training"])
        for record, at in zip(records, positions, strict=True)
    ]
    return [names[at] for at in range(len(runs))], models


def arrange(evaluations: list[Evaluation], names: list[str]) -> tuple[list[Row], list[str]]:
    """Rows and columns. Labels name whatever differs, so that unlike things never share a cell."""
    records = [evaluation.record for evaluation in evaluations]

    def labels(details: Callable[[Record], Record], groups: Sequence[Hashable] = ()) -> list[str]:
        return list(map(bracketed, differences(list(map(details, records)), groups or [""] * len(records))))

    weights = labels(_weights, [(name, _seeds(record)[0]) for name, record in zip(names, records, strict=True)])
    thinking = labels(lambda record: {"thinking": record["thinking"]}, names)
    modes, setups = labels(lambda record: record["mode"], list(map(_mode_name, records))), labels(_setup)
    protocols = labels(_protocol, [record["task"] for record in records])
    versions = labels(_versions)  # across tasks too, since a mean takes them together
    rows: dict[tuple[object, ...], Row] = {}
    repeats = Counter[tuple[object, ...]]()
    columns = []
    for at, record in enumerate(records):
        apart, mode = weights[at] + thinking[at], _mode_name(record) + modes[at] + setups[at]
        run, model, seeds = names[at] + apart, names[at] + _stage(record) + apart, _seeds(record)
        columns.append(column := record["task"] + protocols[at] + versions[at])
        repeats[model, mode, seeds, column] += 1
        mode += f", run {count}" if (count := repeats[model, mode, seeds, column]) > 1 else ""
        row = rows.setdefault((model, mode, seeds), Row(run, model, mode, seeds, record))
        row.evaluations[column] = evaluations[at]
    return list(rows.values()), list(dict.fromkeys(columns))


def _reply(sample: Sample) -> Reply:
    token_ids = np.array(sample["token_ids"], np.int32)
    return Reply(hash(str(sample["prompt"])), token_ids, sample["decoded"], sample["decode_seconds"])


def _identity(run: Trained) -> str:
    """Commands may have reached a run by different paths, or on different machines."""
    facts = {key: value for key, value in run.training.items() if key not in ("finished", "best")}
    return json.dumps([run.folder.name, facts], sort_keys=True)


def _checkpoint(training: Record) -> str:
    return ", best checkpoint" * training["best"] + ", unfinished" * (not training["finished"])


def _stage(record: Record) -> str:
    if record["drafting"]:
        return f" (D{record['drafting']['block_size']}{', drafter' * bool(record['has_drafter'])})"
    stage = "drafter" if record["has_drafter"] else STAGES.get(record["stage"])
    return f" ({stage})" if stage else ""


def _weights(record: Record) -> Record:
    return {"weights": _short(record["weights_hash"]) or record["model"], "config": _short(record["config_hash"])}


def _seeds(record: Record) -> tuple[int | None, int]:
    return (record["training"] or {}).get("seed"), (record["sampling"] or {}).get("seed", record["seed"]) or 0


def _mode_name(record: Record) -> str:
    return record["decode"] + (", lossy" if is_lossy(record) else "")


def _setup(record: Record) -> Record:
    int8 = bool(record["quantization"] and record["quantization"]["int8_activations"])
    return {key: record[key] for key in ("hardware", "dtype", "batch_size")} | {"int8": int8} | record["runtime"]


def _protocol(record: Record) -> Record:
    sampling = {key: value for key, value in (record["sampling"] or {}).items() if key != "seed"}
    return record["protocol"] | sampling | {"n": record["n"], "data": _short(record["data_hash"])}


def _versions(record: Record) -> Record:
    return {"prompts": record["prompt_version"], "scoring": record.get("scoring_version", SCORING_VERSION)}


def _short(digest: str | None) -> str | None:
    return digest and digest[:6]
