"""Operations in which one program holds a whole row, since a norm or an int8 scale needs all of it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations, NormQuant
from bitmtp.kernels.triton.launch import INTERPRETED, launch, let_next_start, wait_for_inputs
from bitmtp.quant import activations

INT8_MAX = tl.constexpr(activations.INT8_MAX)
SMALLEST_RANGE = tl.constexpr(activations.SMALLEST_RANGE)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
AMPLE_REGISTERS = 128  # unless told so, the assembler saves them by loading a few values at a time


def add_residual(hidden: Tensor, update: Tensor | None, norm_quant: NormQuant) -> Activations:
    rows, size = hidden.shape
    out = empty_activations(rows, size, norm_quant, hidden.device)
    launch(
        _add_residual_kernel, (rows,), hidden, update, norm_quant.gain, *out, rows, norm_quant.eps,
        SPLIT_K=0 if update is None else len(update), SIZE=size, BLOCK=triton.next_power_of_2(size),
        **row_options(size),
    )  # fmt: skip
    return out


def empty_activations(rows: int, size: int, norm_quant: NormQuant, device: torch.device) -> Activations:
    scales = torch.empty(rows, 1, dtype=torch.float32, device=device) if norm_quant.dtype == torch.int8 else None
    return Activations(torch.empty(rows, size, dtype=norm_quant.dtype, device=device), scales)


def row_options(size: int) -> dict[str, Any]:
    return {"num_warps": min(max(triton.next_power_of_2(size) // 256, 1), 16), "maxnreg": AMPLE_REGISTERS}


@triton.jit
def sum_parts(at: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLIT_K: tl.constexpr) -> tl.tensor:
    total = tl.load(at, mask=mask, other=0.0)
    for part in tl.static_range(1, SPLIT_K):
        total += tl.load(at + part * stride, mask=mask, other=0.0)
    return total


@triton.jit
def _combine(sum1: tl.tensor, max1: tl.tensor, sum2: tl.tensor, max2: tl.tensor) -> tl.tuple:
    return sum1 + sum2, tl.maximum(max1, max2)


@triton.jit
def sum_and_max(summed: tl.tensor, compared: tl.tensor) -> tl.tuple:
    """In one reduction, but for the interpreter, which would call `_combine` for each value."""
    return (tl.sum(summed), tl.max(compared)) if INTERPRETED else tl.reduce((summed, compared), None, _combine)


@triton.jit
def store_int8(
    out: tl.tensor, scale: tl.tensor, values: tl.tensor, norm: tl.tensor, largest: tl.tensor, mask: tl.tensor
) -> None:
    """Quantises `values` x `norm`, in a row whose largest magnitude is `largest`."""
    largest = tl.maximum(largest, SMALLEST_RANGE)
    codes = (values * (norm * INT8_MAX / largest) + ROUNDER).to(tl.int32, bitcast=True)
    tl.store(scale, largest * (1 / INT8_MAX))
    tl.store(out, codes.to(tl.int8), mask=mask)


@triton.jit
def finish_row(
    values: tl.tensor, gains: tl.tensor, eps: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    k: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a `NormQuant` to this program's row, whose features `k` hold zero from SIZE on, and store it."""
    row = tl.program_id(0)
    if gains is None:  # magnitudes order as their bits do, and a warp finds an integer maximum in one instruction
        norm, largest = 1.0, tl.max(tl.abs(values).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        squares, values = values * values, values * gains
        squares, largest = sum_and_max(squares, tl.abs(values))
        norm = tl.rsqrt(squares * (1 / SIZE) + eps)
    if out_scales is None:
        tl.store(out + row * SIZE + k, (values * norm).to(out.dtype.element_ty), mask=k < SIZE)
    else:
        store_int8(out + row * SIZE + k, out_scales + row, values, norm, largest * norm, k < SIZE)


@triton.jit(do_not_specialize=["rows"])
def _add_residual_kernel(
    hidden: tl.tensor, update: tl.tensor, gain: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    SPLIT_K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    k = tl.max_contiguous(tl.arange(0, BLOCK), 4)  # one layout for floats and codes alike
    at = tl.program_id(0) * SIZE + k
    gains = None if gain is None else tl.load(gain + k, mask=k < SIZE, other=0.0)
    wait_for_inputs(PDL)
    values = tl.load(hidden + at, mask=k < SIZE, other=0.0)
    if update is not None:
        values += sum_parts(update + at, k < SIZE, rows * SIZE, SPLIT_K)
        tl.store(hidden + at, values, mask=k < SIZE)
    finish_row(values, gains, eps, out, out_scales, k, SIZE)
