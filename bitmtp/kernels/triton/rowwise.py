"""Operations in which one program holds a whole row, since a norm or an int8 scale needs all of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations, Finish
from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs
from bitmtp.quant import activations

INT8_MAX = tl.constexpr(activations.INT8_MAX)
SMALLEST_RANGE = tl.constexpr(activations.SMALLEST_RANGE)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding and subtracting it rounds half to even


def add_residual(hidden: Tensor, update: Tensor | None, finish: Finish) -> Activations:
    rows, size = hidden.shape
    out = empty_activations(rows, size, finish, hidden.device)
    launch(
        _add_residual_kernel, (rows,), hidden, update, finish.gain, *out, rows, finish.eps,
        PARTS=0 if update is None else len(update), SIZE=size, BLOCK=triton.next_power_of_2(size),
        num_warps=warps_for(size),
    )  # fmt: skip
    return out


def gate(gate_up: Tensor, activation: str, finish: Finish) -> Activations:
    parts, rows, size = gate_up.shape[0], gate_up.shape[1], gate_up.shape[2] // 2
    out = empty_activations(rows, size, finish, gate_up.device)
    launch(
        _gate_kernel, (rows,), gate_up, finish.gain, *out, rows, finish.eps,
        SILU=activation == "silu", PARTS=parts, SIZE=size, BLOCK=triton.next_power_of_2(size),
        num_warps=warps_for(size),
    )  # fmt: skip
    return out


def empty_activations(rows: int, size: int, finish: Finish, device: torch.device) -> Activations:
    scales = torch.empty(rows, 1, dtype=torch.float32, device=device) if finish.dtype == torch.int8 else None
    return Activations(torch.empty(rows, size, dtype=finish.dtype, device=device), scales)


def warps_for(size: int) -> int:
    return min(max(triton.next_power_of_2(size) // 128, 1), 32)


@triton.jit
def sum_parts(at: tl.tensor, mask: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    total = tl.load(at, mask=mask, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(at + part * stride, mask=mask, other=0.0)
    return total


@triton.jit
def finish_row(
    values: tl.tensor, gains: tl.tensor, eps: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    k: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a `Finish` to this program's row, whose features `k` hold zero from SIZE on, and store it."""
    row = tl.program_id(0)
    norm = 1.0
    if gains is not None:
        norm = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
        values *= gains
    if out_scales is None:
        values *= norm
    else:
        largest = tl.maximum(tl.max(tl.abs(values)) * norm, SMALLEST_RANGE)
        values = values * (norm * INT8_MAX / largest) + ROUNDER - ROUNDER
        tl.store(out_scales + row, largest / INT8_MAX)
    tl.store(out + row * SIZE + k, values.to(out.dtype.element_ty), mask=k < SIZE)


@triton.jit(do_not_specialize=["rows"])
def _add_residual_kernel(
    hidden: tl.tensor, update: tl.tensor, gain: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    PARTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    k = tl.arange(0, BLOCK)
    at = tl.program_id(0) * SIZE + k
    gains = tl.load(gain + k, mask=k < SIZE, other=0.0)
    wait_for_inputs(EARLY)
    values = tl.load(hidden + at, mask=k < SIZE, other=0.0)
    if update is not None:
        values += sum_parts(update + at, k < SIZE, rows * SIZE, PARTS)
        tl.store(hidden + at, values, mask=k < SIZE)
    finish_row(values, gains, eps, out, out_scales, k, SIZE)


@triton.jit(do_not_specialize=["rows"])
def _gate_kernel(
    gate_up: tl.tensor, gain: tl.tensor, out: tl.tensor, out_scales: tl.tensor, rows: tl.tensor,
    eps: tl.tensor,
    SILU: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    k = tl.arange(0, BLOCK)
    gate_up += tl.program_id(0) * 2 * SIZE + k
    gains = None if gain is None else tl.load(gain + k, mask=k < SIZE, other=0.0)
    wait_for_inputs(EARLY)
    gates = sum_parts(gate_up, k < SIZE, rows * 2 * SIZE, PARTS)
    ups = sum_parts(gate_up + SIZE, k < SIZE, rows * 2 * SIZE, PARTS)
    gates *= tl.sigmoid(gates) if SILU else tl.maximum(gates, 0.0)
    finish_row(gates * ups, gains, eps, out, out_scales, k, SIZE)
