"""Per-token int8 activations."""

import torch
from torch import Tensor

INT8_MAX = 127
SMALLEST_RANGE = 1e-5


def to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and for each row the fp32 scale that turns them back into values."""
    values = values.float()
    largest = values.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_RANGE)
    return (values * (INT8_MAX / largest)).round().to(torch.int8), largest / INT8_MAX


def round_to_int8(values: Tensor) -> Tensor:
    codes, scales = to_int8(values)
    return (codes * scales).to(values.dtype)
