"""`bitmtp-train`, or `python train.py`."""

import os
from typing import Any

from hydra.utils import instantiate

from bitmtp.cli.command import quieten_libraries, run_command
from bitmtp.data.paths import local_files
from bitmtp.files import require_writable
from bitmtp.schema import look_in_working_directory
from bitmtp.training.runs import check_out
from bitmtp.training.settings import TrainSettings


def run(settings: TrainSettings) -> None:
    data = settings.with_recipe().data
    for corpus in filter(None, [*data.corpora(), data.validation_corpus()]):
        local_files(corpus)  # a wrong path fails here, before any slow import
    if not settings.dry_run:
        check_out(settings.out, settings)
        require_writable(settings.out)
    from bitmtp.training.train import train

    train(settings, quieten_libraries, _make_callback)


def _make_callback(config: dict[str, Any]) -> object:
    look_in_working_directory(str(config.get("_target_")))
    return instantiate(config, _convert_="all")


def main() -> None:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # micro-batches of all sizes fragment it
    run_command("train", TrainSettings, run)
