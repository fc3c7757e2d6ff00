"""Linear layers."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.lanes import FLOAT_LANES, LANES, OUTPUTS_AT_ONCE, multiply_floats, multiply_group
from bitmtp.kernels.numba.threads import dot, run, threaded, threaded_in_any_order
from bitmtp.kernels.operands import Activations, Finish
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.screen import Screen

ROWS_AT_ONCE = 4  # they share the loading and unpacking of weights
CACHED_ROWS = 64  # of a dense product at a time, so that they stay in the processor's cache


class Strips(NamedTuple):
    """A `PackedMatrix` in strips of LANES outputs. Each code is raised by one, to a digit without a sign."""

    words: Tensor  # int16 [strips, groups, group_size / 8, LANES]
    scales: Tensor  # fp32 [strips, groups or 1, LANES]
    outputs: int


def prepare(weight: Weight, finish: Finish) -> Weight | Strips:
    if not isinstance(weight, PackedMatrix) or finish.dtype != torch.int8:
        return weight
    groups, outputs, size = weight.codes.shape
    padding = -outputs % LANES
    words = torch.empty((outputs + padding) // LANES, groups, size // 2, LANES, dtype=torch.int16)
    for group, codes in enumerate(weight.codes.view(torch.int16)):
        digits = ~codes & 0x5555 | (codes & ~(codes >> 1) & 0x5555) << 1
        words[:, group] = F.pad(digits, (0, 0, 0, padding)).unflatten(0, (-1, LANES)).mT
    scales = F.pad(weight.scales.float(), (0, padding)).unflatten(1, (-1, LANES)).transpose(0, 1)
    return Strips(words, scales.contiguous(), outputs)


def linear(x: Activations, weight: Weight | Strips | Screen, prefill: bool) -> Tensor:
    if isinstance(weight, Strips):
        by_group = x._replace(values=x.values.unflatten(1, (weight.words.shape[1], -1)).transpose(0, 1))
        out = run(_ternary_product, *by_group, weight.words, weight.scales)[:, : weight.outputs]
    elif isinstance(weight, Screen):
        out = run(_int8_product, x.values.float(), weight.codes) * weight.scales
        out = out if x.scales is None else out * x.scales
    elif isinstance(weight, PackedMatrix) or x.values.dtype != torch.float32:
        return reference.linear(x, weight, prefill)
    else:
        parts = [run(_dense_product, rows, weight) for rows in x.values.split(CACHED_ROWS)]
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
    return out[None]


def gate(x: Activations, weight: Weight | Strips, activation: str, finish: Finish, prefill: bool) -> Activations:
    return reference.activate(linear(x, weight, prefill), activation, finish, prefill)


@threaded
def _ternary_product(x: np.ndarray, x_scales: np.ndarray, words: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """x: int8 [groups, rows, group_size]. A group's sum is exact in 16 bits."""
    (groups, rows, size), pairs = x.shape, x.view(np.int16)
    offsets = np.zeros((groups, rows), np.int16)  # what takes the one off each digit again
    for group in range(groups):
        for row in range(rows):
            for k in range(size):
                offsets[group, row] -= x[group, row, k]

    out, in_fours = np.empty((rows, len(words) * LANES), np.float32), rows - rows % ROWS_AT_ONCE
    for strip in prange(len(words)):
        sums, totals = np.empty((rows, LANES), np.int16), np.zeros((rows, LANES), np.float32)
        for group in range(groups):
            packed, scale = words[strip, group], scales[strip, group % scales.shape[1]]
            for row in range(0, in_fours, ROWS_AT_ONCE):
                multiply_group(sums[row:], packed, pairs[group, row:], ROWS_AT_ONCE)
            for row in range(in_fours, rows):
                multiply_group(sums[row:], packed, pairs[group, row:], 1)
            for row in range(rows):
                for lane in range(LANES):
                    totals[row, lane] += np.float32(np.int16(sums[row, lane] + offsets[group, row])) * scale[lane]
        for row in range(rows):
            for lane in range(LANES):
                out[row, strip * LANES + lane] = totals[row, lane] * x_scales[row, 0]
    return out


@threaded
def _dense_product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    (rows, inputs), outputs = x.shape, len(weight)
    out, in_fours = np.empty((rows, outputs), np.float32), rows - rows % ROWS_AT_ONCE
    for tile in prange(outputs // OUTPUTS_AT_ONCE):
        first = tile * OUTPUTS_AT_ONCE
        for row in range(0, in_fours, ROWS_AT_ONCE):
            multiply_floats(out, x, weight, row, first, ROWS_AT_ONCE)
        for row in range(in_fours, rows):
            multiply_floats(out, x, weight, row, first, 1)
    # What odd sizes leave over.
    tiled_outputs, tiled_inputs = outputs - outputs % OUTPUTS_AT_ONCE, inputs - inputs % FLOAT_LANES
    for output in range(0 if tiled_inputs < inputs else tiled_outputs, outputs):
        for row in range(rows):
            total, done = (out[row, output], tiled_inputs) if output < tiled_outputs else (np.float32(0), 0)
            for k in range(done, inputs):
                total += x[row, k] * weight[output, k]
            out[row, output] = total
    return out


@threaded_in_any_order
def _int8_product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    out = np.empty((len(x), len(weight)), np.float32)
    for output in prange(len(weight)):
        for row in range(len(x)):
            out[row, output] = dot(x[row], weight[output])
    return out
