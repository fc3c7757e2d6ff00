"""What happens between steps: metrics, progress and checkpoints."""

import logging
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from tqdm import tqdm

from bitmtp.data.steps import StepData
from bitmtp.files import staged
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.quant.ternary import ternarize
from bitmtp.training.runs import RESUME
from bitmtp.training.trainee import Trainee

log = logging.getLogger(__name__)
WATCHED_ROWS = 256  # of each matrix, for the flip rate
TIMED_STEPS = 5  # for the expected time; their median ignores warm-up


class Metrics(Callback):
    """Logs averages over the steps since the last entry, and shows them on a progress bar."""

    def __init__(self, trainee: Trainee, every: int) -> None:
        self.trainee, self.every = trainee, every
        self.latest: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar = tqdm(total=trainer.max_steps, initial=trainer.global_step, desc="Training", mininterval=1)
        self.codes, self.first_times = self._watched_codes(), [perf_counter()]
        self._open_window()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: StepData, batch_idx: int
    ) -> None:
        step = trainer.global_step
        self.tallies.append(outputs["tally"])
        self.rows += batch.rows
        if len(self.first_times) <= TIMED_STEPS:
            self._estimate_time(trainer.max_steps - step)
        if step % self.every == 0 or step == trainer.max_steps:
            self.latest = self._close_window() | {
                key: float(outputs[key]) for key in ("gradient_norm", "learning_rate")
            }
            for logger in trainer.loggers:
                logger.log_metrics(self.latest, step)
            shown = ("next_token_loss", "draft_loss", "flip_rate", "rows_per_second")
            self.bar.set_postfix({key: self.latest[key] for key in shown if key in self.latest}, refresh=False)
            self._open_window()
        self.bar.update()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.close()

    def _estimate_time(self, steps_left: int) -> None:
        self.first_times.append(perf_counter())
        if len(self.first_times) > TIMED_STEPS:
            step_seconds = median(end - start for start, end in pairwise(self.first_times))
            self.bar.clear()
            log.info(f"Expected time: {tqdm.format_interval(step_seconds * steps_left)}")

    def _open_window(self) -> None:
        self.tallies: list[Tensor] = []
        self.rows, self.opened = 0, perf_counter()

    def _close_window(self) -> dict[str, float]:
        targets, losses, hits = torch.stack(self.tallies).sum(0).cpu()
        metrics = {"rows_per_second": self.rows / (perf_counter() - self.opened)}
        metrics |= {"next_token_loss": losses[0] / targets[0], "next_token_accuracy": hits[0] / targets[0]}
        if targets[1:].any():
            metrics["draft_loss"] = losses[1:].sum() / targets[1:].sum()
            metrics |= {f"draft_accuracy_{d}": hits[d] / targets[d] for d in range(1, len(targets)) if targets[d]}
        earlier, self.codes = self.codes, self._watched_codes()
        metrics["flip_rate"] = (earlier != self.codes).sum().item() / len(earlier) / len(self.tallies)
        return {key: float(value) for key, value in metrics.items()}

    @torch.no_grad()
    def _watched_codes(self) -> Tensor:
        scheme = self.trainee.scheme
        matrices = [latents for name, latents in self.trainee.network.named_parameters() if scheme.covers(name)]
        # One scale a tensor depends on all of its rows.
        watched = matrices if scheme.per_tensor else [latents[:WATCHED_ROWS] for latents in matrices]
        return torch.cat([ternarize(latents, scheme).codes[:WATCHED_ROWS].flatten().clone() for latents in watched])


class Checkpoints(Callback):
    """Each checkpoint replaces the last, and refreshes the model folder so that it can be evaluated."""

    def __init__(self, trainee: Trainee, out: Path, every: int, keep_latents: bool) -> None:
        self.trainee, self.out, self.every, self.keep_latents = trainee, out, every, keep_latents

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step % self.every == 0 or trainer.global_step == trainer.max_steps:
            if self.keep_latents:
                with staged(self.out / RESUME) as draft:
                    trainer.save_checkpoint(draft, weights_only=False)
            self.trainee.save(self.out / MODEL_FOLDER)
