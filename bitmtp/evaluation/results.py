"""An evaluation's folder: its conditions, its samples as they finish, and at last its results."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bitmtp.errors import AlreadyDone, BitMTPError
from bitmtp.evaluation.task import Sample
from bitmtp.files import check_version, locked, read_json, require_unused, staged, write_json

FORMAT_VERSION = 2
CONDITIONS, SAMPLES, RESULTS = "evaluation.json", "samples.jsonl", "results.json"
# Version 1 had no evaluation.json, ran greedily at batch 1, and did not record the rest.
VERSION_1_LACKS = {
    "batch_size": 1,
    "sampling": None,
    "runtime": {"width_kernels": True, "graphs": True, "device_step": True},
    "percent": True,
    **dict.fromkeys(["revision", "weights_hash", "stage", "shape", "data_hash", "limit"]),
}


def check_out(folder: Path) -> None:
    """The folder must be unused, or hold an unfinished evaluation."""
    if (folder / RESULTS).is_file():
        raise AlreadyDone(f"{folder} already holds a finished evaluation; choose another out=")
    if not (folder / CONDITIONS).is_file():
        require_unused(folder, CONDITIONS)


@contextmanager
def claimed(folder: Path, conditions: dict[str, Any]) -> Iterator[None]:
    """Work in the folder, provided that any samples in it were made under these conditions."""
    check_out(folder)
    conditions = json.loads(json.dumps({"format_version": FORMAT_VERSION, **conditions}))
    with locked(folder):
        held = read_record(folder / CONDITIONS) if read_samples(folder) else conditions
        if differing := ", ".join(key for key in conditions if held.get(key) != conditions[key]):
            raise BitMTPError(f"{folder} already holds an evaluation with another {differing}; choose another out=")
        write_json(folder / CONDITIONS, conditions)
        yield


def read_record(path: Path) -> dict[str, Any]:
    """Conditions or results, in today's format."""
    record = read_json(path)
    if record.get("format_version") == 1:
        record = VERSION_1_LACKS | record | {"format_version": FORMAT_VERSION}
    check_version(record, FORMAT_VERSION, path)
    if "mode" in record:
        record["mode"] = {"source": "masks"} | record["mode"]  # before 0.6, drafts had no other
    return record


def is_lossy(record: dict[str, Any]) -> bool:
    return record["mode"]["threshold"] is not None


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
    with staged(folder / SAMPLES) as draft, draft.open("w") as file:
        file.writelines(json.dumps(sample) + "\n" for sample in samples)


def append_samples(folder: Path, samples: Iterable[Sample]) -> None:
    with (folder / SAMPLES).open("a", buffering=1) as file:
        for sample in samples:
            file.write(json.dumps(sample) + "\n")


def find_evaluations(folder: Path) -> list[Path]:
    """Finished or not, at any depth."""
    found = {path.parent for name in (CONDITIONS, RESULTS) for path in folder.rglob(name)}
    if not found:
        raise BitMTPError(f"{folder} holds no evaluation")
    return sorted(found, key=lambda path: [(len(part), part) for part in path.parts])  # job 2 before job 10
