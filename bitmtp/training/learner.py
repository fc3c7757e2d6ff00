"""The model under training, on one rank, and its optimiser step."""

import math

import torch
from lightning.fabric import Fabric
from torch import Tensor

from bitmtp.data.steps import StepData
from bitmtp.models.architecture import Architecture
from bitmtp.quant.packing import PackedMatrix
from bitmtp.quant.scheme import Quantization
from bitmtp.training.latents import Latents
from bitmtp.training.network import Network
from bitmtp.training.objective import objective_class
from bitmtp.training.plan import Plan
from bitmtp.training.settings import TrainSettings
from bitmtp.training.sharding import placed_like, shard
from bitmtp.training.start import Start


class Learner:
    def __init__(self, start: Start, settings: TrainSettings, plan: Plan, fabric: Fabric) -> None:
        self.start, self.options, self.plan, self.fabric = start, settings.trainer, plan, fabric
        if plan.compile:
            torch.compiler.reset()  # a sweep's earlier jobs would use up the compiler's quota of graphs
        torch.manual_seed(settings.seed)  # every rank starts from the same weights
        self.network = self._network(start.architecture, start.scheme)
        self.latents = Latents(self.network, start.scheme, plan, self.options.weight_decay)
        self.latents.load(start.latents(self.options.latent_spread, plan.device))
        frozen = self._frozen_start() if settings.objective.hold else None
        self.objective = objective_class(settings.objective)(settings.objective, self.network, frozen, plan)

    def find_gradient(self, data: StepData) -> tuple[Tensor, float]:
        """Of the mean loss over all ranks' targets. Gives their tally, and its norm: NaN if anything is not finite."""
        averaged_over = self.fabric.world_size if self.options.strategy == "fsdp" else 1  # FSDP does so as it goes
        scale = averaged_over / data.targets
        tallies = [self.objective.backward(self.fabric.to_device(batch), scale) for batch in data.micro_batches]
        if self.options.strategy == "ddp":  # once a step, in fp32
            for gradient in self.latents.gradients:
                torch.distributed.all_reduce(gradient)  # Fabric's own would put a barrier before each
        tally = self.fabric.strategy.all_reduce(torch.stack(tallies).sum(0), reduce_op="sum")
        norm = self.latents.gradient_norm()
        return tally, float(norm) if (norm + tally.sum()).isfinite() else math.nan

    def rehearse(self, first: StepData) -> None:
        """The first sizes that the compiler sees decide the order of sums, so a resumed run shows it the same."""
        self.find_gradient(first)
        self.latents.optimizer.zero_grad(set_to_none=False)

    def update(self, learning_rate: float, norm: float) -> None:
        assert self.options.clip, "see TrainSettings.with_recipe"
        self.latents.update(learning_rate, self.options.clip / max(norm, self.options.clip))

    def _network(self, architecture: Architecture, scheme: Quantization | None) -> Network:
        network = Network(architecture, scheme, self.plan)
        if self.options.strategy == "fsdp":
            shard(network, self.plan.device)
        return network.train()

    @torch.no_grad()
    def _frozen_start(self) -> Network:
        assert self.start.checkpoint
        model = self.start.checkpoint.model
        frozen = self._network(model.architecture, model.quantization).eval().requires_grad_(False)
        frozen.head_rows = self.network.head_rows
        for name, weight in model.weights(self.plan.device):
            target = frozen.get_parameter(name)
            target.copy_(placed_like(target, weight.unpack().dense() if isinstance(weight, PackedMatrix) else weight))
        return frozen
