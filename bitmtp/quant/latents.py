"""Latent weights for a model that was released without them."""

import torch
from torch import Tensor

from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import Ternary

MARGIN = 1e-5  # keeps float rounding from carrying a latent over its threshold


def invent_latents(ternary: Ternary, scheme: Quantization, spread: float) -> Tensor:
    """Latents that `ternarize` maps to exactly these codes and scales, under absmax or absmean.

    Latents on the grid are half a scale from flipping, which a short run never covers. So each moves
    towards its threshold by u ** (1 / spread) of the way, for uniform u: 0 is the grid, 1 fills the cell.
    """
    codes = ternary.codes.view((1, 1, -1) if scheme.per_tensor else (*ternary.scales.shape, -1))
    scales = (ternary.scales[:1, :1] if scheme.per_tensor else ternary.scales).float()[..., None]
    nonzero = codes != 0
    noise = torch.rand(codes.shape, device=codes.device) * 2 - 1
    travel = noise.abs() ** (1 / spread) * (1 - MARGIN) if spread else torch.zeros_like(noise)
    below, above = travel / 2 * ~nonzero, (1 - travel) / 2 * nonzero  # as shares of the scale
    if scheme.per_tensor:  # stretch the non-zeros until the mean magnitude is the scale
        missing = codes.numel() - below.sum(dtype=torch.float64) - nonzero.sum().double() / 2
        above = above.double() * (missing / above.sum(dtype=torch.float64).clamp(min=MARGIN))
    else:  # pin each group's largest latent to the scale
        above = above.scatter(-1, above.argmax(-1, keepdim=True), 0.5)
    latents = torch.where(nonzero, codes * (0.5 + above), noise.sign() * below) * scales
    return latents.float().view(ternary.codes.shape)
