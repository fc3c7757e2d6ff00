"""How long a run is, and its learning rate at each step."""

import math
from dataclasses import dataclass

from bitmtp.training.settings import TrainerSettings
from bitmtp.training.start import Start


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    peak: float
    warmup_steps: int
    decays: bool

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.peak * (step + 1) / self.warmup_steps
        return self.peak * ((self.steps - step) / (self.steps - self.warmup_steps) if self.decays else 1)


def make_schedule(options: TrainerSettings, start: Start, examples: int) -> Schedule:
    assert options.epochs and options.batch_size, "see TrainSettings.with_recipe"
    for_epochs = math.ceil(options.epochs * examples / options.batch_size)
    steps = for_epochs if options.max_steps is None else options.max_steps
    # A ternary model is fine-tuned as in the paper. Other starts have all their codes yet to learn.
    usual = {"ternary": 2e-5, "float": 5e-4, "random": 0.3 / start.architecture.config.hidden_size}
    decays = options.schedule == "linear" if options.schedule else start.kind != "ternary"
    peak = options.learning_rate or usual[start.kind]
    return Schedule(steps, options.batch_size, peak, round(options.warmup * steps), decays)
