"""The base Lightning module: one optimiser step of a ternary network, whatever its objective.

The network holds quantised weights, and the optimiser holds the fp32 latent weights ("latents") behind them. With the
straight-through estimator, a latent's gradient is that of its quantised weight. Quantisation therefore runs once per
step, outside the forward pass, and the gradients of micro-batches accumulate in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from bitmtp.data.steps import StepData
from bitmtp.errors import BitMTPError
from bitmtp.models.model import Model
from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import ternarize
from bitmtp.training.distributed import gathered, local, placed_like, whole
from bitmtp.training.objective import loss_metrics
from bitmtp.training.plan import ExecutionPlan, any_rows
from bitmtp.training.settings import Schedule, TrainSettings


class Diverged(BitMTPError):
    """The loss or its gradient is not finite."""


class TernaryModule(LightningModule, ABC):
    """A subclass builds its network in `setup`, passes it to `make_latents`, and implements validation and saving."""

    def __init__(self, settings: TrainSettings, scheme: Quantization, schedule: Schedule, plan: ExecutionPlan) -> None:
        super().__init__()
        self.settings, self.scheme, self.schedule, self.plan = settings, scheme, schedule, plan
        self.automatic_optimization = False
        self.strict_loading = False  # checkpoints hold only the latents, from which the weights are derived

    @abstractmethod
    def backward_micro_batch(self, batch: Any, scale: float) -> Tensor:
        """Adds the gradient of `scale` times the summed loss, and returns the loss statistics."""

    @abstractmethod
    def current_model(self) -> Model:
        """The model as the engine takes it. Every rank must call this, but only rank 0 may read the weights."""

    @abstractmethod
    def save_model(self, folder: Path) -> None:
        """Writes the model folder. Every rank must call this."""

    def metrics_of(self, statistics: Tensor) -> dict[str, float]:
        return loss_metrics(statistics)

    def training_step(self, batch: StepData) -> dict[str, Any]:
        statistics, norm = self.accumulate_gradients(batch)
        if norm > self.schedule.clip:
            torch._foreach_mul_(self.gradients, self.schedule.clip / norm)
        self.optimizers().step()  # type: ignore[union-attr]
        self.optimizer.zero_grad(set_to_none=False)
        self._round_weights()
        self._set_learning_rate()
        self.log_step()
        self.trainer.should_stop |= self.global_step == self.schedule.steps  # Lightning then logs and validates it
        return {"loss": statistics[1].sum() / statistics[0].sum(), "statistics": statistics, "gradient_norm": norm}

    def accumulate_gradients(self, batch: StepData) -> tuple[Tensor, float]:
        """Computes the gradient of the mean loss over all ranks. Returns the loss statistics and the gradient norm."""
        strategy = self.settings.trainer.strategy
        scale = (self.trainer.world_size if strategy == "fsdp" else 1) / batch.targets  # undo FSDP's averaging
        statistics = torch.stack([self.backward_micro_batch(part, scale) for part in batch.micro_batches]).sum(0)
        if strategy == "ddp":  # once a step, in fp32
            for gradient in self.gradients:
                torch.distributed.all_reduce(gradient)
        statistics = self.trainer.strategy.reduce(statistics, reduce_op="sum")
        norm = whole(nn.utils.get_total_norm(self.gradients))
        if not (norm + statistics.sum()).isfinite():
            raise Diverged(f"the loss or its gradient is not finite after step {self.global_step:,}")
        return statistics, float(norm)

    def trial_step(self, batch: StepData) -> None:
        """A forward and backward pass whose gradients are discarded."""
        self.accumulate_gradients(self.trainer.strategy.batch_to_device(batch))
        self.optimizer.zero_grad(set_to_none=False)

    def log_step(self) -> None:
        """Logs the number of completed steps; Lightning would count from 0. A CPU tensor avoids a GPU sync."""
        self.log("step", torch.tensor(float(self.global_step)))

    def log_validation(self, metrics: dict[str, float]) -> None:
        self.log_dict({f"val/{name}": value for name, value in metrics.items()})
        self.log_step()

    def make_latents(self, network: nn.Module) -> None:
        """Creates the latents, as fp32 copies of the network's weights, and their optimiser."""
        self.weights = dict(network.named_parameters())
        self.latents = {name: weight.detach().to(torch.float32, copy=True) for name, weight in self.weights.items()}
        self.gradients = [torch.zeros_like(latent) for latent in self.latents.values()]
        for weight, latent, gradient in zip(self.weights.values(), self.latents.values(), self.gradients, strict=True):
            latent.grad = gradient
            weight.register_post_accumulate_grad_hook(partial(_move_gradient, gradient))
        groups = [
            {"params": [latent for latent in self.latents.values() if latent.dim() == dims], "weight_decay": decay}
            for dims, decay in ((2, self.settings.trainer.weight_decay), (1, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def load_latents(self, latents: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in latents:
            target = self.latents[name]
            if len(tensor) < len(target):  # the vocabulary has gained a mask token
                tensor = torch.cat([tensor.to(target.device), whole(target)[len(tensor) :]])
            target.copy_(placed_like(target, tensor))
        self._round_weights()

    def gathered_latents(self) -> dict[str, Tensor]:
        return {name: gathered(latent) for name, latent in self.latents.items()}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_train_start(self) -> None:
        self._set_learning_rate()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Saves unsharded tensors, so that any number of ranks can resume."""
        checkpoint["state_dict"] = self.gathered_latents()
        for saved in checkpoint.get("optimizer_states", ()):
            saved["state"] = {i: {key: gathered(x) for key, x in state.items()} for i, state in saved["state"].items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_latents((name, checkpoint["state_dict"][name]) for name in self.latents)
        ordered = [latent for group in self.optimizer.param_groups for latent in group["params"]]
        moments = {
            index: {key: placed_like(ordered[index], x) if x.dim() else x.clone() for key, x in state.items()}
            for index, state in checkpoint["optimizer_states"][0]["state"].items()
        }
        checkpoint |= {"state_dict": {}, "optimizer_states": [self.optimizer.state_dict() | {"state": moments}]}

    def _set_learning_rate(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.learning_rate(self.global_step)

    @torch.no_grad()
    def _round_weights(self) -> None:
        for name, latent in self.latents.items():
            weight = self.weights[name]
            if not self.scheme.covers(name):
                weight.copy_(latent)
            elif self.scheme.per_tensor:  # a per-tensor scale depends on all ranks' shards
                rounded = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                self._put_on_grid(rounded, whole(latent))
                weight.copy_(placed_like(weight, rounded))
            else:
                self._put_on_grid(local(weight), local(latent))

    def _put_on_grid(self, weights: Tensor, latents: Tensor) -> None:
        """Quantises `latents` into `weights`. Both are viewed as groups, so one compiled graph serves every matrix."""
        weights, latents = (matrix.view(-1, self.scheme.group_size).detach() for matrix in (weights, latents))
        # torch.compile skips the rounding of scales to their stored dtype. Only bfloat16 weights hide that error.
        write = self.plan.compiled(_write_rounded) if weights.dtype == torch.bfloat16 else _write_rounded
        write(any_rows(weights), any_rows(latents), self.scheme)


def _write_rounded(weights: Tensor, latents: Tensor, scheme: Quantization) -> None:
    weights.copy_(ternarize(latents, scheme).dense())


def _move_gradient(total: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    local(total).add_(local(weight.grad))
    weight.grad = None
