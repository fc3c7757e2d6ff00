"""From latent weights to codes in {-1, 0, 1} and scales, and back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitmtp.quant.scheme import Quantization, Rule

# In one group in 10,000 of Bonsai's release, magnitudes are reported to differ by up to 0.73%: a step of bfloat16.
RELEASE_NOISE = 0.02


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


def read_grid(weights: Tensor, scheme: Quantization, noise: float = 0.0) -> Ternary | None:
    """The codes and scales that give these weights, if there are any.

    A group's non-zero magnitudes may differ from their median, which becomes its scale, by the share `noise`.
    """
    ternary = ternarize(weights, scheme, rule="absmax")
    groups = weights.float().reshape(*ternary.scales.shape, -1)
    inexact = (ternary.dense().view_as(groups) != groups).any(-1)
    if inexact.any():
        magnitudes = groups[inexact].abs()
        magnitudes[magnitudes == 0] = torch.nan
        medians = magnitudes.nanmedian(-1).values.to(ternary.scales.dtype)
        if ((magnitudes / medians[:, None] - 1).abs() > noise).any():
            return None
        ternary.scales[inexact] = medians
    return ternary
