"""A sweep's folder. Its jobs may run on other machines, so what they share is written there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from bitmtp.cli.errors import BAD_INPUT, plain_errors
from bitmtp.errors import AlreadyDone, BitMTPError, one_line
from bitmtp.files import check_version, job_order, read_json, require_unused, user_path, write_json
from bitmtp.text import escape_terminal
from bitmtp.training import runs

FORMAT_VERSION = 2
RECORD = "sweep.json"
MODEL_PATH = "model.path="


class Sweep(NamedTuple):
    folder: Path
    newest_model: str | None  # when it began: a run that finishes later must not change its jobs' model


class ClaimSweepFolder(Callback):
    """The folder must be unused, or hold this very sweep or one that came to nothing. Hydra writes there first.

    A `model.path` that names a folder of training runs becomes a sweep over them.
    """

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        path, overrides = Path(config.hydra.sweep.dir, RECORD), list(config.hydra.overrides.task)
        command = [config.hydra.job.config_name, *(text for text in overrides if not text.startswith("out="))]
        with plain_errors():
            record = _earlier_record(path, command) or {"newest_model": _newest_model()}
            # Models that have finished since go last and vary slowest, so that earlier jobs keep their numbers.
            models = list(dict.fromkeys([*record.get("models", []), *_swept_models(overrides)]))
            write_json(path, record | {"format_version": FORMAT_VERSION, "command": command, "models": models})
        if models:
            others = [text for text in overrides if not text.startswith(MODEL_PATH)]
            choices = ",".join(QuotedString(model, Quote.double).with_quotes() for model in models)
            with read_write(config.hydra):
                config.hydra.overrides.task = [MODEL_PATH + choices, *others]


def _earlier_record(path: Path, command: list[str]) -> dict[str, Any] | None:
    """This sweep's, if it has been run before."""
    if not path.is_file():
        require_unused(path.parent, RECORD)
        return None
    if (record := read_json(path)).get("format_version") != 1:  # which lacks only `models`
        check_version(record, FORMAT_VERSION, path)
    if record["command"] in (command, _without_data_dir(command)):
        return record
    if not _came_to_nothing(path.parent):
        raise BitMTPError(f"{path.parent} already holds another sweep; choose another out=")
    for note in path.parent.glob("*.failed"):
        note.unlink()
    return None


def _newest_model() -> str | None:
    newest = runs.newest_finished_model()
    return str(newest) if newest else None


def holds_runs(folder: Path) -> bool:
    """Whether it is a training sweep or another folder of runs, and not itself a model."""
    with suppress(OSError):  # the command says later what is wrong with the path
        is_model = any(any(folder.glob(pattern)) for pattern in (runs.RECORD, "config.json", "*.gguf"))
        return not is_model and bool(_jobs_in(folder))
    return False


def _jobs_in(folder: Path) -> list[Path]:
    started = {path.parent for path in folder.glob(f"*/{runs.RECORD}")}
    return sorted(started | {note.with_suffix("") for note in folder.glob("[0-9]*.failed")}, key=job_order)


def _swept_models(overrides: list[str]) -> list[str]:
    """The choices of `model.path`, with each folder of runs replaced by its finished ones. Empty if none is such."""
    given = OverridesParser.create().parse_overrides([text for text in overrides if text.startswith(MODEL_PATH)])
    if not given:
        return []
    choices = given[-1].sweep_iterator() if given[-1].is_discrete_sweep() else [given[-1].value()]
    names = [choice.text if isinstance(choice, QuotedString) else str(choice) for choice in choices]
    if not any(holds_runs(user_path(name)) for name in names):
        return []
    return [model for name in names for model in (_finished_runs(name) if holds_runs(user_path(name)) else [name])]


def _finished_runs(folder: str) -> list[str]:
    finished = {str(Path(folder, job.name)): runs.is_finished(job) for job in _jobs_in(user_path(folder))}
    if not any(finished.values()):
        raise BitMTPError(f"{folder} holds no finished training run")
    if left_out := [run for run, done in finished.items() if not done]:
        print(escape_terminal(f"Left out, as their training has not finished: {', '.join(left_out)}"), flush=True)
    return [run for run, done in finished.items() if done]


def _without_data_dir(overrides: list[str]) -> list[str]:
    """Adding one is the cure for jobs that could not fetch their task."""
    return [text for text in overrides if not text.startswith("data_dir=") or "," in text]


def _came_to_nothing(folder: Path) -> bool:
    return any(folder.glob("*.failed")) and not any(folder.glob("[0-9]*/*"))


def current_sweep() -> Sweep | None:
    if not HydraConfig.initialized() or HydraConfig.get().mode != RunMode.MULTIRUN:
        return None
    folder = Path(HydraConfig.get().sweep.dir)
    return Sweep(folder, read_json(folder / RECORD)["newest_model"])


class JobFailed(Exception):
    """Raised with the sweep's folder. Hydra runs every job, then raises the first failure alone."""

    def with_the_others(self) -> str:
        jobs: dict[str, list[str]] = {}
        for note in sorted(Path(self.args[0]).glob("*.failed"), key=job_order):
            jobs.setdefault(note.read_text("utf-8").strip(), []).append(note.stem)
        return "; ".join(f"job {', '.join(numbers)}: {cause}" for cause, numbers in jobs.items())


@contextmanager
def sweep_job(sweep: Sweep) -> Iterator[None]:
    number = HydraConfig.get().job.num
    note = sweep.folder / f"{number}.failed"
    note.unlink(missing_ok=True)
    try:
        yield
    except AlreadyDone:
        print(f"Job {number} had already finished")
    except Exception as error:
        note.write_text(one_line(error) + "\n", "utf-8")
        if isinstance(error, BAD_INPUT):
            raise JobFailed(str(sweep.folder)) from error
        raise
