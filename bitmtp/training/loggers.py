"""Where a run's metrics go."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from bitmtp.training.settings import TrainSettings


@contextmanager
def open_logger(settings: TrainSettings) -> Iterator[Logger]:
    chosen, out = settings.logger, settings.out
    if chosen.name == "csv":
        yield CSVLogger(out, name="logs", flush_logs_every_n_steps=1)
        return
    logger = WandbLogger(out.name, out, offline=chosen.offline, project=chosen.project)
    # Closing the run records its true exit status, and keeps a sweep's next job out of it.
    with logger.experiment as run:
        run.config.update(settings.model_dump(mode="json"))
        yield logger
