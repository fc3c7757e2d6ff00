"""Linear layers."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.lanes import DENSE_STRIP, LANES, STRIP, dense_tile, ternary_tile
from bitmtp.kernels.numba.rowwise import activate
from bitmtp.kernels.numba.threads import compiled, compiled_in_any_order, run, threaded
from bitmtp.kernels.operands import Activations, NormQuant
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.shortlist import Shortlist

ROWS_AT_ONCE = 4  # they share the loading and unpacking of weights
DENSE_BLOCK = 32  # outputs: the unit in which threads share a dense product
CACHED_ROWS = 64  # of a dense product at a time, so that they stay in the processor's cache
LOW_BITS = 0x55555555  # of each two-bit code


class Strips(NamedTuple):
    """A `PackedMatrix` in strips of STRIP outputs. Each code is raised by one, to a digit without a sign."""

    words: Tensor  # int32 [strips, groups, group_size / 16, STRIP]
    scales: Tensor  # fp32 [strips, groups or 1, STRIP]
    outputs: int


def prepare(weight: Weight, norm_quant: NormQuant) -> Weight | Strips:
    if not isinstance(weight, PackedMatrix) or norm_quant.dtype != torch.int8:
        return weight
    groups, outputs, size = weight.codes.shape
    padding = -outputs % STRIP
    words = torch.empty((outputs + padding) // STRIP, groups, size // 4, STRIP, dtype=torch.int32)
    for group, codes in enumerate(weight.codes.view(torch.int32)):
        digits = ~codes & LOW_BITS | (codes & ~(codes >> 1) & LOW_BITS) << 1
        words[:, group] = F.pad(digits, (0, 0, 0, padding)).unflatten(0, (-1, STRIP)).mT
    scales = F.pad(weight.scales.float(), (0, padding)).unflatten(1, (-1, STRIP)).transpose(0, 1)
    return Strips(words, scales.contiguous(), outputs)


def linear(x: Activations, weight: Weight | Strips | Shortlist, prefill: bool) -> Tensor:
    if isinstance(weight, Strips):
        out = run(_ternary_product, *x, weight.words, weight.scales)[:, : weight.outputs]
    elif isinstance(weight, Shortlist):
        out = run(_int8_product, x.values.float(), weight.codes) * weight.scales
        out = out if x.scales is None else out * x.scales
    elif isinstance(weight, PackedMatrix) or x.values.dtype != torch.float32:
        return reference.linear(x, weight, prefill)
    else:
        parts = [run(_dense_product, rows, weight) for rows in x.values.split(CACHED_ROWS)]
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
    return out[None]


def gate(x: Activations, weight: Weight | Strips, activation: str, norm_quant: NormQuant, prefill: bool) -> Activations:
    return activate(linear(x, weight, prefill), activation, norm_quant)


@threaded
def _ternary_product(x: np.ndarray, x_scales: np.ndarray, words: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A group's sum is exact in 16 bits."""
    rows, in_fours = len(x), len(x) - len(x) % ROWS_AT_ONCE
    inputs, sums = _in_tile_order(x, words.shape[1], words.shape[2])
    out = np.empty((rows, len(words) * STRIP), np.float32)
    for strip in prange(len(words)):
        own = out[:, strip * STRIP :]
        for row in range(0, in_fours, ROWS_AT_ONCE):
            ternary_tile(own[row:], inputs[row:], sums[row:], words[strip], scales[strip], ROWS_AT_ONCE)
        for row in range(in_fours, rows):
            ternary_tile(own[row:], inputs[row:], sums[row:], words[strip], scales[strip], 1)
        for row in range(rows):
            for output in range(STRIP):
                own[row, output] *= x_scales[row, 0]
    return out


@compiled
def _in_tile_order(x: np.ndarray, groups: int, words: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs in the order in which a tile unpacks their weights, and each group's sum."""
    inputs, sums = np.empty((len(x), groups, words, 4), np.int32), np.empty((len(x), groups), np.int32)
    fours, size = x.view(np.int32), 16 * words
    for row in range(len(x)):
        for group in range(groups):
            sums[row, group] = x[row, group * size : (group + 1) * size].sum()
            for word in range(words):
                for field in range(4):
                    inputs[row, group, word, field] = fours[row, (4 * group + field) * words + word]
    return inputs, sums


@threaded
def _dense_product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    out = np.empty((len(x), len(weight)), np.float32)
    for block in prange(-(-len(weight) // DENSE_BLOCK)):
        first = block * DENSE_BLOCK
        dot_products(out[:, first:], x, weight[first : first + DENSE_BLOCK])
    return out


@compiled
def dot_products(out: np.ndarray, x: np.ndarray, weight: np.ndarray) -> None:
    """Write `x @ weight.T` to the first columns of `out`."""
    (rows, inputs), outputs = x.shape, len(weight)
    in_fours = rows - rows % ROWS_AT_ONCE
    tiled_outputs, tiled_inputs = outputs - outputs % DENSE_STRIP, inputs - inputs % LANES
    for first in range(0, tiled_outputs, DENSE_STRIP):
        for row in range(0, in_fours, ROWS_AT_ONCE):
            dense_tile(out[row:, first:], x[row:], weight[first:], ROWS_AT_ONCE)
        for row in range(in_fours, rows):
            dense_tile(out[row:, first:], x[row:], weight[first:], 1)
    # What odd sizes leave over.
    for output in range(0 if tiled_inputs < inputs else tiled_outputs, outputs):
        for row in range(rows):
            total, done = (out[row, output], tiled_inputs) if output < tiled_outputs else (np.float32(0), 0)
            for k in range(done, inputs):
                total += x[row, k] * weight[output, k]
            out[row, output] = total


@threaded
def _int8_product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    out = np.empty((len(x), len(weight)), np.float32)
    for output in prange(len(weight)):
        for row in range(len(x)):
            out[row, output] = _dot(x[row], weight[output])
    return out


@compiled_in_any_order
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += a[k] * np.float32(b[k])
    return total
