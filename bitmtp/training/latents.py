"""The fp32 weights that the optimiser moves, behind the rounded ones that the network runs.

Gradients pass straight through the rounding, so a latent's gradient is its rounded weight's. Rounding therefore
happens once a step, outside the forward pass, and the gradients of micro-batches add up in fp32.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import ternarize
from bitmtp.training.plan import Plan, any_rows
from bitmtp.training.resume import Progress
from bitmtp.training.sharding import gathered, local, placed_like, whole


class Latents:
    def __init__(self, network: nn.Module, scheme: Quantization, plan: Plan, weight_decay: float) -> None:
        self.scheme, self.plan, self.weights = scheme, plan, dict(network.named_parameters())
        self.tensors = {name: weight.detach().to(torch.float32, copy=True) for name, weight in self.weights.items()}
        self.gradients = [torch.zeros_like(latent) for latent in self.tensors.values()]
        for weight, latent, gradient in zip(self.weights.values(), self.tensors.values(), self.gradients, strict=True):
            latent.grad = gradient
            weight.register_post_accumulate_grad_hook(partial(_hand_over, gradient))
        groups = [
            {"params": [latent for latent in self.tensors.values() if latent.dim() == dims], "weight_decay": decay}
            for dims, decay in ((2, weight_decay), (1, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def load(self, latents: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in latents:
            target = self.tensors[name]
            if len(tensor) < len(target):  # the vocabulary has gained a mask token
                tensor = torch.cat([tensor.to(target.device), whole(target)[len(tensor) :]])
            target.copy_(placed_like(target, tensor))
        self._round()

    def gradient_norm(self) -> Tensor:
        return whole(nn.utils.get_total_norm(self.gradients))

    def update(self, learning_rate: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            torch._foreach_mul_(self.gradients, gradient_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        self._round()

    def progress(self, step: int, with_moments: bool) -> Progress:
        """Whole on the first rank. Every rank must call this."""
        states = self.optimizer.state_dict()["state"] if with_moments else {}
        moments = {index: {key: gathered(value) for key, value in state.items()} for index, state in states.items()}
        return Progress(step, {name: gathered(latent) for name, latent in self.tensors.items()}, moments)

    def restore(self, progress: Progress) -> None:
        self.load((name, progress.latents[name]) for name in self.tensors)
        ordered = [latent for group in self.optimizer.param_groups for latent in group["params"]]
        states = {
            index: {key: placed_like(ordered[index], x) if x.dim() else x.clone() for key, x in state.items()}
            for index, state in progress.moments.items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})

    @torch.no_grad()
    def _round(self) -> None:
        for name, latent in self.tensors.items():
            weight = self.weights[name]
            if not self.scheme.covers(name):
                weight.copy_(latent)
            elif self.scheme.per_tensor:  # its scale depends on every rank's rows
                rounded = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                self._put_on_grid(rounded, whole(latent))
                weight.copy_(placed_like(weight, rounded))
            else:
                self._put_on_grid(local(weight), local(latent))

    def _put_on_grid(self, weights: Tensor, latents: Tensor) -> None:
        """As lists of groups, for which one compiled graph serves every matrix."""
        weights, latents = (matrix.view(-1, self.scheme.group_size).detach() for matrix in (weights, latents))
        # The compiler skips the rounding of scales to their stored type, which only bfloat16's coarser one hides.
        write = self.plan.compiled(_write_rounded) if weights.dtype == torch.bfloat16 else _write_rounded
        write(any_rows(weights), any_rows(latents), self.scheme)


def _write_rounded(weights: Tensor, latents: Tensor, scheme: Quantization) -> None:
    weights.copy_(ternarize(latents, scheme).dense())


def _hand_over(total: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    local(total).add_(local(weight.grad))
    weight.grad = None
