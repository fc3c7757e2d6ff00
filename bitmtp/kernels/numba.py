"""The CPU back end: `kernels.reference`, with compiled loops for the operations that read weights or the cache.

The same instructions compute each row, whatever lies beside it, so its bits do not depend on the width.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import int16, prange, uint64  # an unsigned index is not checked for wrapping, so its loop vectorises
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.operands import Activations, Finish, Rows
from bitmtp.kernels.reference import add_residual, embed, for_each_sequence, perturb, refine, rotate, top_tokens
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.screen import Screen

__all__ = [
    "add_residual", "attend", "embed", "for_each_sequence", "gate", "linear", "perturb", "prepare", "refine",
    "rotate", "top_tokens",
]  # fmt: skip

LONGEST_TILE = 1024  # outputs: a group of them stays in the first-level cache
BYTES_AT_ONCE = 8
threaded = numba.njit(parallel=True, cache=True)
threaded_in_any_order = numba.njit(parallel=True, cache=True, fastmath={"reassoc", "contract"})


class Columns(NamedTuple):
    """A `PackedMatrix` with its outputs side by side, for vector lanes, and each code raised by one."""

    digits: Tensor  # uint8 [groups, group_size / 4, out]
    scales: Tensor  # fp32 [groups or 1, out]


def prepare(weight: Weight, finish: Finish) -> Weight | Columns:
    if not isinstance(weight, PackedMatrix) or finish.dtype != torch.int8:
        return weight
    digits = torch.empty(weight.codes.mT.shape, dtype=torch.uint8)
    for columns, codes in zip(digits, weight.codes.view(torch.uint8), strict=True):
        columns.copy_((~codes & 0x55 | (codes & ~(codes >> 1) & 0x55) << 1).T)
    return Columns(digits, weight.scales.float())


def linear(x: Activations, weight: Weight | Columns | Screen, prefill: bool) -> Tensor:
    if isinstance(weight, Columns):
        outputs, threads = weight.digits.shape[2], torch.get_num_threads()
        tiles = threads * math.ceil(outputs / threads / LONGEST_TILE)
        tile = 128 * math.ceil(outputs / tiles / 128)
        return _run(_ternary_product, *x, *weight, tile)[None]
    if prefill or isinstance(weight, PackedMatrix) or x.values.dtype != torch.float32:
        return reference.linear(x, weight, prefill)
    if isinstance(weight, Screen):
        return (_run(_dense_product, x.values, weight.codes) * weight.scales)[None]
    return _run(_dense_product, x.values, weight)[None]


def gate(x: Activations, weight: Weight | Columns, activation: str, finish: Finish, prefill: bool) -> Activations:
    return reference.activate(linear(x, weight, prefill), activation, finish)


def attend(queries: Tensor, rows: Rows, cache: Tensor, finish: Finish, prefill: bool) -> Activations:
    if prefill or cache.dtype != torch.float32:
        return reference.attend(queries, rows, cache, finish, prefill)
    mixed = _run(_attention, queries, cache, *(field.contiguous() for field in rows[1:]))
    return add_residual(mixed.flatten(1), None, finish)


def _run(kernel: Callable[..., np.ndarray], *arguments: Any) -> Tensor:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # Numba's start resets the OpenMP pool that it shares with PyTorch
        torch.set_num_threads(threads)
    return torch.from_numpy(kernel(*(value.numpy() if torch.is_tensor(value) else value for value in arguments)))


@threaded
def _ternary_product(
    x: np.ndarray, x_scales: np.ndarray, digits: np.ndarray, scales: np.ndarray, tile: int
) -> np.ndarray:
    """A group's sum fits 16 bits, so it survives the overflows on the way.

    Digit f of a byte is (byte >> 2f) - 4 (byte >> 2f + 2). With that subtraction moved into the inputs, shifts
    alone unpack a byte.
    """
    (groups, size, outputs), rows = digits.shape, len(x)
    factors, offsets = np.empty((rows, groups, 4 * size), np.int16), np.zeros((rows, groups), np.int16)
    for row in range(rows):
        for group in range(groups):
            inputs = x[row, group * 4 * size :]
            for k in range(4 * size):
                factors[row, group, k] = inputs[k] - (4 * inputs[k - size] if k >= size else 0)
                offsets[row, group] -= inputs[k]  # takes the one off each code again

    out = np.empty((rows, outputs), np.float32)
    for index in prange((outputs + tile - 1) // tile):
        first = index * tile
        count, sums = min(tile, outputs - first), np.empty(tile, np.int16)
        totals = np.zeros((rows, tile), np.float32)
        for group in range(groups):
            group_scales = scales[group % len(scales), first:]
            for row in range(rows):
                sums[:] = offsets[row, group]
                for start in range(0, size, BYTES_AT_ONCE):
                    some = factors[row, group, start:]
                    for o in range(count):
                        total = sums[o]
                        for b in range(BYTES_AT_ONCE):
                            byte = int16(digits[group, uint64(start + b), uint64(first + o)])
                            for f in range(4):  # `>>` would widen to 64 bits
                                shifted = np.right_shift(byte, int16(2 * f))
                                total = int16(total + shifted * some[uint64(f * size + b)])
                        sums[o] = total
                for o in range(count):
                    totals[row, o] += np.float32(sums[o]) * group_scales[o]
        for row in range(rows):
            out[row, first : first + count] = totals[row, :count] * x_scales[row, 0]
    return out


@numba.njit(inline="always")
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += a[k] * np.float32(b[k])
    return total


@threaded_in_any_order
def _dense_product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    out = np.empty((len(x), len(weight)), np.float32)
    for output in prange(len(weight)):
        for row in range(len(x)):
            out[row, output] = _dot(x[row], weight[output])
    return out


@threaded_in_any_order
def _attention(
    queries: np.ndarray, cache: np.ndarray, slots: np.ndarray, positions: np.ndarray, parents: np.ndarray,
    sequences: np.ndarray,
) -> np.ndarray:  # fmt: skip
    (_, heads, size), kv_heads, width = queries.shape, cache.shape[1] // 2, slots.shape[1]
    out = np.empty_like(queries)
    for job in prange(len(sequences) * heads):
        sequence, head = job // heads, job % heads
        kv_head = head * kv_heads // heads
        keys, values = cache[sequences[sequence], kv_head], cache[sequences[sequence], kv_heads + kv_head]
        for column in range(width):
            row, parent, position = sequence * width + column, parents[sequence, column], positions[sequence, column]
            skipped = slots[sequence, column] - position  # the slots between its parent and its own block
            scores, mixed = np.empty(position + 1, np.float32), np.zeros(size, np.float32)
            for t in range(position + 1):
                scores[t] = _dot(queries[row, head], keys[t + skipped * (t > parent)]) / np.float32(math.sqrt(size))
            best, weight = scores.max(), np.float32(0)
            for t in range(position + 1):
                share, value = np.exp(scores[t] - best), values[t + skipped * (t > parent)]
                weight += share
                for d in range(size):
                    mixed[d] += share * value[d]
            out[row, head] = mixed / weight
    return out
