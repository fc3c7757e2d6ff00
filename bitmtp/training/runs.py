"""A training run's folder: run.json, the model, and the resume checkpoint with latents and optimiser state."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import check_version, read_json, require_unused, write_json
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.training.settings import TrainSettings

if TYPE_CHECKING:
    from torch import Tensor

    from bitmtp.models.checkpoint import Checkpoint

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
    if record["finished"] or record["settings"] != _described(settings):
        kind = "a finished run" if record["finished"] else "a run with other settings"
        raise BitMTPError(f"{settings.out} already holds {kind}; choose another out=")


def record_run(settings: TrainSettings, finished: bool, **facts: Any) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "finished": finished,
        **facts,
        "settings": _described(settings),
    }
    write_json(settings.out / RECORD, record)
    if finished:
        FINISHED_RUNS.parent.mkdir(exist_ok=True)
        with FINISHED_RUNS.open("a") as file:
            print(settings.out.resolve(), file=file)


def newest_finished_model() -> Path | None:
    runs = FINISHED_RUNS.read_text().splitlines() if FINISHED_RUNS.exists() else []
    models = (Path(run, MODEL_FOLDER) for run in reversed(runs))
    return next((model for model in models if model.is_dir() and read_json(model.parent / RECORD)["finished"]), None)


def latents_beside(checkpoint: "Checkpoint") -> "dict[str, Tensor] | None":
    """The latents of the run that wrote this model folder, if it still has them."""
    import torch

    folder = checkpoint.source.folder.resolve()
    path = folder.parent / RESUME
    if folder.name != MODEL_FOLDER or not path.is_file():
        return None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # the archive reader and the unpickler each have their own
        raise BitMTPError(f"{path} is damaged: {one_line(error)[:200]}") from error
    check_version(saved, FORMAT_VERSION, path)
    return {name.removeprefix("network."): tensor for name, tensor in saved["state_dict"].items()}


def _described(settings: TrainSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"out"})
