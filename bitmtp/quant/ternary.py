"""From latent weights to codes in {-1, 0, 1} and scales, and back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitmtp.quant.scheme import Quantization, Rule


class Ternary(NamedTuple):
    codes: Tensor  # int8 [out, in]
    scales: Tensor  # [out, groups], or [1, 1] for one scale a tensor

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        groups = self.codes.view(*self.scales.shape, -1)
        return (groups * self.scales.to(dtype)[..., None]).view(self.codes.shape)


def _absmax(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Bonsai's rule. Weights already on the grid stay; most of a float model's would become zero."""
    scale = magnitudes.amax(-1, keepdim=True)
    return magnitudes > scale / 2, scale


def _absmean(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """BitNet's rule. It shrinks weights that are already on the grid."""
    # Summed in float64, so that every device finds the same scale.
    scale = magnitudes.mean(-1, keepdim=True, dtype=torch.float64).float().clamp(min=1e-5)
    return magnitudes > scale / 2, scale


def _fitted(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Close to the least squared error on bell-shaped weights, so it suits float and random starts."""
    kept = magnitudes > 0.75 * magnitudes.mean(-1, keepdim=True)
    return kept, (magnitudes * kept).sum(-1, keepdim=True) / kept.sum(-1, keepdim=True).clamp(min=1)


# Each takes the magnitudes of groups, and gives which codes are non-zero and the scale.
RULES: dict[Rule, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "absmax": _absmax,
    "absmean": _absmean,
    "fitted": _fitted,
}


def ternarize(latents: Tensor, scheme: Quantization, rule: Rule | None = None) -> Ternary:
    """Quantise a matrix. Scales are rounded to their stored type here, so saving loses nothing."""
    shape = (1, 1, -1) if scheme.per_tensor else (len(latents), -1, scheme.group_size)
    groups = latents.float().reshape(shape)
    kept, scales = RULES[rule or scheme.rule](groups.abs())
    codes = groups.sign().to(torch.int8) * kept
    return Ternary(codes.view(latents.shape), scales[..., 0].to(getattr(torch, scheme.scale_dtype)))


def read_grid(weights: Tensor, scheme: Quantization) -> Ternary | None:
    """The codes and scales that give exactly these weights, if there are any."""
    ternary = ternarize(weights, scheme, rule="absmax")
    return ternary if torch.equal(ternary.dense(), weights.float()) else None
