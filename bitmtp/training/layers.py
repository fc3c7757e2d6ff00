"""Quantised layers, swapped into Transformers' own model classes. They keep its parameter names."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitmtp.quant.activations import round_to_int8
from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import ternarize


class StraightThrough(torch.autograd.Function):
    """Rounds on the way forward, and lets the gradient back unchanged."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class TernaryLayer(nn.Module):
    def __init__(self, latents: nn.Parameter, scheme: Quantization) -> None:
        super().__init__()
        self.weight, self.scheme = latents, scheme

    def on_grid(self, latents: Tensor) -> Tensor:
        return StraightThrough.apply(latents, lambda values: ternarize(values, self.scheme).dense())


class TernaryLinear(TernaryLayer):
    def forward(self, x: Tensor) -> Tensor:
        if self.scheme.int8_activations:
            x = StraightThrough.apply(x, round_to_int8)
        return F.linear(x, self.on_grid(self.weight))


class TernaryEmbedding(TernaryLayer):
    def forward(self, tokens: Tensor) -> Tensor:
        # Groups lie within a row, so only the rows looked up need rounding.
        return self.on_grid(F.embedding(tokens.flatten(), self.weight)).unflatten(0, tokens.shape)


def swap_in_ternary_layers(network: nn.Module, scheme: Quantization) -> None:
    for name, module in list(network.named_modules()):
        if scheme.covers(f"{name}.weight"):
            layer = TernaryEmbedding if isinstance(module, nn.Embedding) else TernaryLinear
            network.set_submodule(name, layer(module.get_parameter("weight"), scheme))
