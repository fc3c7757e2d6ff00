"""Callbacks for logging, progress and the run's summary, and `BestModel`."""

import logging
import math
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from bitmtp.devices import clock
from bitmtp.errors import BitMTPError
from bitmtp.schema import require_choice
from bitmtp.text import escape_markdown
from bitmtp.training.distributed import local
from bitmtp.training.runs import BEST_FOLDER

log = logging.getLogger(__name__)
WATCHED_ROWS = 256  # of each matrix, for the flip rate
TIMED_STEPS = 5  # steps timed for the time estimate; the median ignores warm-up
ON_THE_BAR = (
    "next_token_loss",
    "draft_loss",
    "val/next_token_loss",
    "val/tokens_per_pass",
    "flip_rate",
    "rows_per_second",
)
MUCH_WORSE = 0.1  # nats per token above the original's held-out loss, about 10% more perplexity
SUMMARISED = (
    "val/next_token_loss", "val/next_token_accuracy", "val/start_agreement",
    "val/draft_loss", "val/draft_accuracy_1", "val/tokens_per_pass",
)  # fmt: skip


def is_logged(trainer: Trainer) -> bool:
    """Whether Lightning writes an entry for the step that has just ended."""
    return trainer.global_step % trainer.log_every_n_steps == 0 or trainer.should_stop  # type: ignore[attr-defined]


class MeanLosses(Callback):
    """Logs the mean losses and accuracy since the last log entry, and the latest gradient norm and learning rate."""

    def __init__(self) -> None:
        self.window: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.window.append(outputs["statistics"])
        if is_logged(trainer):
            module.log_dict(module.metrics_of(torch.stack(self.window).sum(0)))
            module.log("gradient_norm", outputs["gradient_norm"])
            module.log("learning_rate", module.schedule.learning_rate(trainer.global_step - 1))
            self.window.clear()


class FlipRate(Callback):
    """Logs the fraction of ternary codes that changed since the last log entry, per step."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.codes, self.step = _watched_codes(module), trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if is_logged(trainer):
            codes, step = self.codes, self.step
            self.on_train_start(trainer, module)
            module.log("flip_rate", (codes != self.codes).count_nonzero().item() / len(codes) / (self.step - step))


@torch.no_grad()
def _watched_codes(module: Any) -> Tensor:
    matrices = (weight for name, weight in module.weights.items() if module.scheme.covers(name))
    return torch.cat([local(weight)[:WATCHED_ROWS].sign().flatten().to(torch.int8) for weight in matrices])


class Throughput(Callback):
    """Logs tokens per second since the last log entry, without padding. Validation time is logged separately."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.rows, self.since = 0, perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.rows += batch.rows
        if is_logged(trainer):
            module.log("rows_per_second", self.rows / (perf_counter() - self.since))
            self.on_train_start(trainer, module)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self.paused = perf_counter()

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.log("validation_seconds", seconds := clock(module.device) - self.paused)
        if not trainer.sanity_checking:
            self.since += seconds


class StepBar(Callback):
    """A progress bar for the whole run, with an early estimate of its duration."""

    def __init__(self) -> None:
        self.bar = tqdm(disable=True)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        quiet = not trainer.is_global_zero or trainer.progress_bar_callback is not None
        self.bar = tqdm(
            desc="Training", total=trainer.max_steps, initial=trainer.global_step, mininterval=1, disable=quiet
        )
        self.first_times = [perf_counter()]

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if len(self.first_times) <= TIMED_STEPS:
            self.first_times.append(perf_counter())
            if len(self.first_times) > TIMED_STEPS:
                step_seconds = median(end - start for start, end in pairwise(self.first_times))
                self.bar.clear()
                log.info(
                    f"Expected time: {tqdm.format_interval(step_seconds * (trainer.max_steps - trainer.global_step))}"
                )
        if is_logged(trainer):
            metrics = trainer.callback_metrics
            self.bar.set_postfix({name: float(metrics[name]) for name in ON_THE_BAR if name in metrics}, refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.bar.close()


class Summary(Callback):
    """Keeps the metrics of step 0 and the latest, for run.json and the run's last lines."""

    def __init__(self) -> None:
        self.first: dict[str, float] = {}
        self.latest: dict[str, float] = {}
        self.validated_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "latest": self.latest, "validated_step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if is_logged(trainer):
            self._note(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._note(trainer)
        self.validated_step = trainer.global_step
        if trainer.sanity_checking:  # our validation at step 0, which Lightning does not log
            self.first = dict(self.latest)
            for logger in trainer.loggers:
                logger.log_metrics(self.first, 0)

    def table(self, step: int, markdown: bool = False) -> str:
        """A table of the validation metrics of the original model, of step 0 and of `step`."""
        columns = {"step 0": self.first, f"step {step:,}": self.latest}
        if "val/original_loss" in self.latest:
            original = {f"val/next_token_{name}": self.latest[f"val/original_{name}"] for name in ("loss", "accuracy")}
            columns = {"original": original | {"val/start_agreement": 1.0}} | columns
        of_tasks = [name for name in self.latest if name.count("/") > 1 and name.startswith("val/")]
        names = [name for name in (*SUMMARISED, *of_tasks) if name in self.latest]
        label, style = (escape_markdown, "github") if markdown else (str, "simple")
        rows = [[label(name.removeprefix("val/")), *(col.get(name) for col in columns.values())] for name in names]
        return tabulate(rows, ["held out", *columns], style, floatfmt=".3f")

    def damage(self) -> str | None:
        """A warning, if the model has become much worse than the original."""
        loss, original = (self.latest.get(f"val/{name}_loss", math.nan) for name in ("next_token", "original"))
        if not loss > original + MUCH_WORSE:
            return None
        return (
            f"Warning: this model is worse than the original. Its held-out loss is {loss:.2f} against {original:.2f}, "
            f"and it keeps {self.latest['val/start_agreement']:.0%} of the original's top tokens"
        )

    def _note(self, trainer: Trainer) -> None:
        self.latest |= {name: float(value) for name, value in trainer.callback_metrics.items() if name != "step"}


class BestModel(Callback):
    """Keeps the model with the best validation metric so far, step 0 included, in the run's `best` folder."""

    def __init__(self, monitor: str, mode: Literal["min", "max"]) -> None:
        require_choice("mode", mode, Literal["min", "max"])
        self.monitor, self.sign = monitor, 1 if mode == "min" else -1
        self.best, self.step = self.sign * math.inf, 0

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, sign=self.sign)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.sign * (value := float(trainer.callback_metrics[self.monitor])) < self.sign * self.best:
            self.best, self.step = value, trainer.global_step
            module.save_model(Path(trainer.default_root_dir, BEST_FOLDER))

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        folder = Path(trainer.default_root_dir, BEST_FOLDER)
        log.info(f"{folder} holds step {self.step:,}, whose {self.monitor} of {self.best:.3f} was the best")


class MonitorCheck(Callback):
    """Fails at step 0 if a callback monitors a metric that validation does not log."""

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        known = [name for name in trainer.callback_metrics if name.startswith("val/")]
        require_monitored(trainer.callbacks, known)  # type: ignore[attr-defined]


def require_monitored(callbacks: list[Any], known: list[str]) -> None:
    """`known` lists the metrics that validation logs."""
    for callback in callbacks:
        name = getattr(callback, "monitor", None)
        if isinstance(name, str) and name not in known and (name.startswith("val") or isinstance(callback, BestModel)):
            found = f"validation gives {', '.join(known)}" if known else "nothing is held out: set data.validation"
            raise BitMTPError(f"{type(callback).__name__} monitors {name}, but {found}")
