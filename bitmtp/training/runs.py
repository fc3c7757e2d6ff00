"""A training run's folder: run.json, the model, and the resume checkpoint with latents and optimiser state."""

from pathlib import Path
from typing import Any

from bitmtp.errors import AlreadyDone, BitMTPError
from bitmtp.files import check_version, read_json, require_unused, write_json
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.training.settings import TrainSettings

FORMAT_VERSION = 1
RECORD, RESUME = "run.json", "resume.ckpt"
FINISHED_RUNS = Path("runs/finished.txt")  # under the working directory, wherever the runs themselves are


def check_out(settings: TrainSettings) -> None:
    """The folder must be unused, or hold this very run, unfinished."""
    path = settings.out / RECORD
    if not path.is_file():
        return require_unused(settings.out)
    record = read_json(path)
    check_version(record, FORMAT_VERSION, path)
    same = record["settings"] | {"logger": None} == _described(settings) | {"logger": None}
    if record["finished"] or not same:
        kind = "a finished run" if record["finished"] else "a run with other settings"
        raise (AlreadyDone if same else BitMTPError)(f"{settings.out} already holds {kind}; choose another out=")


def record_run(settings: TrainSettings, finished: bool, **facts: Any) -> None:
    record = {"format_version": FORMAT_VERSION, "finished": finished, **facts, "settings": _described(settings)}
    write_json(settings.out / RECORD, record)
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


def _described(settings: TrainSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"out"})
