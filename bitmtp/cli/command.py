"""What the commands share: Hydra's set-up and checked settings."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import hydra
from huggingface_hub.utils import disable_progress_bars
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from bitmtp.cli.arguments import hydra_arguments
from bitmtp.cli.errors import plain_errors
from bitmtp.cli.help import help_text
from bitmtp.cli.sweeps import JobFailed, current_sweep, sweep_job
from bitmtp.errors import BitMTPError
from bitmtp.schema import Schema
from bitmtp.text import escape_terminal

Settings = TypeVar("Settings", bound=Schema)
GC_THRESHOLD = 20_000  # new objects between collections; at the default, collecting takes a quarter of start-up


def run_command(config_name: str, schema: type[Settings], run: Callable[[Settings], None]) -> None:
    """Call `run` with the checked settings of each job. A sweep carries on past a failed job, then fails."""
    gc.set_threshold(GC_THRESHOLD)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    OmegaConf.register_new_resolver("help", lambda _root_: help_text(config_name, _root_), replace=True)
    OmegaConf.register_new_resolver("or", lambda value, default: value or default, replace=True)

    def job(config: DictConfig) -> None:
        """A launcher may run this in another process, on another machine."""
        quieten_libraries()
        sweep = current_sweep()
        with sweep_job(sweep) if sweep else plain_errors():  # raised, an error would get a second line from Hydra
            if sweep and "out" in config:
                config = cast(DictConfig, OmegaConf.merge(config, {"out": HydraConfig.get().runtime.output_dir}))
            run(schema.model_validate(OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))

    with plain_errors():
        sys.argv = [sys.argv[0], *hydra_arguments(sys.argv[1:])]
        try:
            hydra.main(config_path="pkg://bitmtp.configs", config_name=config_name, version_base="1.3")(job)()
        except JobFailed as first:
            raise BitMTPError(first.with_the_others()) from None


def note(text: str) -> None:
    """To standard error, so that standard output holds only the result."""
    print(escape_terminal(text), file=sys.stderr)


def quieten_libraries() -> None:
    log = logging.getLogger("bitmtp")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        disable_progress_bars()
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
