"""An int8 copy of a dense head, which rules out nearly every token at half the cost of reading the head."""

from typing import NamedTuple

import torch
from torch import Tensor

from bitmtp.quant.activations import to_int8
from bitmtp.quant.packing import slabs


class Shortlist(NamedTuple):
    """For an input x, a token's rough logit lies within |x| * its error of the true one (Cauchy-Schwarz)."""

    codes: Tensor  # int8 [vocabulary, features]
    scales: Tensor  # [vocabulary]
    errors: Tensor

    @classmethod
    def of(cls, head: Tensor) -> "Shortlist":
        shortlist = cls(torch.empty_like(head, dtype=torch.int8), *head.new_empty(2, len(head), dtype=torch.float32))
        rounding = 2 * head.shape[1] * torch.finfo(torch.float32).eps  # the most that two float sums can stray
        for rows in slabs(head.shape):
            weights = head[rows].float()
            codes, scales = to_int8(weights)
            shortlist.codes[rows], shortlist.scales[rows] = codes, scales[:, 0]
            shortlist.errors[rows] = (weights - codes * scales).norm(dim=1) + rounding * weights.norm(dim=1)
        return shortlist

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape
