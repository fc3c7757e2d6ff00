"""Norms, int8 rounding, the MLP's gate and RoPE. In PyTorch, each would be a dozen small calls."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.softmax import exp
from bitmtp.kernels.numba.threads import compiled, compiled_in_any_order, run_serially
from bitmtp.kernels.operands import PAGE, Activations, NormQuant, Rows
from bitmtp.quant.activations import INT8_MAX, SMALLEST_RANGE

NO_GAINS = torch.zeros(0, 0)


def add_residual(hidden: Tensor, update: Tensor | None, norm_quant: NormQuant) -> Activations:
    if update is not None:
        hidden += update[0]  # no CPU matmul is split along K
    # The result must not share memory with the residual stream, which changes in place. A norm makes its own copy.
    return apply_norm_quant(hidden.clone() if norm_quant.gain is None else hidden, norm_quant)


def apply_norm_quant(values: Tensor, norm_quant: NormQuant) -> Activations:
    if norm_quant.gain is not None:
        values = run_serially(_rms_norm_rows, values, norm_quant.gain, norm_quant.eps)
    if norm_quant.dtype == torch.int8:
        return Activations(*run_serially(_to_int8, values))
    return Activations(values.to(norm_quant.dtype), None)


def activate(gate_up: Tensor, activation: str, norm_quant: NormQuant) -> Activations:
    return apply_norm_quant(run_serially(_gated, gate_up[0], activation == "silu"), norm_quant)


def rotate(qkv: Tensor, gains: Tensor | None, eps: float, angles: Tensor, rows: Rows, cache: Tensor) -> Tensor:
    if cache.dtype != torch.float32:
        return reference.rotate(qkv, gains, eps, angles, rows, cache)
    gains = NO_GAINS if gains is None else gains
    return run_serially(_rotate, qkv[0], gains, eps, angles, rows.positions, rows.slots, rows.pages, cache)


store_kv = partial(reference.store_kv, rotate=rotate)


@compiled
def _rms_norm(out: np.ndarray, values: np.ndarray, gain: np.ndarray, eps: float) -> None:
    factor = 1 / math.sqrt(_sum_of_squares(values) / len(values) + eps)
    for k in range(len(values)):
        out[k] = values[k] * factor * gain[k]


@compiled_in_any_order
def _sum_of_squares(values: np.ndarray) -> float:
    total = 0.0
    for k in range(len(values)):
        total += np.float64(values[k]) ** 2
    return total


@compiled
def _rms_norm_rows(values: np.ndarray, gain: np.ndarray, eps: float) -> np.ndarray:
    out = np.empty_like(values)
    for row in range(len(values)):
        _rms_norm(out[row], values[row], gain, eps)
    return out


@compiled
def _to_int8(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    codes, scales = np.empty(values.shape, np.int8), np.empty((len(values), 1), np.float32)
    for row in range(len(values)):
        bits, largest_bits = values[row].view(np.int32), np.float32(SMALLEST_RANGE).view(np.int32)
        for k in range(len(bits)):  # magnitudes order as their bits do, and an integer maximum vectorises
            largest_bits = max(largest_bits, np.int32(bits[k] & 0x7FFFFFFF))
        largest = np.int32(largest_bits).view(np.float32)
        factor, scales[row, 0] = np.float32(INT8_MAX) / largest, largest / np.float32(INT8_MAX)
        for k in range(len(bits)):
            codes[row, k] = np.rint(values[row, k] * factor)
    return codes, scales


@compiled
def _gated(gate_up: np.ndarray, silu: bool) -> np.ndarray:
    size = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), size), np.float32)
    for row in range(len(out)):
        gates, ups = gate_up[row, :size], gate_up[row, size:]
        for k in range(size):
            gate = gates[k]
            out[row, k] = ups[k] * (gate / (np.float32(1) + exp(-gate)) if silu else gate * max(gate, np.float32(0)))
    return out


@compiled
def _rotate(
    qkv: np.ndarray, gains: np.ndarray, eps: float, angles: np.ndarray, positions: np.ndarray, slots: np.ndarray,
    pages: np.ndarray, cache: np.ndarray,
) -> np.ndarray:  # fmt: skip
    (_, stored, _, size), width = cache.shape, slots.shape[1]
    heads, half = qkv.shape[1] // size - stored, size // 2
    queries = np.empty((len(qkv), heads, size), np.float32)
    for row in range(len(qkv)):
        sequence, column = divmod(row, width)
        slot, turn = slots[sequence, column], angles[positions[sequence, column]]
        page = cache[pages[sequence, slot // PAGE]]
        for head in range(heads + stored):
            out = queries[row, head] if head < heads else page[head - heads, slot % PAGE]
            for k in range(size):
                out[k] = qkv[row, head * size + k]
            if head < heads + stored // 2:  # values are stored as they are
                if len(gains):
                    _rms_norm(out, out, gains[int(head >= heads)], eps)
                for k in range(half):
                    low, high, cos, sin = out[k], out[half + k], turn[0, k], turn[1, k]
                    out[k], out[half + k] = low * cos - high * sin, high * cos + low * sin
    return queries
