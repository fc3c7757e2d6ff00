"""Where a run's metrics go."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from bitmtp.tracking import wandb_run
from bitmtp.training.settings import TrainSettings


@contextmanager
def open_loggers(settings: TrainSettings) -> Iterator[list[Logger]]:
    csv = CSVLogger(settings.out, name="logs", flush_logs_every_n_steps=1)
    with wandb_run(settings.logger, settings.out, "train", settings.model_dump(mode="json")) as run:
        if run:  # Lightning does this only for the runs that it starts
            run.define_metric("*", step_metric="trainer/global_step")
        yield [csv, WandbLogger(experiment=run, save_dir=settings.out)] if run else [csv]
