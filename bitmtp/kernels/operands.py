"""What the operations pass to each other. Rows of all sequences are flattened into one axis."""

from typing import NamedTuple

import torch
from torch import Tensor

EXCLUDED = -1e30  # a score that never wins; finite, so that a softmax over nothing else stays free of NaN


class Activations(NamedTuple):
    """The input of a linear layer."""

    values: Tensor  # [rows, features]: int8 codes, or floats
    scales: Tensor | None  # fp32 [rows, 1], with int8 codes


class Finish(NamedTuple):
    """How a row becomes the input of a linear layer: an optional RMS norm, then a cast."""

    gain: Tensor | None
    eps: float
    dtype: torch.dtype  # int8 quantises each row


class Rows(NamedTuple):
    """The rows of one pass, int64 [batch, width].

    A row writes its key and value to its slot of the cache. It sees the slots up to its parent, and the
    `position - parent` slots that end at its own. For an ordinary row all three numbers are equal.
    A sequence's rows take consecutive slots.
    """

    tokens: Tensor
    slots: Tensor
    positions: Tensor
    parents: Tensor
    sequences: Tensor  # [batch]: whose part of the cache each run of rows uses


class Sampler(NamedTuple):
    """Each field is [batch]. A cut that is None is not made."""

    seed: Tensor  # int64
    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor | None


def lanes(count: int) -> int:
    """The power of two that holds this many values."""
    return 2 ** (count - 1).bit_length()
