"""The Lightning module: one batch is one optimiser step."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule

from bitmtp.data.steps import StepData
from bitmtp.errors import BitMTPError
from bitmtp.training.loss import joint_loss
from bitmtp.training.runs import FORMAT_VERSION
from bitmtp.training.settings import TrainerSettings
from bitmtp.training.trainee import Trainee


@dataclass(frozen=True)
class Schedule:
    steps: int
    peak: float
    warmup_steps: int
    decays: bool

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.peak * (step + 1) / self.warmup_steps
        return self.peak * ((self.steps - step) / (self.steps - self.warmup_steps) if self.decays else 1)


class TernaryModule(LightningModule):
    def __init__(self, trainee: Trainee, settings: TrainerSettings, schedule: Schedule) -> None:
        super().__init__()
        # Accumulating by hand lets the loss be divided by the targets of the whole step.
        self.automatic_optimization = False
        self.network, self.settings, self.schedule = trainee.network.train(), settings, schedule
        self.block_size = trainee.drafting.block_size if trainee.drafting else 1

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = list(self.network.parameters())
        groups = [
            {"params": [p for p in parameters if p.dim() == 2], "weight_decay": self.settings.weight_decay},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def training_step(self, batch: StepData) -> dict[str, Any]:
        targets = sum(rows.weights.sum() for rows in batch.micro_batches)
        tallies = []
        for rows in batch.micro_batches:
            # No cache: it would keep a bf16 copy of every matrix to the end of the step.
            with torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpu, cache_enabled=False):
                loss = joint_loss(self.network, rows, self.block_size)
            self.manual_backward(loss.total / targets)
            tallies.append(loss.tally)

        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip)
        if not norm.isfinite():
            raise BitMTPError(f"the gradient is not finite at step {self.global_step + 1}; lower trainer.learning_rate")
        optimizer: Any = self.optimizers()
        learning_rate = self.schedule.learning_rate(self.global_step)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()
        optimizer.zero_grad()
        return {"tally": sum(tallies), "gradient_norm": norm, "learning_rate": learning_rate}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = FORMAT_VERSION
