"""Averages over the steps since the last log entry, and the progress bar."""

import logging
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor
from tqdm import tqdm

from bitmtp.training.latents import Latents
from bitmtp.training.sharding import local

log = logging.getLogger(__name__)
WATCHED_ROWS = 256  # of each matrix, for the flip rate
TIMED_STEPS = 5  # for the expected time; their median ignores warm-up
SHOWN = ("next_token_loss", "draft_loss", "flip_rate", "rows_per_second")


class Metrics:
    def __init__(self, latents: Latents, loggers: list[Logger], every: int, steps: range) -> None:
        """A rank without loggers shows nothing."""
        self.latents, self.loggers, self.every, self.last_step = latents, loggers, every, steps.stop
        self.latest: dict[str, float] = {}
        self.bar = tqdm(total=steps.stop, initial=steps.start, desc="Training", mininterval=1, disable=not loggers)
        self.codes, self.first_times = self._watched_codes(), [perf_counter()]
        self._open_window()

    def record(self, step: int, tally: Tensor, rows: int, **latest: float) -> None:
        self.tallies.append(tally)
        self.rows += rows
        if len(self.first_times) <= TIMED_STEPS:
            self._estimate_time(self.last_step - step)
        if step % self.every == 0 or step == self.last_step:
            self.latest = self._close_window() | latest
            for logger in self.loggers:
                logger.log_metrics(self.latest, step)
            self.bar.set_postfix({key: self.latest[key] for key in SHOWN if key in self.latest}, refresh=False)
            self._open_window()
        self.bar.update()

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
        metrics = {"next_token_loss": losses[0] / targets[0], "next_token_accuracy": hits[0] / targets[0]}
        if targets[1:].any():
            metrics["draft_loss"] = losses[1:].sum() / targets[1:].sum()
            metrics |= {f"draft_accuracy_{d}": hits[d] / targets[d] for d in range(1, len(targets)) if targets[d]}
        earlier, self.codes = self.codes, self._watched_codes()
        metrics["flip_rate"] = (earlier != self.codes).count_nonzero().item() / len(earlier) / len(self.tallies)
        metrics["rows_per_second"] = self.rows / (perf_counter() - self.opened)
        return {key: float(value) for key, value in metrics.items()}

    @torch.no_grad()
    def _watched_codes(self) -> Tensor:
        matrices = (weight for name, weight in self.latents.weights.items() if self.latents.scheme.covers(name))
        return torch.cat([local(weight)[:WATCHED_ROWS].sign().flatten().to(torch.int8) for weight in matrices])
