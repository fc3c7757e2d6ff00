"""What the commands share: Hydra's set-up, checked settings, and errors in one line."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import require_unused
from bitmtp.schema import Schema

Settings = TypeVar("Settings", bound=Schema)
BAD_INPUT = (BitMTPError, ValidationError, HydraException, OmegaConfBaseException, OSError)


def run_command(config_name: str, schema: type[Settings], run: Callable[[Settings], None]) -> None:
    """Call `run` with the checked settings of each job. A sweep carries on past bad input, then fails."""
    failed_jobs: dict[str, list[str]] = {}

    def job(config: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        in_sweep = hydra_config.mode == RunMode.MULTIRUN
        if in_sweep and "out" in config:
            config.out = hydra_config.runtime.output_dir
        try:
            run(schema.model_validate(OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))
        except BAD_INPUT as error:
            if not in_sweep:
                _exit_with(error)  # raised, it would get a second line from Hydra
            failed_jobs.setdefault(one_line(error), []).append(str(hydra_config.job.num))

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    _quieten_libraries()
    with plain_errors():
        hydra.main(config_path="pkg://bitmtp.configs", config_name=config_name, version_base="1.3")(job)()
        if failed_jobs:
            raise BitMTPError("; ".join(f"job {', '.join(jobs)}: {cause}" for cause, jobs in failed_jobs.items()))


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except BAD_INPUT as error:
        _exit_with(error)
    except KeyboardInterrupt:
        sys.exit(130)


class GuardSweepFolder(Callback):
    """Hydra writes to a sweep's folder before any job runs."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with plain_errors():
            require_unused(Path(config.hydra.sweep.dir))


def _exit_with(error: Exception) -> NoReturn:
    sys.exit(f"error: {one_line(error).partition(' Config search path:')[0]}")


def _quieten_libraries() -> None:
    log = logging.getLogger("bitmtp")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO)
    for name in ("HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")  # it logs the errors that we report
    for name in (
        "lightning.pytorch.utilities",
        "lightning.pytorch.accelerators",
        "lightning.fabric.utilities",
        "lm_eval",
    ):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "`gradient_checkpointing_enable`")  # its successor is not in Transformers 5.17
