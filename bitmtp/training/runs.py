"""A training run's folder: run.json, the model, and the resume checkpoint with latents and optimiser state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bitmtp.errors import AlreadyDone, BitMTPError, one_line
from bitmtp.files import check_version, locked, read_json, remove_drafts, require_unused, write_json
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.training.settings import TrainSettings

FORMAT_VERSION = 2
RECORD, RESUME = "run.json", "resume.ckpt"
FINISHED_RUNS = Path("runs/finished.txt")  # under the working directory, wherever the runs themselves are
NOT_STORED = {"out", "new_out", "dry_run"}
VERSION_1_LACKS: dict[str, dict[str, Any]] = {
    "model": {"default_trainer": None},
    "data": {"columns": {}, "limit": None},
    "trainer": {"strategy": "single", "devices": None, "compile": None},
}
# These change how a run is carried out, and not what it computes, so it may resume with others.
MAY_CHANGE = {
    "model": {"default_data", "default_trainer"},
    "trainer": {
        "strategy", "devices", "micro_batch_rows", "gradient_checkpointing", "compile", "log_every", "checkpoint_every",
    },
}  # fmt: skip


def check_out(settings: TrainSettings, data_version: str | None = None) -> None:
    """The folder must be unused, or hold this very run, unfinished."""
    path = settings.out / RECORD
    if not path.is_file():
        return require_unused(settings.out)
    record = read_json(path)
    held, wanted = _deciding(_stored_settings(record, path)), _deciding(settings)
    differing = ", ".join(key for key in wanted if held[key] != wanted[key])
    if record["finished"]:
        error = BitMTPError if differing else AlreadyDone
        raise error(f"{settings.out} already holds a finished run; choose another out=")
    if differing:
        raise BitMTPError(f"{settings.out} already holds a run with other settings ({differing}); choose another out=")
    if data_version and record.get("data_version", data_version) != data_version:
        raise BitMTPError(f"the data has changed since the run in {settings.out} began; choose another out=")


@contextmanager
def claimed(settings: TrainSettings, data_version: str) -> Iterator[Path]:
    """The run's folder, for this process alone. Where the user named none, an unfinished twin comes first."""
    with ExitStack() as stack:

        def claim(out: Path) -> Path:
            check_out(settings.model_copy(update={"out": out}), data_version)
            out.mkdir(parents=True, exist_ok=True)
            if not (out / RECORD).is_file():  # before the lock, so that the folder is never just someone's files
                record_run(settings.model_copy(update={"out": out}), finished=False)
            stack.enter_context(locked(out))
            for name in (RECORD, RESUME, MODEL_FOLDER):
                remove_drafts(out / name)
            return out

        def twin() -> Path | None:
            for checkpoint in sorted(settings.out.parent.glob(f"*/{RESUME}"), reverse=True):
                with suppress(BitMTPError):
                    return claim(checkpoint.parent)
            return None

        yield (settings.out == settings.new_out and twin()) or claim(settings.out)


def record_run(settings: TrainSettings, finished: bool, **facts: Any) -> None:
    stored = settings.model_dump(mode="json", exclude=NOT_STORED)
    write_json(
        settings.out / RECORD, {"format_version": FORMAT_VERSION, "finished": finished, **facts, "settings": stored}
    )
    if finished:
        FINISHED_RUNS.parent.mkdir(exist_ok=True)
        with FINISHED_RUNS.open("a") as file:
            print(settings.out, file=file)


def newest_finished_model() -> Path | None:
    runs = FINISHED_RUNS.read_text().splitlines() if FINISHED_RUNS.exists() else []
    for run in map(Path, reversed(runs)):  # some may have been deleted or begun anew since
        if (run / RECORD).is_file() and read_json(run / RECORD)["finished"]:
            return run / MODEL_FOLDER
    return None


def _stored_settings(record: dict[str, Any], path: Path) -> TrainSettings:
    stored = record.get("settings", {})
    if record.get("format_version") == 1:
        stored = stored | {group: lacking | stored[group] for group, lacking in VERSION_1_LACKS.items()}
    else:
        check_version(record, FORMAT_VERSION, path)
    try:
        return TrainSettings(**stored, out=path.parent, new_out=path.parent, dry_run=False)
    except ValidationError as error:
        raise BitMTPError(f"cannot read the settings in {path}: {one_line(error)}") from error


def _deciding(settings: TrainSettings) -> dict[str, Any]:
    groups = settings.with_recipe().model_dump(mode="json", include={"model", "data", "objective", "trainer"})
    return {"seed": settings.seed} | {
        f"{name}.{key}": value
        for name, group in groups.items()
        for key, value in group.items()
        if key not in MAY_CHANGE.get(name, ())
    }
