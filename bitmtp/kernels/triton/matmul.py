"""Linear layers. Weights are the left operand, so that a few rows still fill a tensor-core tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations, NormQuant
from bitmtp.kernels.triton.launch import claim_shared_memory, launch, let_next_start, prefetch, wait_for_inputs
from bitmtp.kernels.triton.rowwise import add_residual
from bitmtp.kernels.triton.tiles import DENSE_STEP_BYTES, dense_tiles, ternary_options, ternary_tiles
from bitmtp.kernels.triton.unpacking import load_in_place, unpack
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.shortlist import Shortlist

ALL_REGISTERS = 255  # a thread's limit; with it, the assembler issues all of a preload's loads at once


def linear(x: Activations, weight: Weight | Shortlist, prefill: bool) -> Tensor:
    return _multiply(x, weight, None, prefill, torch.float32)


def gate(x: Activations, weight: Weight, activation: str, norm_quant: NormQuant, prefill: bool) -> Activations:
    if norm_quant.gain is None and norm_quant.dtype != torch.int8:  # the matmul's store can make a plain cast
        return Activations(_multiply(x, weight, activation, prefill, norm_quant.dtype)[0], None)
    return add_residual(_multiply(x, weight, activation, prefill, torch.float32)[0], None, norm_quant)


def _multiply(
    x: Activations, weight: Weight | Shortlist, activation: str | None, prefill: bool, dtype: torch.dtype
) -> Tensor:
    """Partial sums or, with an `activation`, one part of gated values."""
    rows, (outputs, inputs), gated = len(x.values), weight.shape, bool(activation)
    values, scales = (weight, None) if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    if isinstance(weight, PackedMatrix):
        kernel, step = _ternary_kernel, weight.group_size
        tiles = ternary_tiles(rows, outputs, inputs // step, x.values.itemsize, gated, prefill)
        options = ternary_options(tiles, rows, outputs, inputs)
        options["SCALE_STRIDE"] = outputs if len(weight.scales) > 1 else 0
    else:
        kernel, step = _dense_kernel, DENSE_STEP_BYTES // max(x.values.itemsize, 2)
        tiles = dense_tiles(rows, outputs, triton.cdiv(inputs, step), x.values.itemsize, gated, prefill)
        options = {"maxnreg": ALL_REGISTERS if tiles.preload else None, "PREFETCH": tiles.prefetch}
    out = x.values.new_empty(tiles.split_k, rows, outputs // 2 if gated else outputs, dtype=dtype)
    launch(
        kernel, (triton.cdiv(outputs, tiles.outputs), tiles.split_k, triton.cdiv(rows, tiles.rows)), *x, values, scales,
        out, rows, OUT=outputs, IN=inputs, STEP=step, SPAN=tiles.span, TILE_OUT=tiles.outputs, TILE_ROWS=tiles.rows,
        ACTIVATION=activation, PRELOAD=tiles.preload, FOLD=tiles.fold, num_warps=tiles.warps, num_stages=tiles.stages,
        **options,
    )  # fmt: skip
    return out


@triton.jit
def _weight_rows(OUT: tl.constexpr, TILE_OUT: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Those of this program. A tile that overhangs repeats the last, which spares its loads a mask."""
    lane = tl.arange(0, TILE_OUT)
    if ACTIVATION is None:
        output = tl.program_id(0) * TILE_OUT + lane
    else:  # eight gates, then their eight ups: a thread holds lanes that are eight apart
        output = tl.program_id(0) * (TILE_OUT // 2) + lane // 16 * 8 + lane % 8 + lane // 8 % 2 * (OUT // 2)
    return output if OUT % TILE_OUT == 0 else tl.minimum(output, OUT - 1)


@triton.jit
def _store(
    out: tl.tensor, total: tl.tensor, row: tl.tensor, rows: tl.tensor, OUT: tl.constexpr, ACTIVATION: tl.constexpr
) -> None:
    if ACTIVATION is not None:
        gates, ups = total.reshape(total.shape[0] // 16, 2, 8, row.shape[0]).permute(0, 2, 3, 1).split()
        gates *= tl.sigmoid(gates) if ACTIVATION == "silu" else tl.maximum(gates, 0.0)
        total = (gates * ups).reshape(total.shape[0] // 2, row.shape[0])
    SIZE: tl.constexpr = OUT if ACTIVATION is None else OUT // 2
    feature = tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    at = (tl.program_id(1) * rows + row[None, :]) * SIZE + feature
    tl.store(out + at, total, mask=(feature < SIZE) & (row[None, :] < rows))


@triton.jit
def _add_part(folded: tl.tensor, part: tl.tensor, row_scale: tl.tensor) -> tl.tensor:
    """Adds a split-K part as its consumer would: the product is rounded first, which `fma` with zero ensures."""
    return folded + tl.fma(part, tl.zeros_like(part) + row_scale, tl.zeros_like(part))


@triton.jit
def _add_group(total: tl.tensor, packed: tl.tensor, scales: tl.tensor, x: tl.tensor) -> tl.tensor:
    # One dot a group: as four chained dots of 32, Triton 3.6 gives wrong sums on the H100.
    if x.dtype == tl.int8:
        sums = tl.dot(unpack(packed), x, out_dtype=tl.int32).to(tl.float32)
    else:
        sums = tl.dot(unpack(packed).to(x.dtype), x, input_precision="ieee")
    return tl.fma(sums, scales.to(tl.float32)[:, None].broadcast_to(total.shape), total)


@triton.jit(do_not_specialize=["rows"])
def _ternary_kernel(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr, SCALE_STRIDE: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_ROWS: tl.constexpr, ACTIVATION: tl.constexpr, PRELOAD: tl.constexpr,
    FOLD: tl.constexpr, CLAIM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    claim_shared_memory(CLAIM, out, rows)
    BYTES: tl.constexpr = STEP // 4
    # A last part that would overhang steps back, and gives the groups that it repeats a scale of zero.
    repeated = 0 if IN // STEP % SPAN == 0 else tl.maximum((tl.program_id(1) + 1) * SPAN - IN // STEP, 0)
    first = tl.program_id(1) * SPAN - repeated
    output = _weight_rows(OUT, TILE_OUT, ACTIVATION)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    real_row = tl.minimum(row, rows - 1)
    codes += (first * OUT + output[:, None]) * BYTES
    scales += first * SCALE_STRIDE + output
    x += real_row[None, :] * IN + first * STEP + tl.arange(0, STEP)[:, None]

    total, folded = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32), tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
    if PRELOAD:  # the weights reach registers while earlier kernels are still running
        weights: tl.tuple = ()
        inputs: tl.tuple = ()
        for g in tl.static_range(SPAN):
            group_scales = tl.load(scales + g * SCALE_STRIDE, mask=repeated <= g + 0 * output, other=0.0)
            weights += ((load_in_place(codes + 4 * tl.arange(0, BYTES // 4) + g * OUT * BYTES), group_scales),)
    else:  # Triton's pipeline fetches the codes and inputs ahead, but not the scales
        prefetch(scales + tl.minimum(tl.arange(0, triton.next_power_of_2(SPAN)), SPAN - 1)[:, None] * SCALE_STRIDE)
        group_scales = tl.load(scales + repeated * SCALE_STRIDE)
    wait_for_inputs(PDL)
    row_scale = (1.0 if x_scales is None else tl.load(x_scales + real_row)[None, :]) * (1 / 64)
    if PRELOAD:
        for g in tl.static_range(SPAN):
            inputs += (tl.load(x + g * STEP),)
        for g in tl.static_range(SPAN):
            total = _add_group(total, weights[g][0], weights[g][1], inputs[g])
    else:
        for g in tl.range(repeated, SPAN, loop_unroll_factor=2 if SPAN >= 8 and x_scales is not None else 1):
            upcoming = tl.load(scales + tl.minimum(g + 1, SPAN - 1) * SCALE_STRIDE)
            packed = tl.load(codes + tl.arange(0, BYTES) + g * OUT * BYTES)
            total = _add_group(total, packed, group_scales, tl.load(x + g * STEP))
            group_scales = upcoming
            if FOLD and (g + 1) % FOLD == 0:
                total, folded = tl.zeros_like(total), _add_part(folded, total, row_scale)
    _store(out, _add_part(folded, total, row_scale) if FOLD else total * row_scale, row, rows, OUT, ACTIVATION)


@triton.jit
def _load_step(rows: tl.tensor, step: tl.tensor, STEP: tl.constexpr, IN: tl.constexpr) -> tl.tensor:
    """[rows, STEP], given the address of each row."""
    k = step * STEP + tl.arange(0, STEP)[None, :]
    return tl.load(rows + k, mask=k < IN, other=0)


@triton.jit
def _add_step(total: tl.tensor, weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.dot(weights.to(x.dtype), x.T, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit(do_not_specialize=["rows"])
def _dense_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr, TILE_OUT: tl.constexpr,
    TILE_ROWS: tl.constexpr, ACTIVATION: tl.constexpr, PRELOAD: tl.constexpr, FOLD: tl.constexpr,
    PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, first = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(1) * SPAN
    output, real_row = _weight_rows(OUT, TILE_OUT, ACTIVATION)[:, None], tl.minimum(row, rows - 1)
    weight += output * IN
    x += real_row[:, None] * IN
    output_scale = 1.0 if scales is None else tl.load(scales + output)
    total = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32 if x_scales is None else tl.int32)
    folded = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
    if PRELOAD:
        weights: tl.tuple = ()
        inputs: tl.tuple = ()
        for step in tl.static_range(SPAN):
            weights += (_load_step(weight, first + step, STEP, IN),)
    elif PREFETCH and tl.program_id(2) == 0:  # a hint for each half of a step; other rows' programs share them
        halves = first * STEP + tl.arange(0, triton.next_power_of_2(2 * SPAN))[None, :] * (STEP // 2)
        prefetch(weight + tl.minimum(halves, tl.minimum((first + SPAN) * STEP, IN) - 1))
    wait_for_inputs(PDL)
    row_scale = 1.0 if x_scales is None else tl.load(x_scales + real_row)[None, :]
    if PRELOAD:
        for step in tl.static_range(SPAN):
            inputs += (_load_step(x, first + step, STEP, IN),)
        for step in tl.static_range(SPAN):
            total = _add_step(total, weights[step], inputs[step])
    else:
        for step in range(SPAN):
            total = _add_step(total, _load_step(weight, first + step, STEP, IN), _load_step(x, first + step, STEP, IN))
            if FOLD and (step + 1) % FOLD == 0:
                total, folded = tl.zeros_like(total), _add_part(folded, total.to(tl.float32) * output_scale, row_scale)
    last = total.to(tl.float32) * output_scale
    _store(out, _add_part(folded, last, row_scale) if FOLD else last * row_scale, row, rows, OUT, ACTIVATION)
