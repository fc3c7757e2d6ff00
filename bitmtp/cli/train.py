"""`bitmtp-train`, or `python train.py`."""

from bitmtp.cli.command import run_command
from bitmtp.models.source import locate
from bitmtp.training.runs import check_out
from bitmtp.training.settings import TrainSettings


def run(settings: TrainSettings) -> None:
    check_out(settings)
    source = locate(settings.model.path, settings.model.revision) if settings.model.path else None
    from bitmtp.training.train import train

    train(settings, source)


def main() -> None:
    run_command("train", TrainSettings, run)
