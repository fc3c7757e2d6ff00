"""Rotary embedding and attention over the cache.

Keys are cut into chunks at fixed slots and dealt in turn to a fixed number of programs, whose results
are then merged. So the cost follows the context in use, though a CUDA Graph fixes the grid.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import EXCLUDED, Activations, Finish, Rows
from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs
from bitmtp.kernels.triton.rowwise import empty_activations, finish_row, sum_parts, warps_for

CHUNK = 64
SPLITS = 16
NO_SCORE = tl.constexpr(EXCLUDED)


def rotate(qkv: Tensor, gains: Tensor | None, eps: float, angles: Tensor, rows: Rows, cache: Tensor) -> Tensor:
    parts, count, features = qkv.shape
    _, stored_heads, capacity, size = cache.shape
    heads = features // size - stored_heads
    queries = cache.new_empty(count, heads, size)
    launch(
        _rotate_kernel, (count, heads + stored_heads), qkv, gains, angles, rows.slots, rows.positions,
        rows.sequences, queries, cache, count, rows.slots.shape[1], capacity, eps,
        PARTS=parts, HEADS=heads, KV_HEADS=stored_heads // 2, SIZE=size, num_warps=1,
    )  # fmt: skip
    return queries


def attend(queries: Tensor, rows: Rows, cache: Tensor, finish: Finish, prefill: bool) -> Activations:
    count, heads, size = queries.shape
    (batch, width), kv_heads, capacity = rows.slots.shape, cache.shape[1] // 2, cache.shape[2]
    splits, tile = (1, 64) if prefill else (SPLITS, 16)
    means = queries.new_empty(count, splits, heads, size)
    log_weights = queries.new_empty(count, splits, heads, dtype=torch.float32)
    launch(
        _attend_kernel, (batch * kv_heads, triton.cdiv(width * heads // kv_heads, tile), splits),
        queries, cache, rows.slots, rows.positions, rows.parents, rows.sequences, means, log_weights, width, capacity,
        SCALE=math.log2(math.e) / math.sqrt(size), HEADS=heads, KV_HEADS=kv_heads, SIZE=size,
        TILE=tile, CHUNK=CHUNK, SPLITS=splits, num_stages=2 if prefill else 1,
    )  # fmt: skip
    out = empty_activations(count, heads * size, finish, queries.device)
    launch(
        _merge_kernel, (count,), means, log_weights, rows.slots, finish.gain, *out, finish.eps,
        HEADS=heads, HEAD_BLOCK=triton.next_power_of_2(heads), SIZE=size, CHUNK=CHUNK, SPLITS=splits,
        num_warps=warps_for(heads * size),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "width", "capacity"])
def _rotate_kernel(
    qkv: tl.tensor, gains: tl.tensor, angles: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    sequences: tl.tensor, queries: tl.tensor, cache: tl.tensor, rows: tl.tensor, width: tl.tensor,
    capacity: tl.tensor, eps: tl.tensor,
    PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    HALF: tl.constexpr = SIZE // 2
    FEATURES: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    row, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, HALF)
    angles += tl.load(positions + row) * SIZE + d
    cos, sin, slot = tl.load(angles), tl.load(angles + HALF), tl.load(slots + row)
    sequence = tl.load(sequences + row // width)
    if gains is not None:
        gains += tl.where(head < HEADS, 0, SIZE) + d
        low_gain, high_gain = tl.load(gains), tl.load(gains + HALF)
    wait_for_inputs(EARLY)

    qkv += row * FEATURES + head * SIZE + d
    low = sum_parts(qkv, d < HALF, rows * FEATURES, PARTS)
    high = sum_parts(qkv + HALF, d < HALF, rows * FEATURES, PARTS)
    if head < HEADS + KV_HEADS:
        if gains is not None:
            norm = tl.rsqrt(tl.sum(low * low + high * high) / SIZE + eps)
            low, high = low * norm * low_gain, high * norm * high_gain
        low, high = low * cos - high * sin, high * cos + low * sin
    if head < HEADS:
        out = queries + (row * HEADS + head) * SIZE
    else:
        out = cache + ((sequence * 2 * KV_HEADS + head - HEADS) * capacity + slot) * SIZE
    tl.store(out + d, low.to(cache.dtype.element_ty))
    tl.store(out + HALF + d, high.to(cache.dtype.element_ty))


@triton.jit
def _prefetch(addresses: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )


@triton.jit(do_not_specialize=["width", "capacity"])
def _attend_kernel(
    queries: tl.tensor, cache: tl.tensor, slots: tl.tensor, positions: tl.tensor, parents: tl.tensor,
    sequences: tl.tensor, means: tl.tensor, log_weights: tl.tensor, width: tl.tensor, capacity: tl.tensor,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    TILE: tl.constexpr, CHUNK: tl.constexpr, SPLITS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    SHARING: tl.constexpr = HEADS // KV_HEADS
    sequence, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(2)
    query, d = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, SIZE)
    row = sequence * width + tl.minimum(query // SHARING, width - 1)
    head = kv_head * SHARING + query % SHARING
    slot, parent = tl.load(slots + row).to(tl.int32), tl.load(parents + row).to(tl.int32)
    before_block = slot - (tl.load(positions + row).to(tl.int32) - parent)
    end = tl.max(slot) + 1
    keys = cache + (tl.load(sequences + sequence) * 2 * KV_HEADS + kv_head) * capacity * SIZE
    values = keys + capacity.to(tl.int64) * KV_HEADS * SIZE
    if EARLY:  # only a hint, since this pass's own keys are yet to be written
        lines = tl.minimum(split * CHUNK * SIZE + tl.arange(0, CHUNK * SIZE // 32) * 32, end * SIZE - 1)
        _prefetch(keys + lines)
        _prefetch(values + lines)
    wait_for_inputs(EARLY)

    if split * CHUNK < end:
        q = tl.load(queries + (row * HEADS + head)[:, None] * SIZE + d[None, :])
        best = tl.full((TILE,), NO_SCORE, tl.float32)
        weight = tl.zeros((TILE,), tl.float32)
        total = tl.zeros((TILE, SIZE), tl.float32)
        for start in range(split * CHUNK, end, SPLITS * CHUNK):
            t = start + tl.arange(0, CHUNK)
            k = tl.load(keys + t[None, :] * SIZE + d[:, None], mask=t[None, :] < end, other=0.0)
            v = tl.load(values + t[:, None] * SIZE + d[None, :], mask=t[:, None] < end, other=0.0)
            in_own_block = (t[None, :] <= slot[:, None]) & (t[None, :] > before_block[:, None])
            scores = tl.dot(q, k, input_precision="ieee") * SCALE
            scores = tl.where((t[None, :] <= parent[:, None]) | in_own_block, scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            shares, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
            weight = weight * decay + tl.sum(shares, 1)
            total = tl.dot(shares.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
            best = new_best
        weight = tl.maximum(weight, 1.0)  # changes only a query that saw no key
        at, real = (row * SPLITS + split) * HEADS + head, query < width * SHARING
        mean = (total / weight[:, None]).to(means.dtype.element_ty)
        tl.store(means + at[:, None] * SIZE + d[None, :], mean, mask=real[:, None])
        tl.store(log_weights + at, best + tl.log2(weight), mask=real)


@triton.jit
def _merge_kernel(
    means: tl.tensor, log_weights: tl.tensor, slots: tl.tensor, gain: tl.tensor, out: tl.tensor,
    out_scales: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
    SPLITS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, head = tl.program_id(0), tl.arange(0, HEAD_BLOCK)[:, None]
    k = head * SIZE + tl.arange(0, SIZE)[None, :]
    gains = None if gain is None else tl.load(gain + k, mask=head < HEADS, other=0.0)
    slot = tl.load(slots + row).to(tl.int32)
    wait_for_inputs(EARLY)

    parts: tl.tuple = ()
    best = tl.full((HEAD_BLOCK, 1), NO_SCORE, tl.float32)
    for split in tl.static_range(SPLITS):
        at, written = (row * SPLITS + split) * HEADS, head < tl.where(split * CHUNK <= slot, HEADS, 0)
        log_weight = tl.load(log_weights + at + head, mask=written, other=NO_SCORE)
        parts += ((log_weight, tl.load(means + at * SIZE + k, mask=written, other=0.0)),)
    for split in tl.static_range(SPLITS):
        best = tl.maximum(best, parts[split][0])
    weight = tl.zeros((HEAD_BLOCK, 1), tl.float32)
    total = tl.zeros((HEAD_BLOCK, SIZE), tl.float32)
    for split in tl.static_range(SPLITS):
        share = tl.exp2(parts[split][0] - best)
        weight += share
        total += share * parts[split][1].to(tl.float32)
    finish_row(total * (1 / weight), gains, eps, out, out_scales, k, HEADS * SIZE)
