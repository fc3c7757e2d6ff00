"""An evaluation's folder: its conditions, its samples as they finish, and at last its results."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

from bitmtp.errors import AlreadyDone, BitMTPError
from bitmtp.evaluation.published import SIZES
from bitmtp.evaluation.task import Sample
from bitmtp.files import (
    check_version,
    differing_keys,
    folders_with,
    locked,
    read_json,
    require_unused,
    staged,
    write_json,
)
from bitmtp.models.messages import RENDERING_VERSION

FORMAT_VERSION = 4
# Raise these when the same item gets another prompt, or the same reply another mark. Reports keep versions apart.
PROMPT_VERSION, SCORING_VERSION = RENDERING_VERSION, 2
CONDITIONS, SAMPLES, RESULTS = "evaluation.json", "samples.jsonl", "results.json"
PACKAGES = ("bitmtp", "torch", "triton", "transformers", "lm-eval", "evalplus", "math-verify")
# Version 1 had no evaluation.json, ran greedily at batch 1, and did not record the rest.
VERSION_1_LACKS = {
    "batch_size": 1,
    "sampling": None,
    "runtime": {"width_kernels": True, "graphs": True, "device_step": True},
    "percent": True,
    **dict.fromkeys(["revision", "weights_hash", "stage", "shape", "data_hash", "limit"]),
}
VERSION_2_LACKS: dict[str, Any] = {"prompt_version": 1, "config_hash": None, "thinking": None, "altered_files": []}
VERSION_3_LACKS = dict.fromkeys(["model_hash", "training", "has_drafter", "seed"])
# These describe an evaluation for reports. Other keys hold all that decides its samples, so a resumed one may differ.
DESCRIPTIVE = {"requested", *VERSION_3_LACKS}


def check_out(folder: Path) -> None:
    """The folder must be unused, or hold an unfinished evaluation."""
    if (folder / RESULTS).is_file():
        raise AlreadyDone(f"{folder} already holds a finished evaluation; choose another out=")
    if not (folder / CONDITIONS).is_file():
        require_unused(folder, CONDITIONS)


def check_still_current(folder: Path, inputs: dict[str, Any]) -> None:
    """A repeated sweep may pass over a finished job only if running it again would measure the same thing."""
    _require_same(folder, read_record(folder / RESULTS), inputs | {"scoring_version": SCORING_VERSION})


@contextmanager
def claimed(folder: Path, conditions: dict[str, Any]) -> Iterator[None]:
    """Work in the folder, provided that any samples in it were made under these conditions."""
    check_out(folder)
    conditions = {"format_version": FORMAT_VERSION, **conditions}
    with locked(folder):
        if read_samples(folder):
            what_ran = {key: value for key, value in conditions.items() if key not in DESCRIPTIVE}
            _require_same(folder, read_record(folder / CONDITIONS), what_ran)
        write_json(folder / CONDITIONS, conditions)
        yield


def _require_same(folder: Path, held: dict[str, Any], wanted: dict[str, Any]) -> None:
    differing = differing_keys(held, wanted)
    if {"prompt_version", "scoring_version"}.intersection(differing):
        raise BitMTPError(
            f"{folder} already holds an evaluation by another version of BitMTP, whose prompts or scoring differ; "
            "finish it with that version, or choose another out="
        )
    if differing:
        raise BitMTPError(
            f"{folder} already holds an evaluation with another {', '.join(differing)}; choose another out="
        )


def read_record(path: Path) -> dict[str, Any]:
    """Conditions or results, in today's format."""
    record = read_json(path)
    if record.get("format_version") == 1:
        record = VERSION_1_LACKS | record | {"format_version": 2}
    if record.get("format_version") == 2:
        counted = {"samples": record.get("n")} | ({"scoring_version": 1} if "score" in record else {})
        record = VERSION_2_LACKS | counted | record | {"format_version": 3}
    if record.get("format_version") == 3:
        record = VERSION_3_LACKS | record | {"format_version": FORMAT_VERSION}
    check_version(record, FORMAT_VERSION, path)
    if "mode" in record:
        record["mode"] = {"source": "masks"} | record["mode"]  # before 0.6, drafts had no other
    return record


def is_lossy(record: dict[str, Any]) -> bool:
    return record["mode"]["threshold"] is not None


def is_outdated(record: dict[str, Any]) -> bool:
    return record["prompt_version"] < PROMPT_VERSION or record.get("scoring_version", SCORING_VERSION) < SCORING_VERSION


def metric_name(record: dict[str, Any]) -> str | None:
    """What its score measures, if that is not a percentage."""
    if record.get("percent", True):
        return None
    metrics = record.get("metrics", {})
    # Format 2 and tasks of one's own do not name it, but list it among their metrics.
    listed = (key for key, value in metrics.get(record["task"], metrics).items() if value == record["score"])
    return record.get("resolved", {}).get("metric") or next(listed, "raw score").partition(",")[0]


def why_partial(record: dict[str, Any]) -> str:
    """Why its items are not the whole published task; empty if they are."""
    count, limit, size = record["n"], record["limit"], SIZES.get(record["task"])
    if limit and limit <= count != size:
        return f"limit={limit}"
    if size and count != size:
        return f"{count:,} items where the task has {size:,}"
    return ", ".join(f"{name} is not the published file" for name in record["altered_files"])


def installed_versions() -> dict[str, str]:
    return {name: found.version for name in PACKAGES for found in islice(distributions(name=name), 1)}


def read_samples(folder: Path) -> list[Sample]:
    """In the task's order. A last line without an end is one that a killed run left unfinished."""
    path, samples = folder / SAMPLES, {}
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            sample = json.loads(line)
            samples[sample["index"]] = sample
        except (ValueError, TypeError, KeyError):
            raise BitMTPError(f"line {number} of {path} is not a sample") from None
    return [samples[index] for index in sorted(samples)]


def write_samples(folder: Path, samples: list[Sample]) -> None:
    with staged(folder / SAMPLES) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(sample) + "\n" for sample in samples)


def append_samples(folder: Path, samples: Iterable[Sample]) -> None:
    with (folder / SAMPLES).open("a", buffering=1, encoding="utf-8") as file:
        for sample in samples:
            file.write(json.dumps(sample) + "\n")


def find_evaluations(folder: Path) -> list[Path]:
    """Finished or not, at any depth."""
    if found := folders_with([folder], CONDITIONS, RESULTS):
        return found
    raise BitMTPError(f"{folder} holds no evaluation")
