"""A training run's folder, and its record in run.json. Light to import, since other commands look runs up."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from bitmtp.data.settings import AUTO
from bitmtp.errors import AlreadyDone, BitMTPError, one_line
from bitmtp.files import check_version, locked, read_json, remove_drafts, require_unused, write_json
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.quant.scheme import Quantization
from bitmtp.schema import Schema
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
FORMAT_VERSION = 3
RECORD, RESUME, BEST_FOLDER = "run.json", "resume.ckpt", "best"
FINISHED_RUNS = Path("runs/finished.txt")  # under the working directory, wherever the runs themselves are
NOT_STORED = {"out", "new_out", "dry_run"}
# A run resumes only with the same settings in these groups, and the same seed...
DECIDING = ("model", "data", "objective", "trainer")
# ...except for these, which change how it is carried out, and not what it computes.
MAY_CHANGE = {
    "model": {"default_data", "default_trainer"},
    "trainer": {
        "strategy", "devices", "micro_batch_rows", "gradient_checkpointing", "compile", "log_every", "validate_every",
        "checkpoint_every", "checkpoint_minutes",
    },
}  # fmt: skip
# What a command that was written for formats 1 and 2 now means by the settings that it cannot name.
DATA_SETTINGS_ADDED: dict[str, Any] = {"columns": {}, "limit": None, "revision": None, "validation": AUTO}


class Inputs(Schema):
    """What a run read, so that it resumes on the same. The defaults describe a run of format 1 or 2."""

    data_version: str | None = None
    data_commits: list[str | None] | None = None  # for each corpus, then for `data.validation`'s
    sample_seed: int | None = None  # for `data.limit`; None takes the first records
    held_out: int = 0  # examples taken from the training data
    model_commit: str | None = None
    model_hash: str | None = None
    quantization: Quantization | None = None
    examples: int | None = None  # to train on
    rendering: int = 1  # the version of the rules that made them


class UnfinishedRun(NamedTuple):
    folder: Path
    inputs: Inputs


def unfinished_runs(settings: TrainSettings) -> list[UnfinishedRun]:
    """Those that these settings could resume: the one in `out` or, where the user named none, any beside it."""
    if settings.out != settings.new_out:
        return [run] if (run := check_out(settings.out, settings)) else []
    runs = []
    for checkpoint in sorted(settings.out.parent.glob(f"*/{RESUME}"), reverse=True):
        with suppress(BitMTPError):  # it has other settings, has finished, or is under way
            if run := check_out(checkpoint.parent, settings):
                runs.append(run)
    return runs


def read_run(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if record.get("format_version") not in (1, 2):
        check_version(record, FORMAT_VERSION, folder / RECORD)
    return record


def check_out(folder: Path, settings: TrainSettings) -> UnfinishedRun | None:
    """The folder must be unused, or hold a run with these settings that is unfinished and not under way."""
    path = folder / RECORD
    if not path.is_file():
        require_unused(folder, RECORD)
        return None
    record = read_run(folder)
    try:
        held, wanted = _deciding(_stored_settings(record, settings)), _deciding(settings)
        inputs = Inputs(**{key: record[key] for key in Inputs.model_fields if key in record})
    except ValidationError as error:
        raise BitMTPError(f"cannot read the settings in {path}: {one_line(error)}") from error
    differing = ", ".join(key for key in wanted if held[key] != wanted[key])
    if record["finished"]:
        raise (BitMTPError if differing else AlreadyDone)(f"{folder} already holds a finished run; choose another out=")
    if differing:
        raise BitMTPError(f"{folder} already holds a run with other settings ({differing}); choose another out=")
    with locked(folder):
        return UnfinishedRun(folder, inputs)


@contextmanager
def claimed(settings: TrainSettings) -> Iterator[None]:
    """The run's folder, for this process alone."""
    check_out(settings.out, settings)  # tokenising may have taken hours
    settings.out.mkdir(parents=True, exist_ok=True)
    with locked(settings.out):
        for name in (RECORD, RESUME, MODEL_FOLDER, BEST_FOLDER):
            remove_drafts(settings.out / name)
        yield


def record_run(settings: TrainSettings, finished: bool, **facts: Any) -> None:
    stored = settings.model_dump(mode="json", exclude=NOT_STORED)
    write_json(
        settings.out / RECORD, {"format_version": FORMAT_VERSION, "finished": finished, **facts, "settings": stored}
    )
    if finished:
        try:
            FINISHED_RUNS.parent.mkdir(exist_ok=True)
            with FINISHED_RUNS.open("ab") as file:
                file.write(os.fsencode(f"{settings.out}\n"))
        except OSError as error:  # the working directory may be read-only, and the run itself is safe
            log.warning(f"Other commands will need model.path={settings.out} to find this run: {one_line(error)}")


def newest_finished_model() -> Path | None:
    runs = os.fsdecode(FINISHED_RUNS.read_bytes()).splitlines() if FINISHED_RUNS.exists() else []
    for run in map(Path, reversed(runs)):  # some may have been deleted or begun anew since
        if is_finished(run):
            return run / MODEL_FOLDER
    return None


def is_finished(folder: Path) -> bool:
    return (folder / RECORD).is_file() and bool(read_json(folder / RECORD).get("finished"))


def training_of(model_folder: Path) -> dict[str, Any] | None:
    """`describe_training` of the run that holds this model. A model opens even where that record does not."""
    folder = model_folder.resolve()
    with suppress(BitMTPError, KeyError):
        if folder.name in (MODEL_FOLDER, BEST_FOLDER):
            return describe_training(read_run(folder.parent)) | {"best": folder.name == BEST_FOLDER}
    return None


def describe_training(record: dict[str, Any]) -> dict[str, Any]:
    """What reports need of a run's record to name its model, pool its seeds and find its starting model."""
    stored = record["settings"]
    settings = dict(_flattened({group: stored.get(group, {}) for group in (*DECIDING, "callbacks")}))
    settings["trainer.learning_rate"] = record["learning_rate"]  # what a null stood for
    for key, value in settings.items():
        # Results get shared, and text for a user's own class may be an API key.
        if key.startswith(("callbacks.", "objective.options.")) and not isinstance(value, int | float | None):
            settings[key] = f"#{hashlib.sha256(str(value).encode()).hexdigest()[:6]}"
    return {
        "finished": record["finished"],
        "seed": stored["seed"],
        "start_hash": record.get("model_hash"),
        "data_version": record.get("data_version"),
        "settings": {key: value for key, value in settings.items() if not key.startswith("model.default_")},
    }


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _stored_settings(record: dict[str, Any], command: TrainSettings) -> TrainSettings:
    """What may change comes from the command, so an older record need not have it."""
    stored, given = record.get("settings", {}), command.model_dump()
    groups = {name: {key: given[name][key] for key in keys} for name, keys in MAY_CHANGE.items()}
    groups["data"] = DATA_SETTINGS_ADDED
    return TrainSettings(**given | stored | {name: added | stored.get(name, {}) for name, added in groups.items()})


def _deciding(settings: TrainSettings) -> dict[str, Any]:
    groups = settings.with_recipe().model_dump(mode="json", include=set(DECIDING))
    return {"seed": settings.seed} | {
        f"{name}.{key}": value
        for name, group in groups.items()
        for key, value in group.items()
        if key not in MAY_CHANGE.get(name, ())
    }
