"""Linear layers. Weights are the left operand, so that a few rows still fill a tensor-core tile."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations
from bitmtp.kernels.triton.launch import INTERPRETED, launch, let_next_start, wait_for_inputs
from bitmtp.quant.packing import PackedMatrix, Weight

TILE_OUT = 64
# How inputs are split, tuned on whole passes on an H100. A step is one group of a ternary matrix.
ENOUGH_PROGRAMS, PLENTY_OF_PROGRAMS = 256, 1024
MOST_PARTS = 8
SHORTEST_SPAN, LONGEST_SPAN = 4, 16  # steps in a part
MOST_PRELOADED_GROUPS = 20  # each holds four registers a thread
DENSE_STEP = 64


def linear(x: Activations, weight: Weight, prefill: bool) -> Tensor:
    rows, (outputs, inputs) = len(x.values), weight.shape
    step = weight.group_size if isinstance(weight, PackedMatrix) else DENSE_STEP
    steps = triton.cdiv(inputs, step)
    parts = 1 if prefill else _count_parts(outputs, steps)
    if prefill:
        tile_rows = 64
    elif isinstance(weight, PackedMatrix) and x.scales is not None:
        narrowest = 8 if len(weight.scales) > 1 else 16  # with one scale a tensor, 16 measures faster
        tile_rows = min(max(triton.next_power_of_2(rows), narrowest), 64)
        while (
            tile_rows > 16 and triton.cdiv(outputs, TILE_OUT) * parts * triton.cdiv(rows, tile_rows) < ENOUGH_PROGRAMS
        ):
            tile_rows //= 2  # a small matrix fills the GPU only in narrow tiles
    else:  # float products are only reproducible in one tile shape
        tile_rows = 16

    out = torch.empty(parts, rows, outputs, dtype=torch.float32, device=x.values.device)
    grid = (triton.cdiv(outputs, TILE_OUT), parts, triton.cdiv(rows, tile_rows))
    span = steps // parts
    sizes: dict[str, Any] = {
        "OUT": outputs, "IN": inputs, "STEP": step, "SPAN": span, "TILE_OUT": TILE_OUT, "TILE_ROWS": tile_rows
    }  # fmt: skip
    if isinstance(weight, PackedMatrix):
        sizes["SCALE_STRIDE"] = outputs if len(weight.scales) > 1 else 0
        sizes["PRELOAD"] = x.scales is not None and span <= MOST_PRELOADED_GROUPS and tile_rows <= 16
        launch(_ternary_kernel, grid, *x, weight.codes, weight.scales, out, rows, **sizes)
    else:
        launch(_dense_kernel, grid, x.values, weight, out, rows, **sizes)
    return out


def _count_parts(outputs: int, steps: int) -> int:
    """Into how many equal parts to cut the inputs, so as to fill the GPU. Never depends on the rows."""
    most = min(MOST_PARTS, max(steps // SHORTEST_SPAN, 1))
    choices = [parts for parts in range(1, most + 1) if steps % parts == 0]
    tiles = triton.cdiv(outputs, TILE_OUT)
    if tiles >= PLENTY_OF_PROGRAMS:
        return 1
    return next((n for n in choices if n * tiles >= ENOUGH_PROGRAMS and steps // n <= LONGEST_SPAN), choices[-1])


@triton.jit
def _field(packed: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """64 x the code in each byte's field INDEX."""
    if INTERPRETED:
        field = ((packed.to(tl.int32) << (6 - 2 * INDEX)) & 0xC0).to(tl.int8)
    else:  # four bytes an instruction
        shift = tl.full(packed.shape, 6 - 2 * INDEX, tl.int32)
        field = tl.inline_asm_elementwise(
            "{ .reg .b32 t; shl.b32 t, $1, $2; and.b32 $0, t, 0xC0C0C0C0; }",
            "=r,r,r,r,r,r", [packed, shift], tl.int8, is_pure=True, pack=4,
        )  # fmt: skip
    return field


@triton.jit
def _add_group(total: tl.tensor, packed: tl.tensor, scales: tl.tensor, x: tl.tensor) -> tl.tensor:
    even, odd = tl.join(_field(packed, 0), _field(packed, 2)), tl.join(_field(packed, 1), _field(packed, 3))
    codes = tl.join(even, odd).permute(0, 2, 3, 1).reshape(packed.shape[0], x.shape[0])
    # One dot a group: as four chained dots of 32, Triton 3.6 gives wrong sums on the H100.
    if x.dtype == tl.int8:
        sums = tl.dot(codes, x, out_dtype=tl.int32).to(tl.float32)
    else:
        sums = tl.dot(codes.to(x.dtype), x, input_precision="ieee")
    return tl.fma(sums, scales.to(tl.float32)[:, None].broadcast_to(total.shape), total)


@triton.jit
def _store_part(
    out: tl.tensor, total: tl.tensor, output: tl.tensor, row: tl.tensor, rows: tl.tensor, OUT: tl.constexpr
) -> None:
    at = (tl.program_id(1) * rows + row[None, :]) * OUT + output[:, None]
    tl.store(out + at, total, mask=(output[:, None] < OUT) & (row[None, :] < rows))


@triton.jit(do_not_specialize=["rows"])
def _ternary_kernel(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr, SCALE_STRIDE: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_ROWS: tl.constexpr, PRELOAD: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    BYTES: tl.constexpr = STEP // 4
    first = tl.program_id(1) * SPAN
    output = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    # Tiles that overhang repeat the last row, which spares their loads a mask.
    real_output = output if OUT % TILE_OUT == 0 else tl.minimum(output, OUT - 1)
    real_row = tl.minimum(row, rows - 1)
    codes += (first * OUT + real_output[:, None]) * BYTES + tl.arange(0, BYTES)[None, :]
    scales += first * SCALE_STRIDE + real_output
    x += real_row[None, :] * IN + first * STEP + tl.arange(0, STEP)[:, None]

    total = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
    if PRELOAD:  # the weights reach registers while earlier kernels are still running
        weights: tl.tuple = ()
        inputs: tl.tuple = ()
        for g in tl.static_range(SPAN):
            weights += ((tl.load(codes + g * OUT * BYTES), tl.load(scales + g * SCALE_STRIDE)),)
        wait_for_inputs(EARLY)
        for g in tl.static_range(SPAN):
            inputs += (tl.load(x + g * STEP),)
    else:
        wait_for_inputs(EARLY)
    row_scale = 1 / 64 if x_scales is None else tl.load(x_scales + real_row)[None, :] * (1 / 64)
    if PRELOAD:
        for g in tl.static_range(SPAN):
            total = _add_group(total, weights[g][0], weights[g][1], inputs[g])
    else:
        for g in range(SPAN):
            packed, group_scales = tl.load(codes + g * OUT * BYTES), tl.load(scales + g * SCALE_STRIDE)
            total = _add_group(total, packed, group_scales, tl.load(x + g * STEP))
    _store_part(out, total * row_scale, output, row, rows, OUT)


@triton.jit(do_not_specialize=["rows"])
def _dense_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    output = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    weight += tl.minimum(output, OUT - 1)[:, None] * IN
    x += tl.minimum(row, rows - 1)[None, :] * IN
    wait_for_inputs(EARLY)

    total = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
    for step in range(SPAN):
        k = (tl.program_id(1) * SPAN + step) * STEP + tl.arange(0, STEP)
        weights = tl.load(weight + k[None, :], mask=k[None, :] < IN, other=0.0)
        inputs = tl.load(x + k[:, None], mask=k[:, None] < IN, other=0.0)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    _store_part(out, total, output, row, rows, OUT)
