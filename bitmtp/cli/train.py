"""`bitmtp-train`, or `python train.py`."""

import os

from bitmtp.cli.command import quieten_libraries, run_command
from bitmtp.models.source import locate
from bitmtp.training.runs import check_out
from bitmtp.training.settings import TrainSettings


def run(settings: TrainSettings) -> None:
    for corpus in settings.with_recipe().data.corpora():
        corpus.file()  # a wrong path fails here, before any slow import
    if not settings.dry_run:
        check_out(settings)
    source = locate(settings.model.path, settings.model.revision) if settings.model.path else None
    from bitmtp.training.train import train

    train(settings, source, quieten_libraries)


def main() -> None:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # micro-batches of all sizes fragment it
    run_command("train", TrainSettings, run)
