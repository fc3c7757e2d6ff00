"""Weights & Biases runs. Nothing leaves the machine unless `offline` is turned off."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from bitmtp.errors import BitMTPError, one_line
from bitmtp.schema import Schema


class LoggerSettings(Schema):
    name: Literal["csv", "wandb"]
    project: str | None = None
    entity: str | None = None
    offline: bool = True


@contextmanager
def wandb_run(settings: LoggerSettings, folder: Path, job_type: str, config: dict[str, Any]) -> Iterator[Any]:
    """A run kept under `folder`, or None. Closing it records its true exit status, and keeps the next job out."""
    if settings.name != "wandb":
        yield None
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would report even when offline
    import wandb

    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        run = wandb.init(
            settings.entity,
            settings.project,
            folder,
            name=f"{folder.parent.name}/{folder.name}",
            group=folder.parent.name,
            job_type=job_type,
            config=config,
            mode="offline" if settings.offline else "online",
            # Polling the GPU would disturb an evaluation's timings.
            settings=wandb.Settings(silent=settings.offline, console="off", x_disable_stats=job_type != "train"),
        )
    except wandb.Error as error:
        raise BitMTPError(f"cannot start a W&B run: {one_line(error)}") from error
    status = 1
    try:  # `with run` would print a traceback for bad input
        yield run
        status = 0
    finally:
        run.finish(status)
