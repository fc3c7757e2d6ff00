"""A sweep's folder. Its jobs may run on other machines, so what they share is written there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from bitmtp.cli.errors import BAD_INPUT, plain_errors
from bitmtp.errors import AlreadyDone, BitMTPError, one_line
from bitmtp.files import check_version, read_json, require_unused, write_json
from bitmtp.training.runs import newest_finished_model

FORMAT_VERSION = 1
RECORD = "sweep.json"


class Sweep(NamedTuple):
    folder: Path
    newest_model: str | None  # when it began: a run that finishes later must not change its jobs' model


class ClaimSweepFolder(Callback):
    """The folder must be unused, or hold this very sweep or one that came to nothing. Hydra writes there first."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        path = Path(config.hydra.sweep.dir, RECORD)
        command = [config.hydra.job.config_name, *(o for o in config.hydra.overrides.task if not o.startswith("out="))]
        with plain_errors():
            if path.is_file():
                check_version(record := read_json(path), FORMAT_VERSION, path)
                if record["command"] in (command, _without_data_dir(command)):
                    return write_json(path, record | {"command": command})
                if not _came_to_nothing(path.parent):
                    raise BitMTPError(f"{path.parent} already holds another sweep; choose another out=")
                for note in path.parent.glob("*.failed"):
                    note.unlink()
            else:
                require_unused(path.parent, RECORD)
            newest = newest_finished_model()
            write_json(
                path, {"format_version": FORMAT_VERSION, "command": command, "newest_model": newest and str(newest)}
            )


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
        for note in sorted(Path(self.args[0]).glob("*.failed"), key=lambda note: (len(note.name), note)):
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
