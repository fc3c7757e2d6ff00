"""Steps and checkpoints, from wherever the run stands to its end."""

import logging
import math

from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

from bitmtp.data.steps import Steps
from bitmtp.errors import BitMTPError
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.training.learner import Learner
from bitmtp.training.metrics import Metrics
from bitmtp.training.resume import read_progress, write_progress
from bitmtp.training.schedule import Schedule
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)


def fit(
    learner: Learner, steps: Steps, schedule: Schedule, settings: TrainSettings, loggers: list[Logger]
) -> dict[str, float]:
    """Returns the last metrics. Weights are saved only once a further batch has shown them to be sound."""
    done = saved = _resume(learner, settings)
    if done and learner.plan.compile:
        learner.rehearse(steps[0])
    on_gpu = learner.plan.device.type == "cuda"
    loader: DataLoader = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        sampler=range(done, schedule.steps + 1),
        num_workers=int(on_gpu),
        pin_memory=on_gpu,
        multiprocessing_context="fork" if on_gpu else None,
    )
    metrics = Metrics(learner.latents, loggers, settings.trainer.log_every, range(done, schedule.steps))
    with metrics.bar:
        for step, data in enumerate(loader, done):
            last = step == schedule.steps
            tally, norm = learner.find_gradient(data._replace(micro_batches=data.micro_batches[: 1 if last else None]))
            if math.isnan(norm):
                kept = f" {settings.out} holds the weights after step {saved:,}." if saved else ""
                raise BitMTPError(
                    f"the loss or its gradient is not finite after step {step:,}.{kept} Lower trainer.learning_rate"
                )
            if last or (step > done and step % settings.trainer.checkpoint_every == 0):
                _save(learner, settings, saved := step)
            if not last:
                learner.update(rate := schedule.learning_rate(step), norm)
                metrics.record(step + 1, tally, data.rows, gradient_norm=norm, learning_rate=rate)
    return metrics.latest


def _resume(learner: Learner, settings: TrainSettings) -> int:
    progress = read_progress(settings.out)
    step = progress.step if progress else 0
    if step != learner.fabric.broadcast(step):
        raise BitMTPError(f"the nodes see different checkpoints in {settings.out}; it must be on a shared file system")
    if progress:
        learner.latents.restore(progress)
        log.info(f"Resuming {settings.out} after step {step:,}")
    return step


def _save(learner: Learner, settings: TrainSettings, step: int) -> None:
    """Each checkpoint replaces the last, and refreshes the model folder so that it can be evaluated."""
    progress = learner.latents.progress(step, settings.trainer.keep_latents)
    if learner.fabric.is_global_zero:
        if settings.trainer.keep_latents:
            write_progress(settings.out, progress)
        learner.start.save(progress.latents, settings.out / MODEL_FOLDER, learner.plan.device)
    learner.fabric.barrier()
